"""A mixture density network (Bishop 1994), from which a conditional flow starts.

A posterior is often a hundred times narrower than its prior, and flow matching finds it slowly.
Maximum likelihood finds it fast. So a small net predicts an affine map that whitens the samples,
and a mixture in those coordinates. The field is the mixture's own, plus a net's correction.
"""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._core import precision
from .._core.checks import device_floats
from .._core.frozen import Frozen
from ..nn.layers import Dense
from ..nn.resnet import GatedBlock
from ..paths import Coefficients
from ..spaces.manifolds import WINDING_SPREAD, Circle
from ..storage import register
from .whitening import Affine

_LARGEST_LOG_SCALE = 8.0
_WINDINGS = np.arange(-2, 3)[:, None, None]
#: The weight of a standard normal's NLL, which settles how the map and the mixture share a scale.
_ANCHOR = 0.05


class Mixture(eqx.Module):
    """Gaussians with the covariances `diag(variances) + direction direction^T`, wrapped on angles.

    Attributes:
        flat: The indices of the numbers on a line.
        angles: Those of the numbers on a circle. The arrays hold the flat ones, and then these.
    """

    log_weights: Float[Array, " k"]
    means: Float[Array, "d k"]
    variances: Float[Array, "d k"]
    directions: Float[Array, "flat k"]
    flat: tuple[int, ...] = eqx.field(static=True)
    angles: tuple[int, ...] = eqx.field(static=True)

    def log_prob(self, x: Array) -> Float[Array, ""]:
        """Less a constant."""
        one, zero = jnp.ones(()), jnp.zeros(())
        return jax.nn.logsumexp(self._components(Coefficients(one, zero, zero, zero), x)[0])

    def velocity(self, at: Coefficients, x: Array) -> Array:
        """That of the path from noise to the mixture. It is 0 for numbers on other manifolds."""
        logits, velocities = self._components(at, x)
        mean = jnp.sum(jax.nn.softmax(logits) * velocities, 1)
        places = np.array(self.flat + self.angles, int)
        return jnp.zeros(x.size, x.dtype).at[places].set(mean).reshape(x.shape)

    def _components(self, at: Coefficients, x: Array) -> tuple[Array, Array]:
        count, x = len(self.flat), x.reshape(-1, 1)
        flat = _on_line(
            at,
            x[np.array(self.flat, int)],
            self.means[:count],
            self.variances[:count],
            self.directions,
        )
        angles = _on_circle(
            at, x[np.array(self.angles, int)], self.means[count:], self.variances[count:]
        )
        return self.log_weights + flat[0] + angles[0], jnp.concatenate([flat[1], angles[1]])


def _on_line(
    at: Coefficients, x: Array, means: Array, variances: Array, directions: Array
) -> tuple[Array, Array]:
    """Each component's log-density at `x` and its velocity, by Sherman and Morrison's formula."""
    offsets, diagonal = x - at.alpha * means, at.alpha**2 * variances + at.sigma**2
    leaning = at.alpha * directions / diagonal
    stretch = 1 + jnp.sum(at.alpha * directions * leaning, 0)
    along = jnp.sum(leaning * offsets, 0) / stretch
    pulls = offsets / diagonal - leaning * along
    # A sum of squares, which rounding cannot make negative.
    log_p = -(jnp.sum(diagonal * pulls**2 + jnp.log(diagonal), 0) + along**2 + jnp.log(stretch)) / 2
    rates = at.d_alpha * at.alpha * variances + at.d_sigma * at.sigma
    return log_p, at.d_alpha * (means + directions * along) + rates * pulls


def _on_circle(at: Coefficients, x: Array, means: Array, variances: Array) -> tuple[Array, Array]:
    """The same for angles, whose path adds wrapped normal noise."""
    total = at.alpha + at.sigma
    spread, rate = WINDING_SPREAD * at.sigma / total, -WINDING_SPREAD * at.determinant / total**2
    offsets, variances = Circle().log(means, x) + math.tau * _WINDINGS, variances + spread**2
    exponents = -(offsets**2) / (2 * variances)
    log_p = jnp.sum(jax.nn.logsumexp(exponents, 0) - jnp.log(variances) / 2, 0)
    return log_p, spread * rate * jnp.sum(jax.nn.softmax(exponents, 0) * offsets, 0) / variances


@register
class Regression(Frozen):
    """A linear Gaussian fit, from which a `DensityNet` starts. Its `root` whitens the residuals."""

    intercept: Float[Array, " d"] = eqx.field(converter=device_floats)
    slopes: Float[Array, "c d"] = eqx.field(converter=device_floats)
    root: Float[Array, "d d"] = eqx.field(converter=device_floats)


@register
class DensityNet(eqx.Module):
    """Condenses a condition's summary into a few features, and predicts a density from those.

    Attributes:
        sparsity: The weight of a group lasso on the summary, which shuts out what is only noise.
        flat: The indices of the numbers on a line.
        angles: Those of the numbers on a circle. Numbers on other manifolds are left to the flow.
    """

    start: Regression
    first: Dense
    embeddings: Dense
    blocks: tuple[GatedBlock, ...]
    last: Dense
    outputs: Dense
    sparsity: float = eqx.field(static=True)
    flat: tuple[int, ...] = eqx.field(static=True)
    angles: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self,
        start: Regression,
        flat: np.ndarray,
        angles: np.ndarray,
        *,
        width: int,
        components: int,
        categories: int,
        sparsity: float,
        key: PRNGKeyArray,
    ) -> None:
        (inputs, size), keys = start.slopes.shape, jax.random.split(key, 5)
        self.start, self.flat, self.angles = start, tuple(flat.tolist()), tuple(angles.tolist())
        self.first = Dense(inputs, width, key=keys[0])
        self.embeddings = Dense(categories, width, key=keys[1])
        self.blocks = tuple(GatedBlock(width, key=k) for k in keys[2:])
        self.last = Dense(width, 3 * size + size**2, key=key, gain=0.0)
        # Components that began exactly alike would stay so.
        each = 1 + 3 * len(flat) + 2 * len(angles)
        self.outputs = Dense(width, each * components, key=key, gain=0.02)
        self.sparsity = sparsity

    @property
    def features(self) -> int:
        return len(self.first.bias) + len(self.start.intercept)

    def condense(self, summary: Array) -> Float[Array, " features"]:
        """What the field's net is told: learnt features, and last the regression's prediction."""
        with precision.full():
            h = self.first(summary.ravel())
            for block in self.blocks[:-1]:
                h = block(h)
            return jnp.concatenate([h, summary.ravel() @ self.start.slopes])

    def __call__(self, features: Array, categories: Array | None = None) -> tuple[Affine, Mixture]:
        """`categories` are the sample's own, one-hot, which are drawn before its numbers."""
        h, linear = jnp.split(features, [len(self.first.bias)])
        with precision.full():
            h = self.blocks[-1](h if categories is None else h + self.embeddings(categories))
            h *= jax.lax.rsqrt(1 + jnp.mean(h**2) / 4)  # bounded, so an outlier gets no wild scale
            return self._affine(self.last(h), linear), self._mixture(self.outputs(h))

    def loss(self, affines: Any, mixtures: Any, x: Array) -> Float[Array, ""]:
        """The mean NLL of a batch, less a constant, plus the lasso."""

        def nll(affine: Affine, mixture: Mixture, x: Array) -> Array:
            z, log_determinant = affine.whiten(1.0, x.ravel())
            anchor = jnp.sum(z[np.array(self.flat, int)] ** 2) / 2
            anchor -= jnp.cos(z[np.array(self.angles, int)]).sum()
            return (1 + _ANCHOR) * log_determinant - mixture.log_prob(z) + _ANCHOR * anchor

        lasso = jnp.sqrt(jnp.sum(self.first.weight**2, 1) + 1e-8).sum()
        return jax.vmap(nll)(affines, mixtures, x).mean() + self.sparsity * lasso

    def _affine(self, outputs: Array, linear: Array) -> Affine:
        start, size = self.start, len(linear)
        is_flat, is_angle = (np.isin(np.arange(size), kind) for kind in (self.flat, self.angles))
        shift, other, log_scale, shear = jnp.split(outputs, [size, 2 * size, 3 * size])
        spread = 1 / jnp.diagonal(start.root)
        # Where the regression explains little, the net can switch it off.
        mean = start.intercept + linear + spread * (shift + other * linear)
        shift = jnp.where(
            is_angle, jnp.arctan2(shift, jnp.where(is_angle, other, 0) + 0.1), is_flat * mean
        )
        # An angle leans on every flat number, and a flat number on those before it.
        leans = (np.tri(size, k=-1, dtype=bool) & is_flat[:, None] | is_angle[:, None]) & is_flat
        shear = leans * spread[:, None] * (start.root + shear.reshape(size, size) / spread)
        return Affine(shift, (_limited(log_scale) + jnp.log(spread)) * is_flat, shear)

    def _mixture(self, outputs: Array) -> Mixture:
        flat, size = len(self.flat), len(self.flat + self.angles)
        rows = outputs.reshape(1 + flat + 2 * size, -1)
        logits, means, log_scales, directions = jnp.split(rows, [1, 1 + size, 1 + 2 * size])
        log_scales = _limited(log_scales)
        scales = [
            jnp.exp(log_scales[:flat]),
            WINDING_SPREAD * jax.nn.sigmoid(2 * log_scales[flat:]),
        ]
        variances = jnp.concatenate(scales) ** 2 + 1e-6
        return Mixture(
            jax.nn.log_softmax(logits[0]), means, variances, directions, self.flat, self.angles
        )


def _limited(log_scale: Array) -> Array:
    return _LARGEST_LOG_SCALE * jnp.tanh(log_scale / _LARGEST_LOG_SCALE)
