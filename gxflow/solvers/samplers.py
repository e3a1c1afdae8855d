"""Time grids and samplers for flow maps."""

import abc
from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..paths import Path
from ..storage import register

# Zhou et al. 2025 found this the best noise-to-signal ratio for two steps to meet at.
_MEETING_ETA = 1.4


class Grid(eqx.Module):
    """Chooses the times that a sampler passes through."""

    @abc.abstractmethod
    def __call__(self, path: Path, start: float, steps: int) -> Float[Array, " steps+1"]:
        """Increasing times from `start` to 1."""


@register
class UniformGrid(Grid):
    """Equal steps in time."""

    def __call__(self, path: Path, start: float, steps: int) -> Float[Array, " steps+1"]:
        return jnp.linspace(start, 1, steps + 1)


@register
class CrowdedGrid(Grid):
    """Equal steps in `t^2`, so that jumps are short near the data, where they would fold."""

    def __call__(self, path: Path, start: float, steps: int) -> Float[Array, " steps+1"]:
        return start + (1 - start) * jnp.sqrt(jnp.linspace(0, 1, steps + 1))


@register
class EtaGrid(Grid):
    """Equal steps in `eta^(1 / power)` (Karras et al. 2022); two steps meet at `eta = 1.4`."""

    power: float = 7.0

    def __call__(self, path: Path, start: float, steps: int) -> Float[Array, " steps+1"]:
        top = jnp.minimum(path.eta(start), 160) ** (1 / self.power)
        etas = (top * jnp.linspace(1, 0, steps + 1)[1:-1]) ** self.power
        inner = path.time_of_eta(jnp.array([_MEETING_ETA]) if steps == 2 else etas)
        return jnp.concatenate([jnp.array([start]), inner, jnp.ones(1)])


class Sampler(eqx.Module):
    """One step of few-step sampling."""

    @abc.abstractmethod
    def __call__(
        self, jump: Callable[[Array], Array], path: Path, t_to: Array, fresh: Array
    ) -> Array:
        """The state at `t_to`, given `jump(time)` from the present one and `fresh` noise."""


class Pushforward(Sampler):
    """Jump from each time to the next. The sample is a function of its source point."""

    def __call__(
        self, jump: Callable[[Array], Array], path: Path, t_to: Array, fresh: Array
    ) -> Array:
        return jump(t_to)


class Restart(Sampler):
    """Jump all the way to the data, then add fresh noise to get back to the next time."""

    def __call__(
        self, jump: Callable[[Array], Array], path: Path, t_to: Array, fresh: Array
    ) -> Array:
        return path.sample(t_to, fresh, jump(jnp.ones_like(t_to)))
