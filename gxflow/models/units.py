"""A model without its transform."""

import equinox as eqx
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.checks import Shape
from ..distributions import ProbabilityDistribution
from ..spaces.transforms import Identity
from .base import GenerativeModel, replaced


def in_field_units[M: GenerativeModel](model: M) -> M:
    """The same model of `transform.forward(x)`, as if it were built by hand."""
    source = None if model.explicit_source is None else _SourceInFieldUnits(model.shape, model)
    return replaced(model, transform=Identity(), explicit_source=source)


class _SourceInFieldUnits(ProbabilityDistribution):
    shape: Shape = eqx.field(static=True)
    model: GenerativeModel

    def sample_one(self, key: PRNGKeyArray, cond: None) -> Array:
        return self.model.draw_start(key)

    def log_prob_one(self, x: Array, cond: None) -> Float[Array, ""]:
        return self.model.start_log_prob(x)
