"""The model of a table."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float, PRNGKeyArray

from ..._core.checks import as_key
from ...models.flow_map import FlowMap
from ...storage import register
from ..base import AbstractTable
from ..columns import LeftOut
from .columns import UNKNOWN, NumberColumn, TextColumn
from .frequencies import UNSEEN_COUNT, Frequencies, Regions
from .layout import Cells, Layout


@register
class FrequencyTable(AbstractTable):
    """A table saved by gxflow 0.1.0. It has no `observed` and no `impute`; train again for those.

    A row's probability is the smoothed frequency of its categories and of its pattern of empty
    cells, times the density of the numbers that it has under a `flow` conditioned on those.
    """

    layout: Layout
    frequencies: Frequencies
    regions: Regions | None
    flow: Any
    rows_used: int
    rows_read: int

    @property
    def columns(self) -> tuple:
        return self.layout.columns

    @property
    def given(self) -> tuple:
        return self.layout.given

    def sample(
        self, key: PRNGKeyArray, n: int | None = None, *, cond: pd.DataFrame | Mapping | None = None
    ) -> pd.DataFrame:
        """Draw `n` rows, with the training frame's columns and types, less those left out.

        Args:
            key: The randomness.
            n: The number of rows. By default, one for each row of `cond`.
            cond: Values of the given columns, as a frame or a dict. Its rows are used in turn.
                If they are whole rows of the table, their other columns are drawn afresh.
        """
        frame = self._given_rows(cond, n)
        given = self.layout.encode(frame, given=True)
        if unknown := self._unknown(frame, given, is_given=True):
            raise ValueError(f"{unknown} Give values that the model was trained on.")
        category_key, flow_key = jax.random.split(as_key(key))
        rng = np.random.default_rng(np.asarray(jax.random.key_data(category_key)))
        categories = self.frequencies.sample(self.layout.strata(given, self.regions), rng)
        text = self.layout.pick(TextColumn, given=False)
        numeric = self.layout.pick(NumberColumn, given=False)
        empty = np.zeros((len(frame), len(numeric)), bool)
        empty[:, self.layout.sparse(given=False)] = categories[:, len(text) :]
        cells = Cells(categories[:, : len(text)], np.zeros(empty.shape), empty)
        if self.flow is not None:
            cells.numbers[:] = self.flow.sample(flow_key, cond=self.layout.condition(given, cells))
        columns = {
            column.name: column.decode(c) for column, c in zip(text, cells.codes.T, strict=True)
        }
        for column, values in zip(numeric, np.where(empty, np.nan, cells.numbers).T, strict=True):
            columns[column.name] = column.decode(values)
        columns |= {name: frame[name] for name in self.layout.given}
        for column, codes in zip(
            self.layout.pick(TextColumn, given=True), given.codes.T, strict=True
        ):
            columns[column.name] = column.decode(codes)
        kept = [column.name for column in self.layout.columns if not isinstance(column, LeftOut)]
        return pd.DataFrame({name: columns[name] for name in kept})

    def log_prob(
        self, frame: pd.DataFrame, *, key: PRNGKeyArray | None = None
    ) -> Float[np.ndarray, " n"]:
        """Each row's log-probability given its given columns, in nats. Columns match by name.

        Whole-number columns are dequantised, so a table with any needs a `key`. A category that
        training never saw gives `-inf`, or NaN if it is a given one.
        """
        if not isinstance(frame, pd.DataFrame):
            raise TypeError("This model was trained on a data frame, so pass one to score.")
        given, cells = (self.layout.encode(frame, given=flag) for flag in (True, False))
        categories = self.layout.categories(cells, given=False)
        log_p = self.frequencies.log_prob(self.layout.strata(given, self.regions), categories)
        surprises = cells.empty[:, ~self.layout.sparse(given=False)].sum(1)
        log_p += surprises * np.log(UNSEEN_COUNT / self.rows_used)
        if self.flow is not None:
            flow = self.flow.to_flow() if isinstance(self.flow, FlowMap) else self.flow
            cond = self.layout.condition(given, cells)
            log_p += np.asarray(flow.log_prob(cells.numbers, cond=cond, key=key))
        for part, is_given, score in ((cells, False, -np.inf), (given, True, np.nan)):
            if unknown := self._unknown(frame, part, is_given):
                rows = (part.codes == UNKNOWN).any(1)
                log_p[rows] = score
                message = f"{unknown} {rows.sum()} such rows score {score}."
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        return log_p

    def _unknown(self, frame: pd.DataFrame, cells: Cells, is_given: bool) -> str | None:
        places = np.argwhere(cells.codes == UNKNOWN)
        if not len(places):
            return None
        name = self.layout.pick(TextColumn, given=is_given)[places[0, 1]].name
        return f"Training never saw {frame[name].iloc[places[0, 0]]!r} in column {name!r}."
