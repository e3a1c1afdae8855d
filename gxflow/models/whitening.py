"""An affine change of coordinates, chosen by the condition, that a flow runs in."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float


class Affine(eqx.Module):
    """`z = (I + t shear) (x - t shift) / scale^t`, which is the identity at `t = 0`.

    Both maps also return `log |det dx/dz|`, and leave numbers that are not finite as they are, so
    that a bad row spoils no gradient.
    """

    shift: Float[Array, " d"]
    log_scale: Float[Array, " d"]
    shear: Float[Array, "d d"]

    def whiten(self, t: ArrayLike, x: Array) -> tuple[Array, Float[Array, ""]]:
        is_finite = jnp.isfinite(x)
        offset = jnp.where(is_finite, x, 0).ravel() - t * self.shift
        z = (offset + self._sheared(t, offset)) * jnp.exp(-self.log_scale * t)
        return jnp.where(is_finite, z.reshape(x.shape), x), self.log_scale.sum() * t

    def colour(self, t: ArrayLike, z: Array) -> tuple[Array, Float[Array, ""]]:
        is_finite = jnp.isfinite(z)
        scaled = jnp.where(is_finite, z, 0).ravel() * jnp.exp(t * self.log_scale)
        # The shear is nilpotent, so this iteration ends on the exact solution.
        offset = jax.lax.fori_loop(1, z.size, lambda _, x: scaled - self._sheared(t, x), scaled)
        x = (offset + t * self.shift).reshape(z.shape)
        return jnp.where(is_finite, x, z), self.log_scale.sum() * t

    def _sheared(self, t: ArrayLike, offset: Array) -> Array:
        return jnp.sum(self.shear * offset, 1) * t
