"""The right-hand sides of a model's ODEs."""

import abc
import contextlib
import functools
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._core import precision
from .._core.batching import Rows
from ..solvers.divergence import Divergence, Traced
from ..solvers.ode import Integrator, Solution
from .base import GenerativeModel
from .conditions import Code


class Dynamics(eqx.Module):
    """A model's velocity, and the rates of some `integrals` that are taken along the way."""

    model: GenerativeModel
    guidance: Array | None
    integrals: ClassVar[int]

    @abc.abstractmethod
    def rates(
        self, t: Array, x: Array, code: Code, drawn: Array | None
    ) -> tuple[Array, Float[Array, " integrals"]]:
        """One row's velocity and rates."""

    def draw(self, rows: Rows, z: Array) -> Array | None:
        """Each row's randomness, which stays fixed through its solve."""
        return None

    def solve(
        self,
        integrator: Integrator,
        z: Array,
        rows: Rows,
        t0: ArrayLike,
        t1: ArrayLike,
        ts: Array | None = None,
    ) -> Solution:
        """Carry `z` from `t0` to `t1` under the rows' conditions."""
        cond, valid = self.model.usable_conditions(rows)
        with self._precision(integrator):
            code = rows.map(lambda cond, _: self.model.vector_field.encode(cond), cond, valid)
        return self.solve_encoded(integrator, z, code, valid, rows, t0, t1, ts)

    def _precision(self, integrator: Integrator) -> contextlib.AbstractContextManager:
        tolerance = None if integrator.steps else max(integrator.rtol, integrator.atol)
        return precision.for_solve(density=self.integrals > 0, tolerance=tolerance)

    def solve_encoded(
        self,
        integrator: Integrator,
        z: Array,
        code: Code,
        valid: Array,
        rows: Rows,
        t0: ArrayLike,
        t1: ArrayLike,
        ts: Array | None = None,
    ) -> Solution:
        """The same, given each row's encoded condition and whether it is usable."""

        def rates(t: Array, x: Array, args: tuple[Code, Array | None]) -> tuple[Array, Array]:
            return self.rates(t, x, *args)

        z, before = jax.vmap(Code.whiten, (0, None, 0))(code, t0, z)
        with self._precision(integrator):
            args = code._replace(affine=None), self.draw(rows, z)
            width = rows.fitting(lambda x, args: rates(jnp.zeros(()), x, args), z, args).width
            solution = integrator.solve(
                rates,
                z,
                args,
                t0=t0,
                t1=t1,
                integrals=self.integrals,
                valid=valid,
                count=rows.count,
                width=width,
                ts=ts,
            )

        def coloured(t: ArrayLike, z: Array, integrals: Array) -> tuple[Array, Array]:
            x, after = jax.vmap(Code.colour, (0, None, 0))(code, t, z)
            return x, integrals + (after - before)[:, None] * (np.arange(self.integrals) == 0)

        at_times = (
            functools.partial(coloured, t1)
            if ts is None
            else functools.partial(jax.vmap(coloured, (0, 1, 1), 1), ts)
        )
        return Solution(*at_times(solution.x, solution.integrals), solution.status, solution.steps)


class Transport(Dynamics):
    """The velocity alone."""

    integrals = 0

    def rates(self, t: Array, x: Array, code: Code, drawn: None) -> tuple[Array, Array]:
        def predict(code: Code) -> Array:
            return self.model.vector_field.velocity(t, x, code)

        return self.model.guided(predict, code, self.guidance), jnp.zeros(0, x.dtype)


class WithDivergence(Dynamics):
    """The velocity and its divergence, whose integral is a log-determinant."""

    divergence: Divergence
    integrals = 1

    def draw(self, rows: Rows, z: Array) -> Array | None:
        return jax.vmap(self.divergence.draw)(rows.keys_for(1), z)

    def rates(self, t: Array, x: Array, code: Code, drawn: Array | None) -> tuple[Array, Array]:
        field = self.model.vector_field

        def predict(code: Code) -> Traced:
            return self.divergence.trace(
                lambda x: field.velocity(t, x, code),
                x,
                drawn,
                lambda: field.velocity_and_divergence(t, x, code),
            )

        velocity, divergence = self.model.guided(predict, code, self.guidance)
        return velocity, divergence[None]
