"""Starting a flow from a classical fit, so that its net learns only what that misses."""

import math
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ..models.base import replaced
from ..models.cnf import ContinuousNormalizingFlow
from ..models.mixture import MixtureField
from .problem import Problem

_MOST_DIMENSIONS, _MOST_ROWS = 128, 20_000
_ROWS_FOR_EACH_INPUT = 10
_MIXTURE_ROWS, _MIXTURE_NUMBERS = range(40, 3001), 10_000


def with_head_start(model: Any, problem: Problem, key: PRNGKeyArray) -> Any:
    """A linear regression on real conditions, or a Gaussian mixture for small plain data.

    A net overfits before it learns what these fit at once. Validation also scores the start,
    so the net is kept only where it adds something.
    """
    rows, size = problem.rows, math.prod(model.shape)
    if not isinstance(model, ContinuousNormalizingFlow) or model.path is None:
        return model
    regresses = (
        problem.net_cond_shape is not None
        and getattr(problem.parts.encoder, "embedding", None) is None
        and rows >= _ROWS_FOR_EACH_INPUT * (size + problem.cond_size)
    )
    mixes = not problem.cond_size and rows in _MIXTURE_ROWS and rows * size <= _MIXTURE_NUMBERS
    if (
        not (regresses or mixes)
        or model.path.diffusion
        or max(size, problem.cond_size) > _MOST_DIMENSIONS
    ):
        return model
    stride = math.ceil(rows / _MOST_ROWS)
    z, code = _encoded(model, {name: array[::stride] for name, array in problem.data.items()}, key)
    if code.active is not None and not np.all(code.active):
        return model
    z = np.asarray(z, float).reshape(len(z), -1)
    if regresses:
        base = MixtureField.regress(z, np.asarray(code.value, float).reshape(len(z), -1))
    else:
        base = MixtureField.fit(z)
    return replaced(model, field=replaced(model.field, base=base))  # pyright: ignore[reportArgumentType]


@eqx.filter_jit
def _encoded(model: Any, data: dict, key: PRNGKeyArray) -> tuple:
    code = jax.vmap(lambda row: model.field.encode(row.get("cond")))(data)
    return model.transform.forward(data["x"].astype(float), key), code
