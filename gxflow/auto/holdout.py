"""Holding rows out."""

import math

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ..models.base import GenerativeModel
from ..models.flow_map import FlowMap
from .dataset import Dataset
from .head_start import SMALL

_SHARE, _MOST_ROWS, _FEWEST_ROWS = 0.12, 2048, 4


def split(
    data: Dataset, model: GenerativeModel, key: PRNGKeyArray
) -> tuple[Dataset, Dataset | None]:
    """The rows to train on and the rows to validate on."""
    # A flow map's samples improve to the end of its run, unless its data is small.
    if isinstance(model, FlowMap) and data.ess > SMALL:
        return data, None
    most = most_held(model)
    share = min(max(_SHARE, _FEWEST_ROWS / data.ess), most / data.ess, 0.5)
    if isinstance(data.arrays["x"], np.memmap):  # slices copy nothing
        count = round(share * len(data))
        return data[:-count], data[-count:].at_most(most)
    is_held = data.held_out(share, np.random.default_rng(np.asarray(jax.random.key_data(key))))
    return data[~is_held], data[is_held].at_most(most)


def most_held(model: GenerativeModel) -> int:
    return _MOST_ROWS // (1 + (math.prod(model.shape) > 4))
