"""Arrays as a training problem."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._core.calls import checked_condition
from .._core.checks import as_numbers, check_finite, device_floats
from ..distributions import EmpiricalDistribution, ProbabilityDistribution
from ..models.base import GenerativeModel
from ..models.fields import Encoder, FixedMask
from ..nn.mixer import is_image
from ..objectives.method import Method, Parts
from ..spaces import scaling
from ..spaces.transforms import Chain, ConstantColumns, Pixels, Transform
from .problem import Problem

_FEWEST_PIXELS = 16
_SOURCE_SAMPLES = 4096


def array_problem(
    x: Any,
    cond: Any,
    source: Any,
    method: Method,
    *,
    bounds: Any,
    embedding: Callable | None,
    label_dropout: float | None,
) -> Problem:
    data = _checked_data(x, cond, source, method)
    x, cond = data["x"], data.get("cond")
    if source is not None and not isinstance(source, ProbabilityDistribution):
        source = EmpiricalDistribution(_checked(source, "source"))
    transform = _fit_transform(x, bounds, source, method.needs_distances)
    is_constant = transform.constant if isinstance(transform, ConstantColumns) else None
    classes = encoder = cond_shape = None
    if cond is not None and cond.dtype.kind in "biu" and not _is_pixels(cond):
        classes = _count_classes(cond)
        data["cond"] = cond.reshape(-1).astype(np.int32)
    elif cond is not None:
        cond_shape = cond.shape[1:]
        fit = scaling.fit_image_scale if is_image(cond_shape) else scaling.fit_conditions
        encoder = Encoder(fit(cond), embedding)
    if embedding is not None and encoder is None:
        raise ValueError("`embedding` reads real conditions: pass `cond` as floats.")
    if label_dropout is None:
        label_dropout = method.label_dropout if classes else 0.0
    parts = Parts(
        net=None,
        encoder=encoder,
        active=None if is_constant is None else FixedMask(~is_constant),
        shape=x.shape[1:],
        cond_shape=cond_shape,
        classes=classes,
        label_dropout=label_dropout,
        source=source,
        transform=transform,
    )
    return Problem(data, parts)


def continued_problem(x: Any, cond: Any, source: Any, method: Method, model: Any) -> Problem:
    """More data for a trained model, which keeps its units and its labels."""
    if not isinstance(model, GenerativeModel):
        raise TypeError("`model` must be a ContinuousNormalizingFlow or a FlowMap.")
    if source is not None and not method.needs_pairs:
        raise ValueError("A trained `model` keeps its source, so leave out `source`.")
    data = _checked_data(x, cond, source, method)
    if data["x"].shape[1:] != model.shape:
        raise ValueError(f"`x` has samples of shape {data['x'].shape[1:]}, not {model.shape}.")
    checked_condition(model, data.get("cond"))
    _check_representable(data["x"], model.transform)
    declared = (model.shape, model.cond_shape, model.classes, model.label_dropout)
    parts = Parts(None, None, None, *declared, model.explicit_source, model.transform)
    return Problem(data, parts)


def _check_representable(x: np.ndarray, transform: Transform) -> None:
    extremes = np.stack([x.min(0), x.max(0)])
    outside = ~np.isfinite(transform.forward(device_floats(extremes)))
    if outside.any():
        side, *column = np.argwhere(outside)[0].tolist()
        place = ", ".join(map(str, column or [0]))
        raise ValueError(
            f"`x` holds {extremes[side, *column]:g} in column {place}, "
            "which is outside the model's bounds or off its constant. Drop such rows, or train "
            "a new model."
        )


def _checked_data(x: Any, cond: Any, source: Any, method: Method) -> dict[str, np.ndarray]:
    data = {"x": _checked(x, "x")}
    if cond is not None:
        data["cond"] = _checked(cond, "cond")
    if method.needs_pairs:
        if source is None or isinstance(source, ProbabilityDistribution):
            raise ValueError("Paired() needs `source=`: an array with one row for each row of `x`.")
        data["x0"] = _checked(source, "source")
    for name, array in data.items():
        if len(array) != len(data["x"]):
            raise ValueError(
                f"`{name.replace('x0', 'source')}` has {len(array)} rows but `x` has "
                f"{len(data['x'])}. Give one for each."
            )
    return data


def _checked(value: Any, name: str) -> np.ndarray:
    array = value if isinstance(value, np.memmap) else as_numbers(value, name)
    if array.ndim == 0 or array.size == 0 or len(array) < 2:
        raise ValueError(
            f"`{name}` has shape {array.shape}, which is empty or a single row. "
            "Pass at least two rows, with the shape (n, *shape)."
        )
    check_finite(array, name)
    return array


def _count_classes(labels: np.ndarray) -> int:
    remedy = "If they are counts or measurements, pass floats: cond.astype(float)."
    if labels.size != len(labels):
        raise ValueError(f"Integer labels need the shape (n,), not {labels.shape}. {remedy}")
    values, counts = np.unique(labels.astype(np.int64), return_counts=True)
    if values[0] != 0 or values[-1] != len(values) - 1:
        raise ValueError(
            f"Integer conditions are labels 0 to K - 1, but these take {len(values)} values from "
            f"{values[0]} to {values[-1]}. {remedy} If they are labels, renumber them: "
            "np.unique(cond, return_inverse=True)[1]."
        )
    if len(values) > 20 and np.median(counts) < 5:
        raise ValueError(f"Most of these {len(values)} labels have under 5 rows. {remedy}")
    return len(values)


def _is_pixels(array: np.ndarray) -> bool:
    return array.dtype == np.uint8 and math.prod(array.shape[1:]) >= _FEWEST_PIXELS


def _fit_transform(
    x: np.ndarray, bounds: Any, source: ProbabilityDistribution | None, shared_scale: bool
) -> Transform:
    if bounds is not None and (source is not None or _is_pixels(x)):
        raise ValueError("`bounds` cannot be combined with `source` or uint8 pixels. Leave it out.")
    if source is not None:
        starts = np.asarray(source.sample(jax.random.key(0), _SOURCE_SAMPLES))
        if starts.shape[1:] != x.shape[1:]:
            raise ValueError(
                f"The source has shape {starts.shape[1:]} but the data has shape {x.shape[1:]}. "
                "A flow cannot change the shape: give both the same one."
            )
        if _is_pixels(x):
            raise ValueError("With a `source`, pass images as floats: images.astype('float32').")
        return scaling.fit_shared_scale(x, starts)
    if bounds is None and (_is_pixels(x) or is_image(x.shape[1:])):
        by_channel = is_image(x.shape[1:]) and not shared_scale
        scale = scaling.fit_image_scale(x) if by_channel else scaling.fit_shared_scale(x)
        return Chain([Pixels(), scale]) if _is_pixels(x) else scale
    return scaling.fit_columns(x, bounds=bounds, shared_scale=shared_scale)
