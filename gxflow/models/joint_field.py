"""The velocity of some variables, and the probabilities of others, given any that are known."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.checks import Shape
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
from .joint_start import Evidence, JointStart
from .parameterizations import EDMParameterization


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

        has_code = evidence.known & self.variables.is_discrete
        codes = jnp.where(has_code, evidence.values, 0).astype(int)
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
