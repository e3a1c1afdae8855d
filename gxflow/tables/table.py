"""The model of a table."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, PRNGKeyArray

from ..models.joint import JointFlow
from ..storage import register
from .base import AbstractTable, in_turn
from .cells import as_frame, check_names, is_polars, to_polars
from .columns import Categories, Column, Encoded, LeftOut, Numbers
from .layout import Layout
from .relations import Relation

Rows = pd.DataFrame | Mapping


@register
class Table(AbstractTable):
    """A joint model of a data frame's rows, made by `train(frame)`. It holds no row of the data.

    It works on the host, and not inside `jit`. Trained on a polars frame, it samples such frames.
    """

    columns: tuple[Column, ...]
    given: tuple
    relations: tuple[Relation, ...]
    flow: JointFlow
    rows_used: int
    rows_read: int
    samples_polars: bool = False

    @property
    def layout(self) -> Layout:
        return Layout([c for c in self.columns if not isinstance(c, LeftOut)], self.given)

    def sample(
        self,
        key: PRNGKeyArray,
        n: int | None = None,
        *,
        cond: Rows | None = None,
        observed: Rows | None = None,
    ) -> Any:
        """Draw `n` rows, with the training frame's columns and types, less those left out.

        Args:
            key: The randomness.
            n: The number of rows. By default, one for each row of `cond` or `observed`.
            cond: Values of the given columns, as a frame or a dict. Its rows are used in turn.
                If they are whole rows of the table, their other columns are drawn afresh.
            observed: Values of any columns, likewise. An empty cell is not observed.
        """
        known = self._known(cond, observed, n)
        frame = self._completed(key, known, may_be_empty=True)
        return to_polars(frame) if self.samples_polars else frame

    def impute(self, key: PRNGKeyArray, frame: Any) -> Any:
        """The same frame, with its empty cells drawn given the rest of their rows.

        Columns that are given or left out stay as they are.
        """
        rows = as_frame(frame, "frame")
        names = [column.name for column in self.layout.columns]
        check_names(rows, names)
        drawn = self._completed(key, rows.reset_index(drop=True), may_be_empty=False)
        result = rows.copy()
        for column in self.layout.columns:
            is_empty = column.encode(rows.loc[:, column.name]).is_empty
            if is_empty.any() and column.name not in self.given:
                result[column.name] = _filled(rows[column.name], is_empty, drawn[column.name])
        return to_polars(result) if is_polars(frame) else result

    def log_prob(
        self, frame: Rows, *, key: PRNGKeyArray | None = None, observed: Rows | None = None
    ) -> Float[np.ndarray, " n"]:
        """Each row's log-probability in nats, given its given columns and any `observed` ones.

        Columns match by name. With `observed`, those in neither are marginalised, as is an empty
        cell in a column that had none. Whole numbers are dequantised, so they need a `key`. A
        category that training never saw gives `-inf`, or NaN if it is given or observed.
        """
        layout, frame = self.layout, as_frame(frame, "frame").reset_index(drop=True)
        names = [column.name for column in layout.columns]
        known = (
            pd.DataFrame(index=frame.index)
            if observed is None
            else in_turn(self._observed(observed), len(frame))
        )
        if both := [name for name in known if name in frame]:
            raise ValueError(
                f"Column {both[0]!r} is both scored and observed. Leave it out of one."
            )
        check_names(
            frame,
            [name for name in (names if observed is None else self.given) if name not in known],
        )
        if key is None and any(
            _is_dequantised(c) and c.name not in self.given for c in layout.columns
        ):
            raise ValueError("This model adds noise to whole numbers: pass `key=`.")
        known = pd.concat([known, frame[[name for name in self.given if name in frame]]], axis=1)
        frame = frame.drop(columns=[name for name in frame if name not in names or name in known])
        scored, seen = layout.encode(frame), self._evidence(known)
        extra = self._set_aside(frame, known, scored)
        packed = layout.pack(scored, len(frame)), layout.pack(seen, len(frame))
        log_p = extra + np.asarray(self.flow.score(packed[0], observed=packed[1], key=key))
        for rows, cells, score in ((frame, scored, -np.inf), (known, seen, np.nan)):
            for message, is_new in self._new_categories(rows, cells):
                log_p[is_new] = score
                warnings.warn(
                    f"{message} {is_new.sum()} such rows score {score}.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        return log_p

    def _set_aside(
        self, frame: pd.DataFrame, known: pd.DataFrame, cells: dict[Any, Encoded]
    ) -> np.ndarray:
        """Take from `cells` what the flow does not score, and give those parts' log-probability."""
        log_p, unseen = np.zeros(len(frame)), math.log(0.5 / self.rows_used)
        numeric = {c.name: c for c in self.layout.columns if isinstance(c, Numbers)}
        values = self.layout.read_numbers(pd.concat([frame, known], axis=1))

        def drop(name: Any, is_dropped: np.ndarray) -> None:
            codes, numbers, is_empty, is_new = cells[name]
            codes, numbers = (np.where(is_dropped, np.nan, a) for a in (codes, numbers))
            cells[name] = Encoded(codes, numbers, is_empty | is_dropped, is_new & ~is_dropped)

        for relation in self.relations:
            scored = [name for name in relation.names if name in cells]
            if scored and all(name in values for name in relation.names):
                gaps = relation.gaps(values)
                log_p += unseen * (np.abs(gaps) > 0)
                drop(scored[0], ~np.isnan(gaps))
        for name in numeric.keys() & cells.keys():
            low, high = numeric[name].bounds
            log_p += np.where(
                (values[name] < low) | (values[name] > high), -np.inf, unseen * cells[name].is_new
            )
            drop(name, cells[name].is_new)
            log_p += numeric[name].log_cell(cells[name])
        return log_p

    def _known(self, cond: Any, observed: Any, n: int | None) -> pd.DataFrame:
        if observed is None:
            rows = self._given_rows(cond, n)
            check_names(rows, self.given)
            return rows[list(self.given)]  # pyright: ignore[reportReturnType]
        observed = self._observed(observed)
        if cond is None and all(name in observed for name in self.given):
            return in_turn(observed, n)
        cond = self._known(cond, None, n)
        n = max(len(cond), len(observed)) if n is None else n
        return pd.concat(
            [in_turn(cond, n), in_turn(observed.drop(columns=list(cond), errors="ignore"), n)],
            axis=1,
        )

    def _observed(self, observed: Any) -> pd.DataFrame:
        rows, names = as_frame(observed, "observed"), [c.name for c in self.layout.columns]
        left_out = [c.name for c in self.columns if isinstance(c, LeftOut)]
        if unknown := [name for name in rows if name not in names + left_out]:
            raise ValueError(
                f"`observed` names {unknown[0]!r}, but the model has only {names}. "
                "Correct the name."
            )
        if not (kept := [name for name in rows if name in names]) and len(rows.columns):
            raise ValueError(
                f"Column {rows.columns[0]!r} is left out of the model, so it cannot be observed."
            )
        return rows[kept] if kept else pd.DataFrame(index=range(1))  # pyright: ignore[reportReturnType]

    def _evidence(self, known: pd.DataFrame) -> dict[Any, Encoded]:
        """An empty cell says nothing, except in a given column."""
        cells = self.layout.encode(known)
        for name in cells.keys() - set(self.given):
            cells[name] = cells[name]._replace(
                codes=np.where(cells[name].is_empty, np.nan, cells[name].codes)
            )
        for column in self.layout.columns:
            if isinstance(column, Numbers) and column.name in cells:
                column.warn_if_far(known[column.name])  # pyright: ignore[reportArgumentType]
                # Beyond those limits a net's answer grows without end, so it gets the limit.
                limits = np.array(column.seen) - column.origin
                cells[column.name] = cells[column.name]._replace(
                    numbers=cells[column.name].numbers.clip(*limits)
                )
        return cells

    def _completed(
        self, key: PRNGKeyArray, known: pd.DataFrame, *, may_be_empty: bool
    ) -> pd.DataFrame:
        layout, cells = self.layout, self._evidence(known)
        for message, _ in self._new_categories(known, cells):
            raise ValueError(f"{message} Give values that the model was trained on.")
        barred = None if may_be_empty else layout.empty_codes()
        drawn = layout.unpack(
            self.flow.complete(key, None, observed=layout.pack(cells, len(known)), barred=barred)
        )
        numeric = {c.name: c for c in layout.columns if isinstance(c, Numbers)}
        values = {name: column.values(*drawn[name]) for name, column in numeric.items()}
        is_drawn = {name: np.ones(len(known), bool) for name in numeric}
        for name in numeric.keys() & cells.keys():
            is_drawn[name] = cells[name].is_empty & (name not in self.given)
            values[name] = np.where(
                is_drawn[name], values[name], numeric[name].notation.read(known.loc[:, name])
            )
        for relation in self.relations:
            relation.enforce(values, is_drawn)
            for name in relation.names:
                values[name] = np.where(
                    is_drawn[name], numeric[name].rounded(values[name]), values[name]
                )
        columns = {
            c.name: c.notation.write(values[c.name])
            if isinstance(c, Numbers)
            else c.decode(*drawn[c.name])
            for c in layout.columns
        }
        return pd.DataFrame(
            columns | {name: known[name] for name in numeric.keys() & set(self.given)}
        )

    def _new_categories(
        self, rows: pd.DataFrame, cells: dict[Any, Encoded]
    ) -> list[tuple[str, np.ndarray]]:
        text = (
            c.name for c in self.layout.columns if isinstance(c, Categories) and c.name in cells
        )
        return [
            (f"Training never saw {rows[name].iloc[is_new.argmax()]!r} in column {name!r}.", is_new)
            for name in text
            if (is_new := cells[name].is_new).any()
        ]


def _is_dequantised(column: Categories | Numbers) -> bool:
    return (
        isinstance(column, Numbers)
        and column.has_number
        and column.is_whole
        and not column.notation.noun
    )


def _filled(series: Any, is_empty: np.ndarray, drawn: Any) -> pd.Series:
    """In the series' own type if that can hold what was drawn, or else in the drawn one."""
    cells = pd.Series(np.where(is_empty, drawn.astype(object), series.astype(object)), series.index)
    if isinstance(series.dtype, pd.CategoricalDtype):
        new = [value for value in drawn[is_empty].unique() if value not in series.cat.categories]
        return cells.astype(series.cat.add_categories(new).dtype)
    return cells.astype(drawn.dtype if is_empty.all() else series.dtype)
