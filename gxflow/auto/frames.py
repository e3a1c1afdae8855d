"""A data frame as a training problem."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._core.checks import float_dtype
from ..objectives.method import Method, Parts
from ..spaces import scaling
from ..spaces.transforms import Chain, ConstantColumns, Dequantize, Identity, Transform
from ..tables.columns import NumberColumn
from ..tables.frequencies import Frequencies, Regions
from ..tables.inference import infer_columns, plain_name
from ..tables.layout import Cells, FilledCells, Layout, RowEncoder
from ..tables.table import Table
from .problem import Problem


def frame_problem(
    frame: Any, method: Method, *, given: Sequence, drop: Sequence, bounds: Any
) -> Problem:
    """The problem of the numeric columns. Its samples have size 0 if there are none."""
    if not isinstance(bounds, Mapping | None):
        raise TypeError("For a data frame, `bounds` is a dict, as in {'age': (0, None)}.")
    given, drop = ([names] if isinstance(names, str) else list(names) for names in (given, drop))
    used = frame.dropna(how="all")
    if len(used) < 2:
        raise ValueError(
            f"The table has {len(used)} rows that are not empty. It needs two or more."
        )
    layout = Layout(infer_columns(used, given, drop, bounds or {}), plain_name(tuple(given)))
    known, cells = layout.encode(used, given=True), layout.encode(used, given=False)

    categories = layout.categories(cells, given=False)
    regions = (
        Regions.fit(known.numbers, categories) if known.numbers.size and categories.size else None
    )
    strata = layout.strata(known, regions)
    frequencies = Frequencies.fit(strata, categories, layout.sizes(given=False))

    transform, varies = _fit_transform(
        layout.pick(NumberColumn, given=False), cells, bounds or {}, method
    )
    cond = layout.condition(known, cells)
    parts = Parts(
        net=None,
        encoder=RowEncoder(
            layout, scaling.fit_conditions(known.numbers) if known.numbers.size else None
        ),
        active=FilledCells(jnp.asarray(varies)),
        shape=cells.numbers.shape[1:],
        cond_shape=cond.shape[1:],
        classes=None,
        label_dropout=0.0,
        source=None,
        transform=transform,
    )
    return Problem(
        {"x": cells.numbers.astype(float_dtype()), "cond": cond},
        parts,
        finish=lambda flow: Table(layout, frequencies, regions, flow, len(used), len(frame)),
    )


def _fit_transform(
    columns: list[NumberColumn], cells: Cells, bounds: Mapping, method: Method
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
        values, bounds=sides, shared_scale=method.needs_distances, names=names
    )
    varies = (
        ~np.asarray(inner.constant) if isinstance(inner, ConstantColumns) else np.ones_like(widths)
    )
    return (Chain([Dequantize(widths), inner]) if widths.any() else inner), varies
