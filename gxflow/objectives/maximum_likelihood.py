"""Maximum likelihood through the ODE."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from .._core.batching import Rows
from ..models.base import GenerativeModel, replaced
from ..models.cnf import ContinuousNormalizingFlow
from ..models.conditions import Code
from ..models.dynamics import WithDivergence
from ..solvers.divergence import Divergence
from .ends import read_batch
from .method import Batch, Loss, Method, Parts


class _Penalised(WithDivergence):
    """Also integrates the penalties, negated because a density is solved from 1 to 0."""

    kinetic: float
    jacobian: float
    integrals = 2

    def rates(self, t: Array, x: Array, code: Code, drawn: Array | None) -> tuple[Array, Array]:
        velocity, divergence, jacobian = self.divergence(
            lambda x: self.model.vector_field.velocity(t, x, code), x, drawn
        )
        penalty = self.kinetic * jnp.sum(velocity**2) + self.jacobian * jacobian
        return velocity, jnp.stack([divergence, -penalty])


class MaximumLikelihood(Method):
    """The mean of `-log_prob` for each dimension (FFJORD; Grathwohl et al. 2019).

    Each step solves the ODE and differentiates it with the model's adjoint, so it is slow.
    It is best used to fine-tune a flow-matched model.

    Attributes:
        kinetic: The weight of the penalty `integral of |v|^2 dt` (Finlay et al. 2020).
        jacobian: The weight of the penalty `integral of |dv/dx|_F^2 dt`.
        tolerance: The solver's tolerance during training, unless the model takes fixed steps.
        divergence: The divergence during training. By default, the model's.
    """

    kinetic: float = 0.0
    jacobian: float = 0.0
    tolerance: float = 1e-3
    divergence: Divergence | None = None

    cost = 16

    def __call__(self, model: ContinuousNormalizingFlow, batch: Batch, key: PRNGKeyArray) -> Loss:
        x, cond = read_batch(model, batch)
        model = model.with_solver(
            rtol=self.tolerance,
            atol=self.tolerance,
            steps=model.integrator.steps,
            divergence=self.divergence,
        )
        rows = Rows(x, cond, jax.random.split(key, len(x)), None, width=len(x))
        dynamics = _Penalised(model, None, model.divergence, self.kinetic, self.jacobian)
        (log_p, _), solution = model.score(dynamics, rows)
        nll, penalty = -log_p.mean(), solution.integrals[:, 1].mean()
        metrics = {"nll": nll, "penalty": penalty, "solver_steps": solution.steps.mean()}
        return (nll + penalty) / math.prod(model.shape), metrics

    def build(self, parts: Parts) -> ContinuousNormalizingFlow:
        return super().build(parts._replace(label_dropout=0.0))  # pyright: ignore[reportReturnType]

    def adopt(self, model: GenerativeModel) -> GenerativeModel:
        if not isinstance(model, ContinuousNormalizingFlow):
            raise TypeError("MaximumLikelihood trains a flow. Pass `model.to_flow()`.")
        # The field will leave its path, and nothing here trains the dropped label.
        return replaced(model, path=None, label_dropout=0.0)
