"""Arrays, or dicts of them, as a training problem."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from .._core.calls import checked_condition
from .._core.checks import device_floats
from ..distributions import EmpiricalDistribution, ProbabilityDistribution
from ..models.base import GenerativeModel
from ..models.conditions import Encoder, FixedMask
from ..objectives.method import Method, Parts
from ..spaces.base import Space
from ..spaces.inference import LONG_VECTOR, SpaceLike, as_rows, guess_condition, resolve
from ..spaces.pixels import is_pixels
from ..spaces.real import Real
from ..spaces.scaling import Bounds, Observations
from ..spaces.structured import Image, Structured
from ..spaces.transforms import Transform
from .condition_range import seen_range
from .dataset import Arrays, Dataset
from .problem import Problem
from .summaries import Examples, default_summary, is_read_directly

_SOURCE_SAMPLES, _EXAMPLE_NUMBERS = 4096, 2**22


def array_problem(
    x: Any,
    cond: Any,
    source: Any,
    weights: Any,
    method: Method,
    key: PRNGKeyArray,
    *,
    space: SpaceLike,
    cond_space: SpaceLike,
    bounds: Any,
    embedding: Callable | None,
    label_dropout: float | None,
    summarises: bool,
) -> Problem:
    """Unless it `summarises`, a condition with no `embedding` reaches the net as it is."""
    if (teacher := method.inherited()) is not None:
        space, cond_space = space or teacher.space, cond_space or teacher.cond_space
    if bounds is not None and (space is not None or isinstance(x, Mapping)):
        raise ValueError(
            "Say the bounds in `space`, as gx.Real(low, high), and leave out `bounds`."
        )
    x, space = resolve(x, space, "x")
    space = space if bounds is None else _bounded(space, bounds)
    has_labels = cond_space is None and _is_labels(cond)
    if cond is not None:
        shortest = LONG_VECTOR if embedding is None else 0
        guess = functools.partial(guess_condition, shortest=shortest) if summarises else None
        cond, cond_space = resolve(cond, cond_space, "cond", guess)
    elif cond_space is not None:
        raise ValueError("`cond_space` describes `cond`, which is missing. Pass both or neither.")
    arrays = _checked_arrays(x, space, cond, cond_space, source, method)
    classes = _count_classes(arrays["cond"]) if has_labels else None
    if has_labels:
        arrays["cond"] = arrays["cond"].reshape(-1).astype(np.int32)
    data = Dataset.of(arrays, weights)

    if source is not None and not isinstance(source, ProbabilityDistribution):
        source = EmpiricalDistribution(
            arrays["x0"] if "x0" in arrays else _source_rows(source, space)
        )
    if teacher is None:
        parts = _fitted_parts(data, space, source, method)
    else:
        parts = _parts_of(teacher)._replace(active=getattr(teacher.field, "active", None))
        if classes != teacher.classes:
            raise ValueError(f"`cond` must hold each of the teacher's {teacher.classes} labels.")
        label_dropout = teacher.label_dropout
    if label_dropout is None:
        is_guided = classes or (cond is not None and isinstance(space, Image) and summarises)
        label_dropout = method.label_dropout if is_guided else 0.0
    parts = parts._replace(classes=classes, label_dropout=label_dropout)
    if teacher is not None and teacher.density_net is not None:
        field: Any = teacher.field
        parts = parts._replace(encoder=field.encoder, density_net=field.density_net)
    elif isinstance(cond_space, Space) and not has_labels:
        encoder = _encoder(data, space, cond_space, embedding, key if summarises else None)
        encoder = _with_null(encoder, arrays["cond"]) if label_dropout else encoder
        parts = parts._replace(encoder=encoder, cond_shape=arrays["cond"].shape[1:])
    elif embedding is not None:
        raise ValueError("`embedding` reads real conditions: pass `cond` as floats.")
    return Problem(data, parts)


def continued_problem(
    x: Any, cond: Any, source: Any, weights: Any, method: Method, model: Any
) -> Problem:
    """More data for a trained model, which keeps its spaces, its units and its labels."""
    if not isinstance(model, GenerativeModel):
        raise TypeError("`model` must be a ContinuousNormalizingFlow or a FlowMap.")
    if source is not None and not method.needs_pairs:
        raise ValueError("A trained `model` keeps its source, so leave out `source`.")
    x, _ = resolve(x, model.space, "x")
    if x.shape[1:] != model.shape:
        raise ValueError(f"`x` has samples of shape {x.shape[1:]}, not {model.shape}.")
    cond_space = model.cond_space or Real()
    cond = None if cond is None else resolve(cond, cond_space, "cond")[0]
    checked_condition(model, cond)
    data = Dataset.of(_checked_arrays(x, model.space, cond, cond_space, source, method), weights)
    if model.manifold.is_flat:
        _check_representable(data.arrays["x"], model.transform)
    return Problem(data, _parts_of(model))


def _parts_of(model: GenerativeModel) -> Parts:
    declared = (model.cond_shape, model.classes, model.label_dropout, model.explicit_source)
    return Parts(model.space, model.shape, model.transform, *declared)


def _fitted_parts(
    data: Dataset, space: Space, source: ProbabilityDistribution | None, method: Method
) -> Parts:
    x, starts = data.arrays["x"], None
    if source is not None:
        starts = np.asarray(source.sample(jax.random.key(0), _SOURCE_SAMPLES))
        if starts.shape[1:] != x.shape[1:]:
            raise ValueError(
                f"The source has shape {starts.shape[1:]} but the data has shape {x.shape[1:]}. "
                "A flow cannot change the shape: give both the same one."
            )
    transform = space.fit(Observations(x, data.drawn(), starts, method.needs_distances))
    varies = transform.varies(x.shape[1:])
    active = None if varies.all() else FixedMask(jax.device_put(varies))
    return Parts(space, x.shape[1:], transform, source=source, active=active)


def _encoder(
    data: Dataset, of: Space, space: Space, embedding: Callable | None, key: PRNGKeyArray | None
) -> Encoder:
    cond = data.arrays["cond"]
    transform, space = space.fit_condition(Observations(cond, data.drawn())), space.as_in(cond)
    encoder = Encoder(transform, embedding, space, seen_range(data, space, transform))
    if embedding is not None or key is None:
        return encoder
    one = eqx.filter_eval_shape(encoder, device_floats(cond[0]))
    if isinstance(one, jax.ShapeDtypeStruct) and is_read_directly(
        of, space, data.arrays["x"].shape[1:], one.shape
    ):
        return encoder
    some = data.at_most(max(_EXAMPLE_NUMBERS // cond[0].size, 1000)).arrays
    features = jax.device_get(
        eqx.filter_jit(eqx.filter_vmap(Encoder.__call__, in_axes=(None, 0)))(
            encoder, device_floats(some["cond"])
        )
    )
    examples = Examples(features, some["x"].reshape(len(some["x"]), -1).astype(float))
    return dataclasses.replace(encoder, embedding=default_summary(space, examples, key))


def _with_null(encoder: Encoder, cond: np.ndarray) -> Encoder:
    """It starts well outside the standardised data, so that no real condition is taken for it."""
    code = eqx.filter_eval_shape(encoder, device_floats(cond[0]))
    return dataclasses.replace(encoder, null=device_floats(np.full(code.shape, -4.0)))


def _bounded(guessed: Space, bounds: Bounds) -> Space:
    if not isinstance(bounds, Sequence | np.ndarray) or len(bounds) != 2:
        raise ValueError(
            f"`bounds` must be (low, high), with None for an open side. Got {bounds!r}."
        )
    return type(guessed)(Real(*bounds)) if isinstance(guessed, Structured) else Real(*bounds)


def _is_labels(cond: Any) -> bool:
    if cond is None or isinstance(cond, Mapping):
        return False
    cond = as_rows(cond, "cond")
    return cond.dtype.kind in "biu" and not is_pixels(cond)


def _source_rows(source: Any, space: Space) -> np.ndarray:
    rows, _ = resolve(source, space, "source")
    space.check(rows, "source")
    return rows


def _without_gaps(x: np.ndarray) -> np.ndarray:
    """For checking: each gap holds the value of the first row that has one there."""
    is_gap = np.isnan(x)
    return (
        np.where(is_gap, np.take_along_axis(x, is_gap.argmin(0)[None], 0), x) if is_gap.any() else x
    )


def _checked_arrays(
    x: np.ndarray, space: Space, cond: Any, cond_space: Any, source: Any, method: Method
) -> Arrays:
    space.check(_without_gaps(x) if method.allows_gaps else x, "x")
    arrays = {"x": x}
    if cond is not None:
        cond_space.check_condition(cond, "cond")
        arrays["cond"] = cond
    if method.needs_pairs:
        if source is None or isinstance(source, ProbabilityDistribution):
            raise ValueError("Paired() needs `source=`: an array with one row for each row of `x`.")
        arrays["x0"] = _source_rows(source, space)
    for name, array in arrays.items():
        if len(array) != len(x):
            raise ValueError(
                f"`{name.replace('x0', 'source')}` has {len(array)} rows but `x` has {len(x)}. "
                "Give one for each."
            )
    return arrays


def _check_representable(x: np.ndarray, transform: Transform) -> None:
    extremes = np.stack([np.nanmin(x, 0), np.nanmax(x, 0)])
    outside = ~np.isfinite(np.asarray(transform.forward(device_floats(extremes))))
    if outside.any():
        side, *column = np.argwhere(outside)[0].tolist()
        place = ", ".join(map(str, column or [0]))
        raise ValueError(
            f"`x` holds {extremes[side, *column]:g} in column {place}, "
            "which is outside the model's bounds or off its constant. Drop such rows, or train "
            "a new model."
        )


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
