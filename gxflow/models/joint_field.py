"""The velocity of some variables, and the probabilities of others, given any that are known."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._core import precision
from .._core.checks import Shape, device_floats
from .._core.frozen import Frozen
from ..nn.joint import JointNet, Logits, View
from ..paths import ConditionalOptimalTransport
from ..solvers.divergence import ExactDivergence, Traced
from ..spaces.base import Manifold
from ..spaces.product import ProductManifold
from ..spaces.variables import Variables
from ..storage import register
from .conditions import Code
from .density_net import DensityNet
from .fields import AbstractField
from .parameterizations import EDMParameterization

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
            inverse, log_determinant = _inverse(gain[:, None] * covariance * gain + jnp.diag(noise))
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
            inverse = both * _inverse(both * covariance + _LDA_RIDGE * np.eye(len(known)))[0]
            residual = evidence.values[variables.continuous] - mean

            def of_variable(effects: Array, root: Array) -> Array:
                # Woodbury's identity takes the variable's own spread out of the covariance.
                offsets = residual - effects
                pulls = offsets @ inverse
                inner = _inverse(jnp.eye(len(root)) - root @ inverse @ root.T)[0]
                shared = pulls @ root.T
                return -(jnp.sum(offsets * pulls, 1) + jnp.sum(shared @ inner * shared, 1)) / 2

            def of_group(indices: np.ndarray) -> Array:
                places, size = (
                    np.searchsorted(variables.discrete, indices),
                    variables.sizes[indices[0]],
                )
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


def _inverse(matrix: Float[Array, "c c"]) -> tuple[Array, Array]:
    """With the log-determinant, by the sweep operator, which unlike LAPACK vectorises over rows."""

    def sweep(carry: tuple[Array, Array], unit: Array) -> tuple[tuple[Array, Array], None]:
        a, log_determinant = carry
        column = jnp.sum(a * unit, 1)
        pivot = jnp.sum(column * unit)
        others = (a - jnp.outer(column, column) / pivot) * jnp.outer(1 - unit, 1 - unit)
        edge = jnp.outer((1 - unit) * column, unit) / pivot
        swept = others + edge + edge.T - jnp.outer(unit, unit) / pivot
        return (swept, log_determinant + jnp.log(pivot)), None

    start = matrix, jnp.zeros((), matrix.dtype)
    swept, log_determinant = jax.lax.scan(sweep, start, jnp.eye(len(matrix), dtype=matrix.dtype))[0]
    return -swept, log_determinant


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


@register
class JointField(AbstractField):
    """A joint net on the straight path. Samples are flat, and a code holds their `Evidence`.

    A code's `active` numbers are the ones that flow.
    """

    net: JointNet
    manifold: Manifold
    base: JointStart
    shape: Shape = eqx.field(static=True)
    encoder: Callable[[Array], Any] | None = None
    density_net: DensityNet | None = None

    @property
    def variables(self) -> Variables:
        return self.net.variables

    def encode_condition(self, cond: Any) -> Any:
        summary = cond if self.encoder is None else self.encoder(cond)
        return summary if self.density_net is None else self.density_net.condense(summary)

    def code(self, evidence: Evidence, flowing: Array) -> Code:
        """For the numbers' flow, once the categories are known."""
        if self.density_net is None:
            return Code(evidence, flowing)
        sizes = np.array(self.variables.sizes)
        categories = np.concatenate([np.arange(size) for size in sizes])
        one_hot = evidence.values[np.repeat(np.arange(len(sizes)), sizes)] == categories
        return Code(evidence, flowing, *self.density_net(evidence.cond, one_hot.astype(float)))

    def encode(self, cond: Any) -> Code:
        """With nothing known."""
        nothing = jnp.zeros(len(self.variables))
        evidence = Evidence(nothing, nothing > 0, self.encode_condition(cond))
        return self.code(evidence, jnp.asarray(~self.variables.is_discrete))

    def velocity(self, t: Array, x: Array, code: Code) -> Array:
        evidence, flowing = code.value, jnp.asarray(code.active)
        x = self.geometry(
            "project", self.filled(jnp.where(flowing, x, evidence.values), flowing | evidence.known)
        )
        path = ConditionalOptimalTransport()
        skip, out = EDMParameterization().rates(path, t)
        is_flat = self._per_number(lambda part, x: jnp.full_like(x, part.is_flat), x) > 0
        output = self.net(
            t,
            self._view(jnp.where(flowing & is_flat, out * x, x), evidence, flowing),
            evidence.cond,
        )[0]
        if code.mixture is not None:
            start = code.mixture.velocity(path.coefficients(t), x)
        elif self.base.numbers is not None and self.base.flows:
            start = self.base.numbers.velocity(self.variables, t, x, evidence, flowing)
        else:
            start = is_flat * skip * x
        return code.masked(self.geometry("tangent", x, start + out * output), 0)

    def velocity_and_divergence(self, t: Array, x: Array, code: Code) -> Traced:
        continuous = self.variables.continuous

        def of_continuous(numbers: Array) -> Array:
            return self.velocity(t, x.at[continuous].set(numbers), code)[continuous]

        velocity, divergence, _ = ExactDivergence()(of_continuous, x[continuous], None)
        return jnp.zeros_like(x).at[continuous].set(velocity), divergence

    def log_probabilities(self, evidence: Evidence) -> list[Logits]:
        """Of the categories of each discrete variable, given the evidence."""
        view = self._view(
            self.filled(evidence.values, evidence.known), evidence, jnp.zeros_like(evidence.known)
        )
        found = self.net(jnp.zeros(()), view, evidence.cond)[1]
        starts = self.base.logits(self.variables, evidence, [logits.indices for logits in found])
        return [
            Logits(indices, jax.nn.log_softmax(values + start))
            for (indices, values), start in zip(found, starts, strict=True)
        ]

    def geometry(self, method: str, *arrays: Array) -> Array:
        """One of the manifold's methods, on flat samples."""
        return getattr(self.manifold, method)(*(a.reshape(self.shape) for a in arrays)).ravel()

    def filled(self, z: Array, is_there: Array) -> Array:
        """With a point of the manifold in the gaps, so that its formulas stay finite."""
        if self.manifold.is_flat:
            return jnp.where(is_there, z, 0)
        return jnp.where(
            is_there, z, self.manifold.sample_noise(jax.random.key(0), self.shape).ravel()
        )

    def noise_log_prob(self, z: Array, flowing: Array) -> Float[Array, ""]:
        return self._over_points("noise_log_prob", z, flowing)

    def log_volume(self, z: Array, flowing: Array) -> Float[Array, ""]:
        return self._over_points("log_volume", z, flowing)

    def _over_points(self, method: str, z: Array, flowing: Array) -> Float[Array, ""]:
        def shared_out(part: Manifold, x: Array) -> Array:
            values = getattr(part, method)(x)
            return jnp.repeat(values.ravel(), x.size // values.size) * values.size / x.size

        z = self.geometry("project", self.filled(z, flowing))
        return jnp.sum(jnp.where(flowing, self._per_number(shared_out, z), 0))

    def _view(self, z: Array, evidence: Evidence, flowing: Array) -> View:
        def channel(index: int) -> Array:
            def pick(part: Manifold, x: Array) -> Array:
                return jnp.pad(part.embed(x).reshape(x.size, -1), ((0, 0), (0, 1)))[:, index]

            return jnp.where(self.variables.is_discrete, 0, self._per_number(pick, z))

        codes = jnp.where(evidence.known & self.variables.is_discrete, evidence.values, 0).astype(
            int
        )
        channels = jnp.stack([channel(0), channel(1)], 1)
        return View(
            jnp.where((evidence.known | flowing)[:, None], channels, 0),
            codes,
            evidence.known,
            flowing,
        )

    def _per_number(self, function: Callable[[Manifold, Array], Array], z: Array) -> Array:
        if isinstance(self.manifold, ProductManifold):
            return self.manifold.each(function, z)
        return function(self.manifold, z.reshape(self.shape)).ravel()
