"""Models inside NumPyro, which this module needs."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from numpyro import distributions
from numpyro.distributions import constraints

from ._core.calls import checked_condition
from ._core.checks import leading_axes
from .models.base import GenerativeModel
from .spaces.product import Product
from .spaces.real import Real
from .spaces.scaling import bounds_as_arrays
from .spaces.structured import Structured


class NumPyroDistribution(distributions.Distribution):
    """A flow or a flow map as a NumPyro distribution: a prior, or a likelihood given `cond`.

    The leading axes of `cond` are its batch shape. A dict's entries lie side by side in one
    vector, which `model.space.unpack` names. Its support has the model's bounds.

    Example:
        ```python
        import numpyro

        flow = gx.ContinuousNormalizingFlow(lambda t, x, cond: 0.5 * x, shape=(2,))
        x = numpyro.sample("x", gx.NumPyroDistribution(flow), rng_key=jax.random.key(0))
        ```
    """

    pytree_data_fields = ("model", "cond")

    def __init__(self, model: GenerativeModel, cond: Any = None) -> None:
        self.model = model
        self.cond, shape = checked_condition(model, cond)
        batch = () if cond is None else leading_axes(self.cond, shape, "cond")
        super().__init__(batch, model.shape, validate_args=False)

    @property
    def support(self) -> Any:
        space, shape = self.model.space, self.model.shape
        parts = (
            zip(space.spaces, space.shapes, strict=True)
            if isinstance(space, Product)
            else [(space, shape)]
        )
        low, high = np.hstack([np.reshape(_bounds(*part), (2, -1)) for part in parts]).reshape(
            2, *shape
        )
        sides = set(zip(np.isfinite(low).flat, np.isfinite(high).flat, strict=True))
        # Where numbers differ in their kind of bound, `log_prob` alone keeps a chain inside.
        kinds = {
            (True, True): constraints.interval(low, high),
            (True, False): constraints.greater_than(low),
            (False, True): constraints.less_than(high),
        }
        kind = kinds.get(sides.pop(), constraints.real) if len(sides) == 1 else constraints.real
        return constraints.independent(kind, len(shape))

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:
        # A flow map's `sample` takes fewer jumps than its density does.
        x, _ = self.model.sample_and_log_prob(
            key, (*sample_shape, *self.batch_shape), cond=self.cond
        )
        return jnp.asarray(self.model.space.pack(x, "x"))

    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        return self.model.log_prob(value, cond=self.cond)


def _bounds(space: Any, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    space = space.element if isinstance(space, Structured) else space
    if not space.manifold.is_flat and space.manifold.ndim:
        raise ValueError(
            f"NumPyro's samplers would leave a {type(space).__name__}. Use `log_prob`."
        )
    if not space.manifold.is_flat:
        return bounds_as_arrays((-space.period / 2, space.period / 2), shape)
    return bounds_as_arrays(
        (space.low, space.high) if isinstance(space, Real) else (None, None), shape
    )
