"""The classical fit that a joint net corrects."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._core import precision
from .._core.checks import device_floats
from .._core.frozen import Frozen
from ..solvers.elimination import symmetric_inverse
from ..spaces.variables import Variables
from ..storage import register

_LDA_RIDGE, _DOUBT = 3e-3, 3e-3


class Evidence(NamedTuple):
    """A flat sample in the field's units, which of its numbers are known, and the condition."""

    values: Float[Array, " d"]
    known: Bool[Array, " d"]
    cond: Any


@register
class PartialMixture(Frozen):
    """A Gaussian mixture over the continuous variables, whose means move with the categories.

    Attributes:
        effects: How the means move with each category.
        roots: For each discrete variable, `R` such that it adds `R^T R` to the covariance while it
            is not known. `R` is upper triangular, with no more rows in use than categories.
        slopes: How the means move with a real condition.
        sharpness: For each discrete variable, the power that calibrates the numbers' likelihood.
    """

    log_weights: Float[Array, " k"] = eqx.field(converter=device_floats)
    means: Float[Array, "k c"] = eqx.field(converter=device_floats)
    covariances: Float[Array, "k c c"] = eqx.field(converter=device_floats)
    effects: Float[Array, "categories c"] = eqx.field(converter=device_floats)
    roots: Float[Array, "discrete c c"] = eqx.field(converter=device_floats)
    slopes: Float[Array, "cond c"] = eqx.field(converter=device_floats)
    sharpness: Float[Array, " discrete"] = eqx.field(converter=device_floats)

    def velocity(
        self, variables: Variables, t: Array, z: Array, evidence: Evidence, flowing: Array
    ) -> Array:
        """The exact field of the flowing numbers, given the evidence."""
        continuous = variables.continuous
        known, flowing = evidence.known[continuous], flowing[continuous]
        # What is seen of each number is `gain` times it, plus noise.
        gain = jnp.where(flowing, t, known)
        noise = jnp.where(flowing, (1 - t) ** 2, jnp.where(known, 1e-5, 1))
        seen = jnp.where(flowing, z[continuous], known * evidence.values[continuous])

        def component(mean: Array, covariance: Array) -> tuple[Array, Array]:
            inverse, log_determinant = symmetric_inverse(
                gain[:, None] * covariance * gain + jnp.diag(noise)
            )
            residual = seen - gain * mean
            pull = jnp.sum(inverse * residual, 1)
            velocity = mean + jnp.sum(covariance * gain * pull, 1) - (1 - t) * pull
            return velocity, -(jnp.sum(residual * pull) + log_determinant) / 2

        with precision.full():
            velocities, fits = jax.vmap(component)(*self._moments(variables, evidence))
            velocity = jax.nn.softmax(self.log_weights + fits) @ velocities
        return jnp.zeros_like(z).at[continuous].set(velocity)

    def log_likelihoods(
        self, variables: Variables, evidence: Evidence, groups: list[np.ndarray]
    ) -> list[Float[Array, "m size"]]:
        """Of the known numbers under each category of variables that are not known, as in LDA."""
        known = evidence.known[variables.continuous]
        with precision.full():
            (mean,), (covariance,) = self._moments(variables, evidence)
            both = jnp.outer(known, known)
            inverse = (
                both * symmetric_inverse(both * covariance + _LDA_RIDGE * np.eye(len(known)))[0]
            )
            residual = evidence.values[variables.continuous] - mean

            def of_variable(effects: Array, root: Array) -> Array:
                # Woodbury's identity takes the variable's own spread out of the covariance.
                offsets = residual - effects
                pulls = offsets @ inverse
                inner = symmetric_inverse(jnp.eye(len(root)) - root @ inverse @ root.T)[0]
                shared = pulls @ root.T
                return -(jnp.sum(offsets * pulls, 1) + jnp.sum(shared @ inner * shared, 1)) / 2

            def of_group(indices: np.ndarray) -> Array:
                places = np.searchsorted(variables.discrete, indices)
                size = variables.sizes[indices[0]]
                roots = ~evidence.known[indices, None, None] * self.roots[places, :size]
                found = jax.vmap(of_variable)(self.effects[_categories(variables, indices)], roots)
                return self.sharpness[places, None] ** known.mean() * found

            return list(map(of_group, groups))

    def _moments(self, variables: Variables, evidence: Evidence) -> tuple[Array, Array]:
        """The means and covariances, given the known categories and the condition."""
        discrete = variables.discrete
        has_code, codes = evidence.known[discrete], evidence.values[discrete].astype(int)
        shift = has_code @ self.effects[np.cumsum([0, *variables.sizes])[discrete] + codes]
        if len(self.slopes):
            shift += jnp.ravel(evidence.cond) @ self.slopes
        unexplained = jnp.tensordot(~has_code, self.roots.mT @ self.roots, 1)
        return self.means + shift, self.covariances + unexplained


def _categories(variables: Variables, indices: np.ndarray) -> Int[np.ndarray, "m size"]:
    """The places, among all categories, of those of some variables that have equally many."""
    starts = np.cumsum([0, *variables.sizes])[indices]
    return starts[:, None] + np.arange(variables.sizes[indices[0]])


@register
class JointStart(Frozen):
    """What a joint net corrects: the log frequencies, and perhaps a fit of the numbers."""

    log_frequencies: Float[Array, " categories"] = eqx.field(converter=device_floats)
    numbers: PartialMixture | None
    #: Whether the fit also starts the numbers' flow, which costs far more than the logits do.
    flows: bool = eqx.field(static=True)

    def logits(
        self, variables: Variables, evidence: Evidence, groups: list[np.ndarray]
    ) -> list[Float[Array, "m size"]]:
        """By Bayes's rule, for each group of variables that have equally many categories."""
        priors = [self.log_frequencies[_categories(variables, indices)] for indices in groups]
        if self.numbers is None:
            return priors
        likelihoods = self.numbers.log_likelihoods(variables, evidence, groups)
        # Far from the data, a Gaussian is surer than it has a right to be.
        return [
            jnp.logaddexp(jax.nn.log_softmax(prior + likelihood), prior + np.log(_DOUBT))
            for prior, likelihood in zip(priors, likelihoods, strict=True)
        ]
