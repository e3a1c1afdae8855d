"""Recognising data frames, and models of them, without importing pandas."""

import abc
from typing import Any

import equinox as eqx


class OfFrames(eqx.Module):
    """Takes and gives frames on behalf of a `model` of dicts."""

    model: eqx.AbstractVar[Any]

    @abc.abstractmethod
    def encode(self, frame: Any) -> dict[str, Any]:
        """The frame as `model` takes it."""


def without_frames(model: Any) -> Any:
    return model.model if isinstance(model, OfFrames) else model


def is_frame(value: Any) -> bool:
    return hasattr(value, "columns") and hasattr(value, "dtypes")
