"""A model of a frame's columns given a separate condition, such as a posterior."""

from collections.abc import Mapping
from typing import Any, cast

import equinox as eqx
import numpy as np
import pandas as pd
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.frames import OfFrames
from ..models.cnf import ContinuousNormalizingFlow
from ..models.flow_map import FlowMap
from ..models.joint import JointFlow
from ..spaces.base import SamplesLike, Space
from ..spaces.categorical import Categorical
from ..spaces.product import Product
from ..storage import register
from .cells import as_frame, check_names, to_polars

#: For each column of choices, its name and its values.
Choices = tuple[tuple[str, tuple], ...]

_MOST_WHOLE_NUMBERS = 64


@register
class FrameModel(OfFrames):
    """What `train(frame, cond)` makes: a model that samples and scores frames, on the host.

    Attributes:
        model: The same over dicts of arrays, with choices as codes. It works inside `jit`.
        choices: For each column of text, truth values or a few whole numbers, what its codes mean.
    """

    model: ContinuousNormalizingFlow | FlowMap | JointFlow
    choices: Choices = eqx.field(static=True)
    samples_polars: bool = eqx.field(static=True)

    def sample(
        self, key: PRNGKeyArray, n: int | None = None, *, cond: SamplesLike, **options: Any
    ) -> Any:
        """A frame of `n` rows, or of one for each condition."""
        return self._as_frame(self.model.sample(key, n, cond=cond, **options))

    def log_prob(self, frame: Any, *, cond: SamplesLike, **options: Any) -> Float[Array, " n"]:
        """The log-density of each row. Columns match by name."""
        return self.model.log_prob(self.encode(frame), cond=cond, **options)

    def sample_and_log_prob(
        self, key: PRNGKeyArray, n: int | None = None, *, cond: SamplesLike, **options: Any
    ) -> tuple[Any, Float[Array, " n"]]:
        """Samples and their log-densities."""
        x, log_p = self.model.sample_and_log_prob(key, n, cond=cond, **options)
        return self._as_frame(x), log_p

    def encode(self, frame: Any) -> dict[str, np.ndarray]:
        """The frame as `model` takes it."""
        frame, names = as_frame(frame, "x"), self._names
        check_names(frame.rename(columns=str), names)
        return encode(frame.rename(columns=str).loc[:, list(names)], self.choices)

    @property
    def _names(self) -> tuple[str, ...]:
        return cast(Product, self.model.space).names

    def _as_frame(self, x: Any) -> Any:
        columns = {name: np.atleast_1d(x[name]) for name in self._names}
        if any(column.ndim > 1 for column in columns.values()):
            raise ValueError("A frame has one axis of rows. For more, use this one's `model`.")
        for name, values in self.choices:
            columns[name] = pd.Series(values).reindex(columns[name]).to_numpy()
        return to_polars(pd.DataFrame(columns)) if self.samples_polars else pd.DataFrame(columns)


def find_choices(frame: pd.DataFrame, spaces: Mapping[str, Space]) -> Choices:
    """A column of numbers whose space is stated is taken as it is."""
    choices = []
    for name, column in frame.items():
        is_whole = column.dtype.kind in "iu" and column.nunique() <= _MOST_WHOLE_NUMBERS
        if column.dtype.kind in "fiu" and (name in spaces or not is_whole):
            continue
        values = tuple(np.asarray(column.dropna().drop_duplicates().sort_values()).tolist())
        if column.dtype.kind in "mM" or not all(isinstance(v, str | int | float) for v in values):
            raise TypeError(
                f"Column {name!r} holds {column.dtype}. Make it numbers or text, or drop it."
            )
        if len(values) > max(len(frame) / 2, 10):
            raise ValueError(f"Column {name!r} has a new value in most rows. Name it in `drop`.")
        choices.append((name, values))
    return tuple(choices)


def spaces_of(choices: Choices) -> dict[str, Space]:
    return {
        name: Categorical(len(values), ordered=not isinstance(values[0], str))
        for name, values in choices
    }


def encode(frame: pd.DataFrame, choices: Choices) -> dict[str, np.ndarray]:
    columns = {str(name): column for name, column in frame.items()}
    for name, values in choices:
        column = columns[name].astype(object)
        columns[name] = column.map({value: code for code, value in enumerate(values)})
        if (is_new := columns[name].isna() & column.notna()).any():
            raise ValueError(
                f"Column {name!r} holds {column.loc[is_new].iloc[0]!r}, but its choices are "
                f"{list(values)}. Use one of those."
            )
    return {name: column.to_numpy(float, na_value=np.nan) for name, column in columns.items()}
