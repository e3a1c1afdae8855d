"""Distributions of the times at which a loss is taken."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

Times = Float[Array, " n"]


class TimeDistribution(eqx.Module):
    """Draws times from 0 to 1 for flow matching, and pairs of them for flow maps."""

    @abc.abstractmethod
    def sample(self, key: PRNGKeyArray, n: int) -> Times:
        """One time for each row."""

    def sample_jumps(self, key: PRNGKeyArray, n: int) -> tuple[Times, Times]:
        """Times to jump from and to. By default, the end is uniform over what remains."""
        from_key, to_key = jax.random.split(key)
        t = self.sample(from_key, n)
        return t, t + (1 - t) * jax.random.uniform(to_key, (n,))


class UniformTimes(TimeDistribution):
    """`u^(1 / crowding)` for stratified uniform `u`. Above 1, times crowd towards the data."""

    crowding: float = 1.0

    def sample(self, key: PRNGKeyArray, n: int) -> Times:
        # One number in each n-th of the interval. A random turn makes each of them uniform.
        return ((jnp.arange(n) / n + jax.random.uniform(key)) % 1) ** (1 / self.crowding)


class LogitNormalTimes(TimeDistribution):
    """The sigmoid of a normal (Esser et al. 2024). A jump joins two such times, in order."""

    mean: float = -0.3
    spread: float = 1.5

    def sample(self, key: PRNGKeyArray, n: int) -> Times:
        return jax.nn.sigmoid(self.mean + self.spread * jax.random.normal(key, (n,)))

    def sample_jumps(self, key: PRNGKeyArray, n: int) -> tuple[Times, Times]:
        pairs = self.sample(key, 2 * n).reshape(2, n)
        return pairs.min(0), pairs.max(0)


class MixedTimes(TimeDistribution):
    """`second` for a `share` of the rows, and `first` for the rest."""

    first: TimeDistribution
    second: TimeDistribution
    share: float

    def sample(self, key: PRNGKeyArray, n: int) -> Times:
        first, second, choice = jax.random.split(key, 3)
        is_second = jax.random.bernoulli(choice, self.share, (n,))
        return jnp.where(is_second, self.second.sample(second, n), self.first.sample(first, n))

    def sample_jumps(self, key: PRNGKeyArray, n: int) -> tuple[Times, Times]:
        first, second, choice = jax.random.split(key, 3)
        is_second = jax.random.bernoulli(choice, self.share, (n,))
        pairs = self.second.sample_jumps(second, n), self.first.sample_jumps(first, n)
        return jax.tree.map(lambda a, b: jnp.where(is_second, a, b), *pairs)


class ShortJumps(TimeDistribution):
    """Jumps so short that they train the instantaneous field, from times crowded to the data."""

    length: float

    def sample(self, key: PRNGKeyArray, n: int) -> Times:
        return UniformTimes(2).sample(key, n)

    def sample_jumps(self, key: PRNGKeyArray, n: int) -> tuple[Times, Times]:
        t = self.sample(key, n)
        return t, jnp.minimum(t + self.length, 1)


def central_times(share: float) -> TimeDistribution:
    """Uniform, but for a `share` that lies near the middle of the path."""
    return MixedTimes(UniformTimes(), LogitNormalTimes(), share) if share else UniformTimes()
