"""The default solver, which diffrax lacks."""

from typing import Any, ClassVar

import diffrax
import jax
import numpy as np

from ..storage import register


@register
class CashKarp(diffrax.AbstractERK):
    """The 5(4) Runge-Kutta pair of Cash and Karp (1990).

    It takes six evaluations a step with nothing carried over from the step before, where
    Dopri5 and Tsit5 would take seven once a lane can change rows.
    """

    tableau: ClassVar = diffrax.ButcherTableau(
        c=np.array([1 / 5, 3 / 10, 3 / 5, 1, 7 / 8]),
        a_lower=(
            np.array([1 / 5]),
            np.array([3 / 40, 9 / 40]),
            np.array([3 / 10, -9 / 10, 6 / 5]),
            np.array([-11 / 54, 5 / 2, -70 / 27, 35 / 27]),
            np.array([1631 / 55296, 175 / 512, 575 / 13824, 44275 / 110592, 253 / 4096]),
        ),
        b_sol=np.array([37 / 378, 0, 250 / 621, 125 / 594, 0, 512 / 1771]),
        b_error=np.array([37 / 378, 0, 250 / 621, 125 / 594, 0, 512 / 1771])
        - np.array([2825 / 27648, 0, 18575 / 48384, 13525 / 55296, 277 / 14336, 1 / 4]),
    )

    @staticmethod
    def interpolation_cls(*, t0: Any, t1: Any, y0: Any, y1: Any, k: Any) -> Any:
        # The fifth stage is the one at the end of the step.
        k0, k1 = (jax.tree.map(lambda stages, i=i: stages[i], k) for i in (0, 4))
        return diffrax.ThirdOrderHermitePolynomialInterpolation(
            t0=t0, t1=t1, y0=y0, y1=y1, k0=k0, k1=k1
        )

    def order(self, terms: Any) -> int:
        return 5
