"""The affine path, and what follows from its two coefficients."""

import abc
import enum
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._core.checks import is_concrete

# Slopes that are infinite at an end of the path are taken this far inside it.
_EDGE = 1e-5


class Prediction(enum.Enum):
    """What a network can predict from `xt`. `Path.convert` turns one into another."""

    VELOCITY = enum.auto()
    DATA = enum.auto()
    NOISE = enum.auto()
    SCORE = enum.auto()


class Coefficients(NamedTuple):
    """A path's two coefficients at one time, and their derivatives."""

    alpha: Array
    sigma: Array
    d_alpha: Array
    d_sigma: Array

    @property
    def variance(self) -> Array:
        """The variance of `xt` when both ends have unit variance."""
        return self.alpha**2 + self.sigma**2

    @property
    def determinant(self) -> Array:
        """Of the linear map from `(x1, x0)` to `(velocity, xt)`."""
        return self.d_alpha * self.sigma - self.d_sigma * self.alpha


class Path(eqx.Module):
    """The path `xt = alpha(t) x1 + sigma(t) x0`.

    A subclass writes `alpha` and `sigma`; everything else comes by differentiation.

    Example:
        ```python
        class Quadratic(gx.Path):
            def alpha(self, t):
                return t * (2 - t)

            def sigma(self, t):
                return (1 - t) ** 2

        velocity = Quadratic().velocity(0.5, jnp.zeros(2), jnp.ones(2))
        ```
    """

    #: Noise that the path keeps at t = 1 on purpose.
    minimum = 0.0
    #: The spread of a Brownian bridge around the path.
    diffusion = 0.0

    @abc.abstractmethod
    def alpha(self, t: Array) -> Array:
        """The weight of the data: 0 at t = 0 and 1 at t = 1."""

    @abc.abstractmethod
    def sigma(self, t: Array) -> Array:
        """The weight of the source: 1 at t = 0 and 0 at t = 1."""

    def __check_init__(self) -> None:
        with jax.ensure_compile_time_eval():
            ends = [f(jnp.asarray(t)) for t in (0.0, 1.0) for f in (self.alpha, self.sigma)]
        if not all(map(is_concrete, ends)):
            return
        found = [float(end) for end in ends]
        # The variance-preserving path only comes within 0.007 of its ends.
        if not all(abs(a - b) < 0.02 for a, b in zip(found, (0, 1, 1, self.minimum), strict=True)):
            raise ValueError(
                f"{type(self).__name__} has (alpha, sigma) = ({found[0]:.3g}, {found[1]:.3g}) at "
                f"t = 0 and ({found[2]:.3g}, {found[3]:.3g}) at t = 1. A path runs from noise, "
                "(0, 1), to data, (1, 0); if yours runs the other way, replace t with 1 - t."
            )

    def coefficients(self, t: ArrayLike) -> Coefficients:
        """`alpha`, `sigma` and their derivatives, which are finite at both ends."""
        t = jnp.asarray(t, float)
        inside = jnp.clip(t, _EDGE, 1 - _EDGE)

        def slopes(t: Array) -> tuple[Array, Array]:
            return jax.jvp(lambda t: (self.alpha(t), self.sigma(t)), (t,), (jnp.ones_like(t),))[1]

        d_alpha, d_sigma = slopes(jax.lax.stop_gradient(t))
        finite = jnp.isfinite(d_alpha + d_sigma)
        return Coefficients(self.alpha(t), self.sigma(t), *slopes(jnp.where(finite, t, inside)))

    def draw(self, key: PRNGKeyArray, x0: Array, x1: Array, *, independent: bool) -> Array | None:
        """The path's own randomness, which `sample` and `velocity` take as `noise`.

        With `independent`, `x0` is default noise that has nothing to do with `x1`.
        """
        return jax.random.normal(key, x1.shape) if self.diffusion else None

    def sample(self, t: ArrayLike, x0: Array, x1: Array, noise: Array | None = None) -> Array:
        """The point at time `t` between `x0` and `x1`. A bridge needs standard normal `noise`."""
        t = _like_leading_axes(t, x0, x1)
        xt = self.alpha(t) * x1 + self.sigma(t) * x0
        return xt + self._bridge(noise) * jnp.sqrt(t * (1 - t)) if self.diffusion else xt

    def velocity(self, t: ArrayLike, x0: Array, x1: Array, noise: Array | None = None) -> Array:
        """The derivative of `sample` in `t`."""
        t = _like_leading_axes(t, x0, x1)
        at = self.coefficients(t)
        velocity = at.d_alpha * x1 + at.d_sigma * x0
        if not self.diffusion:
            return velocity
        t = jnp.clip(t, _EDGE, 1 - _EDGE)
        return velocity + self._bridge(noise) * (0.5 - t) / jnp.sqrt(t * (1 - t))

    def log_prob(self, t: ArrayLike, xt: Array, x1: Array) -> Float[Array, ""]:
        """The log-density of one `xt` given `x1`, for a standard normal source."""
        t = jnp.asarray(t, float)
        spread = jnp.sqrt(self.sigma(t) ** 2 + self.diffusion**2 * t * (1 - t))
        return jnp.sum(jax.scipy.stats.norm.logpdf(xt, self.alpha(t) * x1, spread))

    def convert(
        self, t: ArrayLike, xt: Array, value: Array, given: Prediction, wanted: Prediction
    ) -> Array:
        """Turn a prediction of one kind into another. The score assumes a standard normal source.

        Where a prediction says nothing about another (data about noise at t = 1), the result
        is that of a time just inside the path, so it is finite.
        """
        if self.diffusion:
            raise ValueError("A bridge has a third noise term, so its predictions do not convert.")
        at = self.coefficients(jnp.clip(_like_leading_axes(t, xt, value), _EDGE, 1 - _EDGE))
        # Each prediction is a weighted sum of x1 and x0, as xt is: solve for both.
        weights = {
            Prediction.VELOCITY: (at.d_alpha, at.d_sigma),
            Prediction.DATA: (1, 0),
            Prediction.NOISE: (0, 1),
            Prediction.SCORE: (0, -1 / at.sigma),
        }
        (a, b), (c, d) = weights[given], weights[wanted]
        from_xt, from_value = a * d - b * c, c * at.sigma - d * at.alpha
        return (from_xt * xt + from_value * value) / (a * at.sigma - b * at.alpha)

    def ddim(self, t: ArrayLike, xt: Array, x1: Array, t_to: ArrayLike) -> Array:
        """Move `xt` to `t_to` along the path to `x1` that it lies on (Song et al. 2021)."""
        t, t_to = _like_leading_axes(t, xt, x1), _like_leading_axes(t_to, xt, x1)
        sigma = self.sigma(t)
        x0 = (xt - self.alpha(t) * x1) / jnp.where(sigma > 0, sigma, jnp.inf)
        return self.alpha(t_to) * x1 + self.sigma(t_to) * x0

    def eta(self, t: ArrayLike) -> Array:
        """The noise-to-signal ratio `sigma / alpha`."""
        t = jnp.asarray(t, float)
        return self.sigma(t) / self.alpha(t)

    def time_of_eta(self, eta: ArrayLike) -> Array:
        """The inverse of `eta`, by bisection unless a subclass knows better."""
        eta = jnp.asarray(eta, float)

        def halve(i: Array, t: Array) -> Array:
            return t + jnp.where(self.eta(t) > eta, 1, -1) * 0.5 ** (i + 2.0)

        return jax.lax.fori_loop(0, jnp.finfo(eta.dtype).nmant, halve, jnp.full_like(eta, 0.5))

    def _bridge(self, noise: Array | None) -> Array:
        if noise is None:
            raise ValueError("A bridge is random: pass `noise=jax.random.normal(key, x1.shape)`.")
        return self.diffusion * noise


def _like_leading_axes(t: ArrayLike, a: Array, b: Array) -> Array:
    """`t`, with axes added so that it pairs with the leading axes of two samples."""
    t = jnp.asarray(t, float)
    try:
        shape = jnp.broadcast_shapes(jnp.shape(a), jnp.shape(b))
    except ValueError:
        raise ValueError(
            f"The two ends of a path need one shape, but have {jnp.shape(a)} and {jnp.shape(b)}."
        ) from None
    return t.reshape(t.shape + (1,) * (len(shape) - t.ndim))
