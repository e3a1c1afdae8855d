"""Probability distributions: subclasses write one sample, the base adds batches and checks."""

import abc
from collections.abc import Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ._core.batching import Rows
from ._core.calls import Outcome, call, failing_where_nan
from ._core.checks import (
    Shape,
    ShapeLike,
    as_numbers,
    as_shape,
    check_count,
    device_floats,
    is_concrete,
)
from ._core.frozen import Frozen
from .spaces.base import Manifold
from .storage import register


class ProbabilityDistribution(eqx.Module):
    """A distribution over arrays of one `shape`, perhaps given a condition.

    A subclass sets `shape` and writes `sample_one`, and `log_prob_one` if it has a density.
    A conditional one also sets `cond_shape` (real conditions) or `classes` (labels).

    Example:
        ```python
        class Laplace(gx.ProbabilityDistribution):
            shape = (2,)

            def sample_one(self, key, cond):
                return jax.random.laplace(key, self.shape)

            def log_prob_one(self, x, cond):
                return jnp.sum(-jnp.abs(x) - jnp.log(2))

        x, log_p = Laplace().sample_and_log_prob(jax.random.key(0), 100)
        ```
    """

    shape: eqx.AbstractVar[Shape]
    cond_shape = None
    cond_space = None
    classes = None

    def __hash__(self) -> int:
        # `jax.jit(flow.log_prob)` hashes the model, and its arrays have no hash.
        return id(self)

    @abc.abstractmethod
    def sample_one(self, key: PRNGKeyArray, cond: Array | None) -> Array:
        """Draw one sample."""

    def log_prob_one(self, x: Array, cond: Array | None) -> Float[Array, ""]:
        """The log-density of one sample."""
        raise NotImplementedError(
            f"{type(self).__name__} has no density, so neither it nor a flow that starts from it "
            "has a `log_prob`. Use a distribution that defines `log_prob_one`, such as Gaussian."
        )

    def sample(
        self, key: PRNGKeyArray, n: ShapeLike | None = None, *, cond: ArrayLike | None = None
    ) -> Array:
        """Draw samples with the leading axes `n`, or one for each condition if `n` is left out."""
        return call(_sample, self, key=key, n=n, cond=cond)

    def log_prob(self, x: ArrayLike, *, cond: ArrayLike | None = None) -> Float[Array, "..."]:
        """The log-density in nats. The leading axes of `x` and `cond` broadcast."""
        return call(_log_prob, self, x=x, cond=cond)

    def sample_and_log_prob(
        self, key: PRNGKeyArray, n: ShapeLike | None = None, *, cond: ArrayLike | None = None
    ) -> tuple[Array, Float[Array, "..."]]:
        """Samples and their log-densities."""
        x = self.sample(key, n, cond=cond)
        return x, self.log_prob(x, cond=cond)


def _sample(distribution: ProbabilityDistribution, rows: Rows) -> Outcome:
    return failing_where_nan(rows.map(distribution.sample_one, rows.keys, rows.cond))


def _log_prob(distribution: ProbabilityDistribution, rows: Rows) -> Outcome:
    return failing_where_nan(rows.map(distribution.log_prob_one, rows.x, rows.cond))


class Noise(ProbabilityDistribution):
    """A manifold's own source distribution."""

    shape: Shape = eqx.field(static=True)
    manifold: Manifold

    def sample_one(self, key: PRNGKeyArray, cond: None) -> Array:
        return self.manifold.sample_noise(key, self.shape)

    def log_prob_one(self, x: Array, cond: None) -> Float[Array, ""]:
        return jnp.sum(self.manifold.noise_log_prob(x))


@register
class Gaussian(ProbabilityDistribution, Frozen):
    """Independent normal coordinates. `mean` and `scale` broadcast to `shape`."""

    shape: Shape = eqx.field(static=True)
    mean: Float[Array, "..."]
    scale: Float[Array, "..."]

    def __init__(self, shape: ShapeLike, mean: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> None:
        self.shape = as_shape(shape)
        self.mean = device_floats(as_numbers(mean, "mean"))
        self.scale = device_floats(as_numbers(scale, "scale"))
        if np.broadcast_shapes(self.mean.shape, self.scale.shape, self.shape) != self.shape:
            raise ValueError(f"`mean` and `scale` must broadcast to the shape {self.shape}.")
        if is_concrete(self.scale) and not np.all(np.asarray(self.scale) > 0):
            raise ValueError(f"`scale` must be positive, but is {scale}.")

    def sample_one(self, key: PRNGKeyArray, cond: None) -> Array:
        return self.mean + self.scale * jax.random.normal(key, self.shape)

    def log_prob_one(self, x: Array, cond: None) -> Float[Array, ""]:
        return jnp.sum(jax.scipy.stats.norm.logpdf(x, self.mean, self.scale))

    def location_and_scale(self) -> tuple[Array, Array]:
        return self.mean, self.scale


@register
class EmpiricalDistribution(ProbabilityDistribution, Frozen):
    """Equal weight on each row of `data`. It has samples but no density."""

    data: Array

    def __init__(self, data: ArrayLike) -> None:
        self.data = jnp.asarray(as_numbers(data, "data"))
        if self.data.ndim == 0 or len(self.data) == 0:
            raise ValueError("`data` is empty: pass an array of shape (n, *shape) with n >= 1.")

    @property
    def shape(self) -> Shape:
        return self.data.shape[1:]

    def sample_one(self, key: PRNGKeyArray, cond: None) -> Array:
        return self.data[jax.random.randint(key, (), 0, len(self.data))]

    def batches(self, key: PRNGKeyArray, batch_size: int) -> Iterator[dict[str, Array]]:
        """Endless training batches `{"x": rows}`. `Batches` is faster where it will do."""
        check_count(batch_size, "batch_size")
        while True:
            key, batch_key = jax.random.split(key)
            yield {"x": self.sample(batch_key, batch_size)}
