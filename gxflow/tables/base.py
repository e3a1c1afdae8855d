"""What every table has: columns, a report, and given values."""

from collections.abc import Collection
from typing import Any

import equinox as eqx
import numpy as np
import pandas as pd

from .._core.checks import check_count
from .cells import as_frame
from .columns import LeftOut


class AbstractTable(eqx.Module):
    """A model of a data frame's rows. It works on the host, and not inside `jit`."""

    columns: eqx.AbstractVar[tuple[Any, ...]]
    given: eqx.AbstractVar[tuple]
    flow: eqx.AbstractVar[Any]
    rows_used: eqx.AbstractVar[int]
    rows_read: eqx.AbstractVar[int]

    @property
    def report(self) -> str:
        """How each column was treated, and how many rows were used."""
        width = max(len(str(column.name)) for column in self.columns)
        lines = [f"{self.rows_used:,} of {self.rows_read:,} rows used"]
        lines[0] += "; the others are empty" if self.rows_used < self.rows_read else ""
        for column in self.columns:
            role = "given: " if column.name in self.given else ""
            lines.append(f"  {column.name!s:<{width}}  {role}{column.describe()}")
        return "\n".join(lines)

    def _given_rows(self, cond: Any, n: int | None) -> pd.DataFrame:
        if n is not None:
            check_count(n, "n", minimum=0)
        if (cond is None) == bool(self.given):
            raise ValueError(
                f"This model needs values for {list(self.given)}: pass `cond=` or --given."
                if cond is None
                else "This model has no given columns. To set some, pass `observed=`."
            )
        if cond is None:
            return pd.DataFrame(index=range(1 if n is None else n))
        cond = as_frame(cond, "cond")
        self._check_nothing_else_is_set(cond.columns)
        return in_turn(cond, n)

    def _check_nothing_else_is_set(self, names: Collection) -> None:
        """Whole rows are a natural source of conditions, but a few modelled cells are a mistake."""
        kept = [c.name for c in self.columns if not isinstance(c, LeftOut)]
        modelled = [name for name in kept if name not in self.given]
        held = [name for name in modelled if name in names]
        if held and held != modelled:
            raise ValueError(
                f"The columns {held} are drawn by the model, and cannot be set. Leave them out, "
                "or pass them as `observed`."
            )


def in_turn(rows: pd.DataFrame, n: int | None) -> pd.DataFrame:
    """`n` rows, going through these again and again."""
    if not len(rows) or (n is not None and n < len(rows)):
        raise ValueError(f"{n} samples cannot cover {len(rows)} given rows. Leave out `n`.")
    return rows.iloc[np.arange(n or len(rows)) % len(rows)].reset_index(drop=True)
