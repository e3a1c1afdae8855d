"""A user's own loss function as a method."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from ..checks import Shape
from ..distributions import ProbabilityDistribution
from ..models.base import GenerativeModel, replaced
from ..models.solves import start_log_prob
from ..transforms import Identity
from .draws import read_batch
from .method import Batch, Loss, Method


def as_method(objective: Any) -> Method:
    if isinstance(objective, type) or not callable(objective):
        raise TypeError(f"`method` must be an object such as gx.IMM(), not {objective!r}.")
    return objective if isinstance(objective, Method) else _Custom(objective)


class _Custom(Method):
    """Shows a loss the model and the batch in the field's units, as if it were built by hand."""

    objective: Callable[[Any, Batch, PRNGKeyArray], Any]
    label_dropout = 0.0  # guidance would rest on a label that the loss may never have trained

    def __call__(self, model: GenerativeModel, batch: Batch, key: PRNGKeyArray) -> Loss:
        cell_key, key = jax.random.split(key)
        x = model.transform.forward(read_batch(model, batch)[0], cell_key)
        source = None if model.explicit_source is None else _SourceInFieldUnits(model.shape, model)
        bare = replaced(model, transform=Identity(), explicit_source=source)
        output = self.objective(bare, {**batch, "x": x}, key)
        return output if isinstance(output, tuple) else (output, {})


class _SourceInFieldUnits(ProbabilityDistribution):
    shape: Shape = eqx.field(static=True)
    model: GenerativeModel

    def sample_one(self, key: PRNGKeyArray, cond: None) -> Array:
        return self.model.draw_start(key)

    def log_prob_one(self, x: Array, cond: None) -> Float[Array, ""]:
        return start_log_prob(self.model, x)
