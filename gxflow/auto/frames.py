"""A data frame as a training problem."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._core.checks import as_weights, float_dtype
from ..objectives.method import Method, Parts
from ..spaces import scaling
from ..spaces.real import Real
from ..spaces.scaling import Observations
from ..spaces.transforms import Chain, Dequantize, Identity, Transform
from ..tables.columns import NumberColumn, as_floats
from ..tables.frequencies import Frequencies, Regions
from ..tables.inference import check_names, infer_columns, plain_name
from ..tables.layout import Cells, FilledCells, Layout, RowEncoder
from ..tables.table import Table
from .condition_range import fit_range
from .dataset import Dataset
from .problem import Problem


def frame_problem(
    frame: Any, weights: Any, method: Method, *, given: Sequence, drop: Sequence, bounds: Any
) -> Problem:
    """The problem of the numeric columns. Its samples have size 0 if there are none."""
    if not isinstance(bounds, Mapping | None):
        raise TypeError("For a data frame, `bounds` is a dict, as in {'age': (0, None)}.")
    given, drop = ([names] if isinstance(names, str) else list(names) for names in (given, drop))
    is_used = frame.notna().any(axis=1).to_numpy()
    if weights is not None and np.ndim(weights) == 0:
        check_names(frame, [weights])
        drop, weights = [*drop, weights], np.where(is_used, as_floats(frame[weights]), 0)
    weights = np.ones(len(frame)) if weights is None else as_weights(weights, len(frame))
    is_used = is_used & (weights > 0)
    used, weights = frame[is_used], weights[is_used]
    if len(used) < 2:
        raise ValueError(
            f"The table has {len(used)} rows that are not empty. It needs two or more."
        )

    def read(rows: Any, weights: np.ndarray) -> tuple[Layout, Cells, Cells, Dataset]:
        layout = Layout(infer_columns(rows, given, drop, bounds or {}), plain_name(tuple(given)))
        known, cells = layout.encode(rows, given=True), layout.encode(rows, given=False)
        arrays = {"x": cells.numbers.astype(float_dtype()), "cond": layout.condition(known, cells)}
        return layout, known, cells, Dataset.of(arrays, weights)

    layout, known, cells, data = read(used, weights)
    if len(data) < len(used):  # copies make identifiers look like categories
        layout, known, cells, data = read(used.iloc[data.kept], data.shares)
    known, cells = (Cells(*(array[data.kept] for array in part)) for part in (known, cells))

    counts, categories = data.shares * data.ess, layout.categories(cells, given=False)
    has_regions = known.numbers.size and categories.size
    regions = Regions.fit(known.numbers, categories, counts) if has_regions else None
    strata = layout.strata(known, regions)
    frequencies = Frequencies.fit(strata, categories, layout.sizes(given=False), counts)

    numeric = layout.pick(NumberColumn, given=False)
    transform, varies = _fit_transform(numeric, cells, data.drawn(), bounds or {}, method)
    parts = Parts(
        Real(),
        cells.numbers.shape[1:],
        transform,
        cond_shape=data.arrays["cond"].shape[1:],
        encoder=_encoder(layout, known, data),
        active=FilledCells(jnp.asarray(varies)),
    )
    return Problem(
        data, parts, lambda flow: Table(layout, frequencies, regions, flow, len(used), len(frame))
    )


def _encoder(layout: Layout, known: Cells, data: Dataset) -> RowEncoder:
    numbers = known.numbers
    if not numbers.size:
        return RowEncoder(layout, None, None)
    names = [repr(column.name) for column in layout.pick(NumberColumn, given=True)]
    transform = scaling.fit_conditions(Observations(numbers, data.drawn(), names=names))
    extremes = np.stack([numbers.min(0), numbers.max(0)])
    return RowEncoder(layout, transform, fit_range(data, numbers, extremes, transform, names, True))


def _fit_transform(
    columns: list[NumberColumn],
    cells: Cells,
    drawn: np.ndarray | None,
    bounds: Mapping,
    method: Method,
) -> tuple[Transform, np.ndarray]:
    if not columns:
        return Identity(), np.zeros(0, bool)
    values = np.where(cells.empty, np.nan, cells.numbers)
    widths = np.array([column.whole for column in columns]) & (
        np.nanmax(values, 0) > np.nanmin(values, 0)
    )
    values = values + widths * np.random.default_rng(0).uniform(-0.49, 0.49, values.shape)
    sides = None
    if bounds:
        stated = np.array([bounds.get(column.name, (None, None)) for column in columns], float)
        whole = np.stack([np.ceil(stated[:, 0]) - 0.5, np.floor(stated[:, 1]) + 0.5], 1)
        sides = np.where(widths[:, None], whole, stated).T - [column.offset for column in columns]
        sides = tuple(np.where(np.isnan(sides), [[-np.inf], [np.inf]], sides))
    names = [column.name for column in columns]
    inner = scaling.fit_columns(
        Observations(values, drawn, None, method.needs_distances, names), sides
    )
    varies = inner.varies(widths.shape)
    return (Chain([Dequantize(widths), inner]) if widths.any() else inner), varies
