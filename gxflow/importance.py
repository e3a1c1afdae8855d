"""Importance sampling with a model as the proposal."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ._core.batching import in_blocks
from ._core.checks import as_key, check_count, is_concrete
from ._core.frames import OfFrames
from .spaces.base import Samples

#: The log of an unnormalised density at one sample.
LogDensity = Callable[[Any], ArrayLike]

_BLOCK = 1024
_FEWEST_EFFECTIVE, _HEAVY_TAIL = 20, 0.7


class ImportanceSamples(NamedTuple):
    """Weighted samples of a target, and its normalising constant.

    Attributes:
        samples: The model's.
        log_weights: `log target - log model`, not normalised. A failed row has `-inf`.
        ess: The effective sample size, as a share from 0 to 1.
        log_z: The log of the mean weight.
        log_z_error: Its standard error, or infinity if a few samples hold all the weight.
        pareto_k: The shape of the weights' tail (Vehtari et al. 2024). Above 0.7, estimates
            converge too slowly to trust. No diagnostic can see a mode that the model never visits.
    """

    samples: Samples
    log_weights: Float[Array, " n"]
    ess: Float[Array, ""]
    log_z: Float[Array, ""]
    log_z_error: Float[Array, ""]
    pareto_k: Float[Array, ""]

    @property
    def weights(self) -> Float[Array, " n"]:
        """They sum to 1."""
        return jax.nn.softmax(self.log_weights)

    def resample(self, key: PRNGKeyArray, n: int | None = None) -> Samples:
        """Equally weighted samples, by systematic resampling, in a random order."""
        n = len(self.log_weights) if n is None else n
        check_count(n, "n")
        row_key, order_key = jax.random.split(as_key(key))
        rows = jax.random.permutation(order_key, systematic_rows(row_key, self.log_weights, n))
        return jax.tree.map(lambda a: a[rows], self.samples)


def systematic_rows(key: PRNGKeyArray, log_weights: Array, n: int) -> Array:
    total = jnp.cumsum(jax.nn.softmax(log_weights))
    places = (jnp.arange(n) + 1 - jax.random.uniform(key)) / n * total[-1]
    return jnp.searchsorted(total, places).clip(max=len(total) - 1)


def importance_sample(
    model: Any, log_density: LogDensity, key: PRNGKeyArray, n: int, **options: Any
) -> ImportanceSamples:
    """Weight `n` of the model's samples by `log_density(x) - model.log_prob(x)`.

    For a posterior, `log_density` is the log prior plus the log likelihood: the weights then
    correct the model, and `log_z` is the evidence. It works inside `jit`, but warns only outside.

    Args:
        model: Anything with `sample_and_log_prob`.
        log_density: A JAX function of one sample, which need not be normalised.
        key: The randomness.
        n: The number of samples.
        options: Further arguments of `sample_and_log_prob`, such as one `cond`.

    Example:
        ```python
        proposal = gx.Gaussian(2, scale=2.0)
        result = gx.importance_sample(proposal, lambda x: -x @ x / 2, jax.random.key(0), 1000)
        print(result.log_z, "+-", result.log_z_error)  # log(2 pi)
        ```
    """
    check_count(n, "n", minimum=2)
    if isinstance(model, OfFrames) or hasattr(model, "columns"):
        raise TypeError("`log_density` cannot read a frame. For a FrameModel, pass its `model`.")
    x, log_q = model.sample_and_log_prob(key, n, **options)
    log_p = in_blocks(checked(log_density), _BLOCK, x)
    if is_concrete(log_p):
        check_values(np.asarray(log_p)[~np.isnan(log_q)], "the model's samples")
    result = ImportanceSamples(
        x, *_summarised(jnp.where(jnp.isnan(log_q), -jnp.inf, log_p - log_q))
    )
    if is_concrete(result.ess) and (
        math.isinf(result.log_z_error) or (result.pareto_k > _HEAVY_TAIL and result.ess < 0.5)
    ):
        warnings.warn(
            f"Few samples hold the weight: the ESS is {float(result.ess) * n:.1f} of {n:,}, "
            f"and the Pareto k is {float(result.pareto_k):.2f}, so `log_z` is unreliable. Use a "
            "model that is wider or closer to the target, or more samples.",
            RuntimeWarning,
            stacklevel=2,
        )
    return result


def checked(log_density: LogDensity) -> Callable[[Any], Array]:
    """The same function, which refuses to return anything but one number."""

    def scalar(x: Any) -> Array:
        value = jnp.asarray(log_density(x), float)
        if value.shape:
            raise ValueError(
                f"`log_density` returned the shape {value.shape} for one sample of shape "
                f"{jax.tree.map(jnp.shape, x)}. It must return one number: sum over the terms."
            )
        return value

    return scalar


def check_values(log_p: np.ndarray, where: str) -> None:
    if (is_bad := ~(log_p < np.inf)).any():
        raise ValueError(
            f"`log_density` is {log_p[is_bad][0]} at {is_bad.sum():,} of {where}. "
            "Return -inf where the density is 0, as with jnp.where, or declare the bounds."
        )
    if (count := np.isfinite(log_p).sum()) < max(len(log_p) / 1000, 1):
        raise ValueError(
            f"`log_density` is -inf at all but {count} of {where}. "
            "Start nearer its support, or declare the bounds."
        )


@jax.jit
def _summarised(log_weights: Array) -> tuple[Array, ...]:
    n, shares = len(log_weights), jax.nn.softmax(log_weights)
    ess = 1 / (n * jnp.sum(shares**2))
    error = jnp.sqrt(jnp.maximum(1 / ess - 1, 0) / (n - 1))
    error = jnp.where(ess * n < min(_FEWEST_EFFECTIVE, n / 4), jnp.inf, error)
    return log_weights, ess, jax.nn.logsumexp(log_weights) - math.log(n), error, _pareto_k(shares)


def _pareto_k(weights: Array) -> Array:
    """The generalised Pareto fit of Zhang and Stephens 2009 to the largest weights."""
    size = max(int(min(len(weights) / 5, 3 * math.sqrt(len(weights)))), 1)
    top = jnp.sort(weights)[-size - 1 :]
    excess = (top[1:] - top[0]) / (top[-1] - top[0])
    count = 30 + int(math.sqrt(size))
    quartile = jnp.maximum(excess[max(round(size / 4) - 1, 0)], 1e-30)
    rates = 1 + (1 - np.sqrt(count / (np.arange(count) + 0.5))) / (3 * quartile)
    shapes = jnp.log1p(-rates[:, None] * excess).mean(1)
    rate = jax.nn.softmax(size * (jnp.log(-rates / shapes) - shapes - 1)) @ rates
    return jnp.where(top[-1] > top[0], jnp.log1p(-rate * excess).mean(), -jnp.inf)


def reparameterize(model: Any, log_density: LogDensity, **options: Any) -> Callable[[Array], Array]:
    """The target's log-density in the model's source space, where a good model makes it normal.

    Run any MCMC on the result, as in NeuTra (Hoffman et al. 2019), and map its draws to the target
    with `model.from_source_and_log_prob`, which also takes the `options`.
    """

    def in_source_space(x0: Array) -> Array:
        x, log_q = model.from_source_and_log_prob(x0, **options)
        return checked(log_density)(x) - log_q + model.source.log_prob_one(x0, None)

    return in_source_space
