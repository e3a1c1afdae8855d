"""Columns come back as people wrote them. The column's own fit decides that, not the net."""

import numpy as np
import pandas as pd
import pytest

from gxflow.tables.columns import Categories, LeftOut
from gxflow.tables.inference import infer_columns
from gxflow.tables.relations import find_relations

RNG, N = np.random.default_rng(0), 2000
DAYS = pd.Timestamp("2020-01-01") + pd.to_timedelta(RNG.integers(900, size=N), "D")
PRICES = RNG.lognormal(5, 1.5, N).round(2)


def column_of(cells):
    return infer_columns(pd.DataFrame({"c": cells}).assign(other=True), (), (), {})[0]


def blurred(cells):
    """What a poor model would sample: the right codes, and numbers off by their whole spread."""
    column = column_of(cells)
    codes, numbers, *_ = column.encode(pd.Series(cells))
    spread = np.nanstd(numbers) if column.has_number else 0
    return column.decode(codes, numbers + spread * RNG.normal(size=len(codes)))


@pytest.mark.parametrize(
    "cells",
    [
        PRICES,
        PRICES.astype("float32"),
        RNG.poisson(300, N).astype("uint16"),
        [f"${price:,.2f}" for price in PRICES],
        [f"{share:.1f}%" for share in RNG.normal(0, 20, N).round(1) + 0.0],
        [f"{count:,}" for count in RNG.integers(10**6, size=N)],
        DAYS,
        DAYS.tz_localize("Europe/Oslo"),
        DAYS.strftime("%d/%m/%Y"),
        DAYS - DAYS[0],
        [f"{m // 60:02}:{m % 60:02}" for m in RNG.integers(1440, size=N)],
        RNG.choice(["09:00", "09:30", "16:9"], N),
        RNG.choice([2**60 + 1, 2**60 + 2], N),
        np.arange(1950, 2020),
    ],
)
def test_cells_survive_the_round_trip(cells):
    series, column = pd.Series(cells), column_of(cells)
    codes, numbers, *_ = column.encode(series)
    assert column.decode(codes, numbers).tolist() == series.tolist()


def test_atoms_keep_their_shares_and_nothing_lies_beyond_them():
    zeros = blurred(np.where(np.arange(N) < 0.7 * N, 0, RNG.exponential(size=N)))
    assert (np.mean(zeros == 0), zeros.min()) == (0.7, 0)
    cells = np.minimum(RNG.normal(size=N), 1)
    capped = blurred(cells)
    assert (np.mean(capped == 1), capped.max()) == (np.mean(cells == 1), 1)


@pytest.mark.parametrize(
    "values", [[200, 301, 404, 500], [10001, 60614, 73301, 90210, 94110], np.arange(1, 11) / 2]
)
def test_codes_stay_valid(values):
    assert set(blurred(RNG.choice(values, 300))) == set(values)


def test_steps_and_decimals_hold():
    assert not (blurred(500 * RNG.integers(2000, size=N)) % 500).any()
    prices = blurred(PRICES)
    assert prices.equals(prices.round(2))
    assert prices.min() >= 0


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        (pd.cut(PRICES, 9).astype("interval"), "intervals"),
        (2**60 + RNG.integers(10**9, size=N), r"2^53"),
        (
            [f"{day}/{month}/2020" for day in range(1, 13) for month in range(1, 13)],
            "days could be months",
        ),
    ],
)
def test_what_cannot_be_modelled_is_left_out_with_the_reason(cells, reason):
    column = column_of(cells)
    assert isinstance(column, LeftOut)
    assert reason in column.reason


def test_sparse_columns_are_read():
    assert isinstance(column_of(pd.arrays.SparseArray(RNG.random(N) < 0.1)), Categories)


def test_only_exact_relations_are_found():
    birth, age = RNG.integers(1800, 1950, N).astype(float), RNG.integers(90, size=N).astype(float)
    values = {
        "birth": birth,
        "age": age,
        "death": birth + age,
        "nearly": 2 * age + (np.arange(N) == 7),
    }
    (relation,) = find_relations(values)
    assert dict(zip(relation.names, relation.weights, strict=True)) == {
        "death": 1,
        "birth": -1,
        "age": -1,
    }
