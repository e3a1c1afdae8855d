"""Kernels, and the maximum mean discrepancy between groups of samples."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._core.batching import in_blocks
from .._core.checks import as_numbers, check_count, is_concrete

_MOST_DIFFERENCES = 2**23  # numbers held at once


class Kernel(eqx.Module):
    """A kernel that depends on the difference of its arguments."""

    @abc.abstractmethod
    def __call__(self, difference: Float[Array, "*pairs d"]) -> Float[Array, "*pairs"]:
        """The kernel's value, less any constant.

        A constant cancels in the MMD. Leaving out the value at zero keeps the small
        differences between close samples from being lost to rounding.
        """

    def __check_init__(self) -> None:
        bandwidth = getattr(self, "bandwidth", 1.0)
        if is_concrete(bandwidth) and not bandwidth > 0:
            raise ValueError(f"`bandwidth` must be positive, not {bandwidth}.")


class LaplaceKernel(Kernel):
    """`exp(-|a - b| / bandwidth)`, in the L1 or L2 `norm`."""

    bandwidth: float | Array = 1.0
    norm: int = eqx.field(default=2, static=True)

    def __check_init__(self) -> None:
        if self.norm not in (1, 2):
            raise ValueError(f"`norm` must be 1 or 2, not {self.norm!r}.")

    def __call__(self, difference: Float[Array, "*pairs d"]) -> Float[Array, "*pairs"]:
        distance = jnp.abs(difference).sum(-1) if self.norm == 1 else _length(difference)
        return jnp.expm1(-distance / self.bandwidth)


class RBFKernel(Kernel):
    """`exp(-|a - b|^2 / (2 bandwidth^2))`."""

    bandwidth: float | Array = 1.0

    def __call__(self, difference: Float[Array, "*pairs d"]) -> Float[Array, "*pairs"]:
        return jnp.expm1(-jnp.sum(difference**2, -1) / (2 * self.bandwidth**2))


class LogKernel(Kernel):
    """`-log(1 + |a - b|^2 / bandwidth^2)`: smooth at zero, with a pull that fades with distance."""

    bandwidth: float | Array = 1.0

    def __call__(self, difference: Float[Array, "*pairs d"]) -> Float[Array, "*pairs"]:
        return -jnp.log1p(jnp.sum(difference**2, -1) / self.bandwidth**2)


class EnergyKernel(Kernel):
    """`-|a - b|`, whose MMD is the energy distance."""

    def __call__(self, difference: Float[Array, "*pairs d"]) -> Float[Array, "*pairs"]:
        return -_length(difference)


def _length(vector: Array) -> Array:
    """The Euclidean length, with a zero gradient at zero."""
    squared = jnp.sum(vector**2, -1)
    return jnp.where(squared == 0, 0, jnp.sqrt(jnp.where(squared == 0, 1, squared)))


def group_mmd(
    a: Float[Array, "*groups m d"], b: Float[Array, "*groups m d"], kernel: Kernel
) -> Float[Array, "*groups"]:
    """The squared MMD within each group, pairs of a sample with itself included."""

    def gram(p: Array, q: Array) -> Array:
        return kernel(p[..., :, None, :] - q[..., None, :, :])

    return jnp.mean(gram(a, a) + gram(b, b) - 2 * gram(a, b), (-2, -1))


def check_groups(batch_size: int, group_size: int) -> None:
    check_count(group_size, "group_size")
    if batch_size == 0 or batch_size % group_size:
        raise ValueError(
            f"A batch of {batch_size} does not divide into groups of {group_size}. "
            f"Use a batch size that is a multiple of {group_size}, or change `group_size`."
        )


def mmd(
    a: Float[ArrayLike, "n ..."],
    b: Float[ArrayLike, "n ..."],
    *,
    group_size: int | None = None,
    kernel: Kernel | None = None,
) -> Float[Array, ""]:
    """The squared maximum mean discrepancy of `a` and `b`, averaged over groups of rows.

    Each group of `group_size` consecutive rows (by default, all of them) gives
    `mean over j, l of k(a_j, a_l) + k(b_j, b_l) - 2 k(a_j, b_l)`. The default kernel is
    `LaplaceKernel()`.

    Example:
        ```python
        a, b = jax.random.normal(jax.random.key(0), (2, 64, 3))
        gx.mmd(a, b, group_size=4, kernel=gx.RBFKernel(bandwidth=2.0))
        ```
    """
    first, second = (v if eqx.is_array(v) else as_numbers(v, "a, b") for v in (a, b))
    if jnp.shape(first) != jnp.shape(second) or jnp.ndim(first) == 0:
        raise ValueError(
            f"`a` and `b` need one shape (n, ...), but have {jnp.shape(first)} "
            f"and {jnp.shape(second)}."
        )
    size = jnp.shape(first)[0]
    group_size = size if group_size is None else group_size
    check_groups(size, group_size)
    return _mean_mmd(first, second, size // group_size, kernel or LaplaceKernel())


@eqx.filter_jit
def _mean_mmd(a: Any, b: Any, groups: int, kernel: Kernel) -> Float[Array, ""]:
    a, b = (v.astype(float).reshape(groups, len(v) // groups, -1) for v in (a, b))
    size, numbers = a.shape[1:]
    if size**2 * numbers * groups <= _MOST_DIFFERENCES:
        return group_mmd(a, b, kernel).mean()

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def against_group(a_row: Array, b_row: Array, group: Array) -> Array:
        return jnp.mean(
            kernel(a_row - a[group]) + kernel(b_row - b[group]) - 2 * kernel(a_row - b[group])
        )

    rows = a.reshape(-1, numbers), b.reshape(-1, numbers), jnp.arange(groups).repeat(size)
    return in_blocks(against_group, max(_MOST_DIFFERENCES // (size * numbers), 1), *rows).mean()
