"""A data frame as a training problem."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from .._core.checks import as_weights, float_dtype
from ..models.joint import JointFlow
from ..objectives.flow_matching import FlowMatching
from ..objectives.joint import Joint
from ..objectives.method import Method, Parts
from ..spaces import scaling
from ..spaces.base import Space
from ..spaces.product import Blockwise
from ..spaces.quantiles import fit_quantiles
from ..spaces.real import Real
from ..spaces.scaling import Observations
from ..spaces.transforms import Chain, Dequantize, Identity, Transform
from ..tables import parameters
from ..tables.cells import as_floats, as_frame, check_names, is_polars
from ..tables.columns import Numbers
from ..tables.inference import infer_columns, plain_name
from ..tables.parameters import FrameModel
from ..tables.relations import find_relations
from ..tables.table import Table
from .arrays import continued_problem
from .dataset import Dataset
from .problem import Problem


def table_method(method: Method) -> Joint:
    if isinstance(method, Joint):
        return method
    if method != FlowMatching():
        message = f"A table is always a joint model, so this {type(method).__name__} is not used."
        warnings.warn(f"{message} To use it, train on arrays.", RuntimeWarning, stacklevel=3)
    return Joint(plain=0.6, attention=False)  # whole rows are what a table is asked for most


def frame_problem(
    frame: Any, weights: Any, *, given: Sequence, drop: Sequence, bounds: Any
) -> Problem:
    if not isinstance(bounds, Mapping | None):
        raise TypeError("For a data frame, `bounds` is a dict, as in {'age': (0, None)}.")
    given, drop = _as_list(given), _as_list(drop) + [weights] * _is_name(weights)
    used, weights = _used_rows(as_frame(frame, "x"), weights)

    def read(rows: pd.DataFrame, weights: np.ndarray) -> tuple[Table, Dataset]:
        columns = infer_columns(rows, given, drop, bounds or {})
        flow: Any = None  # until it is trained
        table = Table(
            columns=columns,
            given=plain_name(tuple(given)),
            relations=(),
            flow=flow,
            rows_used=len(used),
            rows_read=len(frame),
            samples_polars=is_polars(frame),
        )
        x = table.layout.pack(table.layout.encode(rows), len(rows))
        return table, Dataset.of({"x": x.astype(float_dtype())}, weights)

    table, data = read(used, weights)
    if len(data) < len(used):  # copies make identifiers look like categories, and values like atoms
        table, data = read(used.iloc[data.kept], data.shares)
    layout = table.layout
    relations = find_relations(layout.read_numbers(used))
    space, x = layout.space(), data.arrays["x"]
    numbers = _fit_transform(layout.numeric, x[:, len(layout.coded) :], data)
    parts = Parts(space, x.shape[1:], Blockwise([Identity(), numbers], space.shapes))
    return Problem(
        data,
        parts,
        lambda flow: dataclasses.replace(table, relations=relations, flow=flow),
        layout.variables(),
    )


def continued_frame_problem(frame: Any, weights: Any, table: Any) -> tuple[Problem, JointFlow]:
    """More rows for a trained table, which keeps its columns."""
    if not isinstance(table, Table):
        raise TypeError(
            f"A frame trains a Table further, not a {type(table).__name__}. Leave out `model`."
        )
    used, weights = _used_rows(as_frame(frame, "x"), weights)
    check_names(used, [column.name for column in table.layout.columns])
    cells = table.layout.encode(used)
    for name, column in cells.items():
        if column.is_new.any():
            raise ValueError(
                f"The model has no place for {used[name].iloc[column.is_new.argmax()]!r} in column "
                f"{name!r}. Drop such rows, or train a new model on all the data."
            )
    x = table.layout.pack(cells, len(used)).astype(float_dtype())
    problem = continued_problem(x, None, None, weights, Joint(), table.flow)
    values = table.layout.read_numbers(used)
    relations = tuple(r for r in table.relations if not np.nan_to_num(r.gaps(values)).any())
    table = dataclasses.replace(
        table, relations=relations, rows_used=len(used), rows_read=len(frame)
    )
    finish = {
        "finish": lambda flow: dataclasses.replace(table, flow=flow),
        "roles": table.layout.variables(),
    }
    return dataclasses.replace(problem, **finish), table.flow


def _as_list(names: Sequence) -> list:
    return [names] if isinstance(names, str) else list(names)


def _is_name(weights: Any) -> bool:
    return weights is not None and np.ndim(weights) == 0


def _used_rows(frame: pd.DataFrame, weights: Any) -> tuple[Any, np.ndarray]:
    is_used = np.asarray(frame.notna().any(axis=1))
    if _is_name(weights):
        check_names(frame, [weights])
        weights = np.where(is_used, as_floats(frame[weights]), 0)  # pyright: ignore[reportArgumentType]
    weights = np.ones(len(frame)) if weights is None else as_weights(weights, len(frame))
    is_used = is_used & (weights > 0)
    if is_used.sum() < 2:
        raise ValueError(
            f"The table has {is_used.sum()} rows that are not empty. It needs two or more."
        )
    return frame[is_used], weights[is_used]


def _fit_transform(columns: list[Numbers], numbers: np.ndarray, data: Dataset) -> Transform:
    if not columns:
        return Identity()
    steps = np.array([column.step for column in columns])
    values = numbers + steps * np.random.default_rng(0).uniform(-0.49, 0.49, numbers.shape)
    low, high = np.transpose([np.subtract(column.bounds, column.origin) for column in columns])
    bounds = (low - steps / 2, high + steps / 2) if np.isfinite([low, high]).any() else None
    drawn = data.drawn()
    inner = scaling.fit_columns(
        Observations(values, drawn, names=[column.name for column in columns]), bounds
    )
    typical = values if drawn is None else values[drawn]
    quantiles = fit_quantiles(np.asarray(jax.jit(type(inner).forward)(inner, typical)), data.ess)
    return Chain([*[Dequantize(steps)] * bool(steps.any()), inner, *filter(None, [quantiles])])


def as_parameters(
    frame: Any, model: FrameModel | None, weights: Any, *, space: Any, bounds: Any, drop: Sequence
) -> tuple[dict[str, np.ndarray], dict[str, Space] | None, Any, Callable[[Any], FrameModel]]:
    """A frame that has a separate condition: its columns, their spaces, the rows' weights, and the
    way from a model of those columns to one of frames."""
    if not (isinstance(space, Mapping | None) and isinstance(bounds, Mapping | None)):
        raise TypeError("For a data frame, `space` and `bounds` are dicts by column name.")
    rows, drop = as_frame(frame, "x"), _as_list(drop)
    if _is_name(weights):
        check_names(rows, [weights])
        drop, weights = [*drop, weights], as_floats(rows[weights])  # pyright: ignore[reportArgumentType]
    if model is not None:
        if not isinstance(model, FrameModel):
            raise TypeError(f"A frame and `cond` do not train a {type(model).__name__} further.")
        return model.encode(rows), None, weights, lambda new: dataclasses.replace(model, model=new)
    check_names(rows, drop)
    rows = rows.drop(columns=drop).rename(columns=str)
    spaces = {name: Real(*ends) for name, ends in (bounds or {}).items()} | dict(space or {})
    choices = parameters.find_choices(rows, spaces)
    finish = functools.partial(FrameModel, choices=choices, samples_polars=is_polars(frame))
    return parameters.encode(rows, choices), spaces | parameters.spaces_of(choices), weights, finish
