"""How a table's cells lie in the joint model's vector: every code, then every free number."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from ..spaces.categorical import Categorical
from ..spaces.product import Product
from ..spaces.real import Real
from ..spaces.variables import Variables
from .columns import Categories, Encoded, Numbers


@dataclasses.dataclass(frozen=True)
class Layout:
    """The columns that are not left out, and the names of the given ones."""

    columns: list[Categories | Numbers]
    given: tuple

    @property
    def coded(self) -> list[Categories | Numbers]:
        return [column for column in self.columns if column.size]

    @property
    def numeric(self) -> list[Numbers]:
        return [
            column for column in self.columns if isinstance(column, Numbers) and column.has_number
        ]

    def space(self) -> Product:
        codes = Categorical([c.size for c in self.coded], [c.ordered for c in self.coded])
        return Product(
            {"codes": codes, "numbers": Real()},
            {"codes": len(self.coded), "numbers": len(self.numeric)},
        )

    def variables(self) -> Variables:
        """A column's code and number are observed together, and the number needs the code 0."""
        names = [column.name for column in (*self.coded, *self.numeric)]
        units = {column.name: index for index, column in enumerate(self.columns)}
        gates = {column.name: index for index, column in enumerate(self.coded)}
        return dataclasses.replace(
            self.space().variables((len(names),)),
            units=[units[name] for name in names],
            entries=[0] * len(names),
            gates=[-1] * len(self.coded) + [gates.get(column.name, -1) for column in self.numeric],
            given=[name in self.given for name in names],
        )

    def empty_codes(self) -> np.ndarray:
        codes = [column.size - 1 if column.has_empty else -1 for column in self.coded]
        return np.array(codes + [-1] * len(self.numeric), np.int32)

    def read_numbers(self, frame: pd.DataFrame) -> dict[Any, np.ndarray]:
        """The frame's numeric columns as floats, whatever their notation."""
        numeric = (c for c in self.columns if isinstance(c, Numbers) and c.name in frame)
        return {c.name: c.notation.read(frame[c.name]) for c in numeric}  # pyright: ignore[reportArgumentType]

    def encode(self, frame: pd.DataFrame) -> dict[Any, Encoded]:
        """Those of the columns that the frame has."""
        return {c.name: c.encode(frame[c.name]) for c in self.columns if c.name in frame}  # pyright: ignore[reportArgumentType]

    def pack(self, cells: dict[Any, Encoded], rows: int) -> Float[np.ndarray, "n d"]:
        nothing = np.full(rows, np.nan)
        codes = [cells[c.name].codes if c.name in cells else nothing for c in self.coded]
        numbers = [cells[c.name].numbers if c.name in cells else nothing for c in self.numeric]
        return np.stack(codes + numbers, 1)

    def unpack(self, sample: dict[str, Any]) -> dict[Any, tuple[np.ndarray, np.ndarray]]:
        """Each column's codes and free numbers."""
        codes, numbers = (
            {
                c.name: cells
                for c, cells in zip(columns, np.asarray(sample[entry], float).T, strict=True)
            }
            for entry, columns in (("codes", self.coded), ("numbers", self.numeric))
        )
        nothing = np.full(len(sample["codes"]), np.nan)
        return {
            c.name: (codes.get(c.name, nothing), numbers.get(c.name, nothing)) for c in self.columns
        }
