"""What each number of a flattened sample is, for models that treat them one by one."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import numpy as np

from .._core.checks import Shape
from ..storage import register


def _flat(values: Any) -> tuple[int, ...]:
    return tuple(np.ravel(values).astype(int).tolist())


@register
class Variables(eqx.Module):
    """One entry in each tuple for each number.

    Attributes:
        sizes: Its number of categories, or 0 if it is continuous.
        ordered: Whether neighbouring categories are alike.
        units: Numbers of one unit, such as the coordinates of a point, are observed together.
        entries: Which entry of a dict it is in.
        kinds: Numbers of one kind, such as the tokens of a series, share their embeddings.
        gates: The categorical number that must be 0 for this one to exist, or -1.
        given: Whether it is always observed, and never modelled.
    """

    sizes: tuple[int, ...] = eqx.field(static=True, converter=_flat)
    ordered: tuple[int, ...] = eqx.field(static=True, converter=_flat)
    units: tuple[int, ...] = eqx.field(static=True, converter=_flat)
    entries: tuple[int, ...] = eqx.field(static=True, converter=_flat)
    kinds: tuple[int, ...] = eqx.field(static=True, converter=_flat)
    gates: tuple[int, ...] = eqx.field(static=True, converter=_flat)
    given: tuple[int, ...] = eqx.field(static=True, converter=_flat)

    @staticmethod
    def separate(shape: Shape, **changes: Any) -> "Variables":
        """Continuous numbers that share nothing, but for the `changes`."""
        own = np.arange(math.prod(shape))
        plain = {"sizes": 0 * own, "ordered": 0 * own, "entries": 0 * own, "given": 0 * own}
        return Variables(**plain | {"units": own, "kinds": own, "gates": 0 * own - 1} | changes)

    @staticmethod
    def joined(parts: Sequence["Variables"]) -> "Variables":
        def column(name: str) -> np.ndarray:
            arrays, start = [], 0
            for part in parts:
                arrays.append(np.array(getattr(part, name), int) + start)
                start = (
                    arrays[-1].max(initial=start - 1) + 1
                    if name in ("units", "entries", "kinds")
                    else 0
                )
            return np.concatenate(arrays)

        return Variables(*(column(field.name) for field in dataclasses.fields(Variables)))

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def is_discrete(self) -> np.ndarray:
        return np.array(self.sizes, int) > 0

    @property
    def discrete(self) -> np.ndarray:
        return np.flatnonzero(self.is_discrete)

    @property
    def continuous(self) -> np.ndarray:
        return np.flatnonzero(~self.is_discrete)
