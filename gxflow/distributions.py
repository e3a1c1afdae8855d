"""Probability distributions: subclasses write one sample, the base adds batches and checks."""

import abc
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from .checks import (
    Shape,
    ShapeLike,
    as_key,
    as_numbers,
    as_shape,
    check_count,
    float_dtype,
    is_concrete,
    leading_axes,
)
from .frozen import Frozen
from .rows import Rows, block_width, over_rows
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
        return self._over_rows(_sample, key=key, n=n, cond=cond)

    def log_prob(self, x: ArrayLike, *, cond: ArrayLike | None = None) -> Float[Array, "..."]:
        """The log-density in nats. The leading axes of `x` and `cond` broadcast."""
        return self._over_rows(_log_prob, x=x, cond=cond)

    def sample_and_log_prob(
        self, key: PRNGKeyArray, n: ShapeLike | None = None, *, cond: ArrayLike | None = None
    ) -> tuple[Array, Float[Array, "..."]]:
        """Samples and their log-densities."""
        x = self.sample(key, n, cond=cond)
        return x, self.log_prob(x, cond=cond)

    def _over_rows(
        self,
        compute: Callable[[Any, Rows], PyTree[Array]],
        *,
        cond: Any,
        x: Any = None,
        n: ShapeLike | None = None,
        key: PRNGKeyArray | None = None,
        options: PyTree = None,
        passes: int = 1,
        warn: bool = True,
    ) -> Any:
        """Check and broadcast the input, and run `compute((self, options), rows of (x, cond))`."""
        shape = as_shape(self.shape)
        cond, cond_shape = self.checked_condition(cond)
        batch = () if n is None else as_shape(n)
        if x is not None:
            x = as_numbers(x, "x").astype(float_dtype(), copy=False)
            batch = leading_axes(x, shape, "x")
        if cond is not None:
            batch = _broadcast(batch, leading_axes(cond, cond_shape, "cond"), n is not None)
        results = over_rows(
            compute,
            (self, options),
            (_broadcast_to(x, batch + shape), _broadcast_to(cond, batch + cond_shape)),
            key=None if key is None else as_key(key),
            batch=batch,
            width=block_width(math.prod(shape), passes),
        )
        if warn:
            _warn_of_failed_rows(results, batch)
        return results

    def checked_condition(self, cond: Any) -> tuple[Any, Shape]:
        if self.classes is None and self.cond_shape is None:
            if cond is not None:
                raise ValueError(
                    "This model is unconditional, so leave out `cond`. To use one, train with "
                    "conditions, or declare `cond_shape=` or `classes=` when building the model."
                )
            return None, ()
        if cond is None:
            wanted = (
                f"values of shape {self.cond_shape}"
                if self.classes is None
                else f"labels from 0 to {self.classes - 1}"
            )
            raise ValueError(f"This model is conditional: pass `cond=` with {wanted}.")
        cond = as_numbers(cond, "cond")
        if self.classes is None:
            return cond.astype(float_dtype(), copy=False), as_shape(self.cond_shape or ())
        if cond.dtype.kind not in "biu":
            raise TypeError(f"`cond` must hold integer labels, not {cond.dtype}. Cast it to int.")
        if is_concrete(cond) and cond.size:
            for label in (np.min(np.asarray(cond)), np.max(np.asarray(cond))):
                if not 0 <= label < self.classes:
                    raise ValueError(
                        f"Label {label} is out of range: use labels from 0 to {self.classes - 1}."
                    )
        return cond.astype(np.int32), ()


def _sample(shared: tuple[ProbabilityDistribution, None], rows: Rows) -> Array:
    return rows.map(shared[0].sample_one, rows.keys, rows.data[1])


def _log_prob(shared: tuple[ProbabilityDistribution, None], rows: Rows) -> Array:
    return rows.map(shared[0].log_prob_one, *rows.data)


def _broadcast(batch: Shape, conditions: Shape, batch_is_fixed: bool) -> Shape:
    try:
        both = jnp.broadcast_shapes(batch, conditions)
    except ValueError:
        both = None
    if both is None or (batch_is_fixed and both != batch):
        raise ValueError(
            f"Conditions with leading axes {conditions} do not fit samples with leading axes "
            f"{batch}. Pass one condition, one for each sample, or, for n samples of each of "
            "k conditions, samples with leading axes (n, k)."
        )
    return both


def _broadcast_to(array: Any, shape: Shape) -> Any:
    if array is None:
        return None
    on_host = isinstance(array, np.ndarray) and all(isinstance(n, int) for n in shape)
    return (np if on_host else jnp).broadcast_to(array, shape)


def _warn_of_failed_rows(results: PyTree[Array], batch: Shape) -> None:
    last = jax.tree.leaves(results)[-1]
    if not is_concrete(last):
        return
    failed = np.isnan(np.asarray(last)).any(tuple(range(len(batch), last.ndim)))
    if failed.any():
        warnings.warn(
            f"{failed.sum()} of {failed.size} rows failed and are NaN: their input was not finite, "
            "or their solve diverged or ran out of steps. `solve` gives each row's status.",
            RuntimeWarning,
            stacklevel=4,
        )


@register
class Gaussian(ProbabilityDistribution, Frozen):
    """Independent normal coordinates. `mean` and `scale` broadcast to `shape`."""

    shape: Shape = eqx.field(static=True)
    mean: Float[Array, "..."]
    scale: Float[Array, "..."]

    def __init__(self, shape: ShapeLike, mean: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> None:
        self.shape = as_shape(shape)
        self.mean = jax.device_put(as_numbers(mean, "mean").astype(float_dtype()))
        self.scale = jax.device_put(as_numbers(scale, "scale").astype(float_dtype()))
        if np.broadcast_shapes(self.mean.shape, self.scale.shape, self.shape) != self.shape:
            raise ValueError(f"`mean` and `scale` must broadcast to the shape {self.shape}.")
        if is_concrete(self.scale) and not np.all(np.asarray(self.scale) > 0):
            raise ValueError(f"`scale` must be positive, but is {scale}.")

    def sample_one(self, key: PRNGKeyArray, cond: None) -> Array:
        return self.mean + self.scale * jax.random.normal(key, self.shape)

    def log_prob_one(self, x: Array, cond: None) -> Float[Array, ""]:
        return jnp.sum(jax.scipy.stats.norm.logpdf(x, self.mean, self.scale))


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
