"""A user's own loss function as a method."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from ..models.base import GenerativeModel
from ..models.units import in_field_units
from .ends import read_batch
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
        output = self.objective(in_field_units(model), {**batch, "x": x}, key)
        return output if isinstance(output, tuple) else (output, {})
