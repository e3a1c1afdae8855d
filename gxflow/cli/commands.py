"""What each command does."""

import dataclasses
import os
import sys
import time
from argparse import Namespace
from typing import Any

import equinox as eqx
import jax
import numpy as np
import platformdirs

import gxflow as gx

from ..models.base import GenerativeModel
from ..storage.files import atomic_write
from . import METHODS, files
from .files import COND_NAMES, DATA_NAMES

_CACHE_BYTES = 2**29


def cache_compiled_code() -> None:
    """Let a repeated command reuse what an earlier one compiled."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = platformdirs.user_cache_path("gxflow") / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)


def demo(options: Namespace) -> None:
    import matplotlib.pyplot as plt

    model_path, picture_path = (options.output / f"swiss_roll.{s}" for s in ("safetensors", "png"))
    files.check_output(model_path, [])
    data_key, train_key, test_key, sample_key = jax.random.split(jax.random.key(options.seed), 4)
    data = gx.datasets.swiss_roll(data_key, 100_000)
    started = time.perf_counter()
    flow = gx.train(data, key=train_key, steps=options.steps, progress=not options.quiet)
    seconds = time.perf_counter() - started
    gx.save(model_path, flow)
    test = gx.datasets.swiss_roll(test_key, 10_000)
    kl = np.mean(
        np.asarray(gx.datasets.swiss_roll_log_prob(test)) - np.asarray(flow.log_prob(test))
    )
    print(f"Trained in {seconds:.1f} s on the {jax.default_backend()}. KL from the truth: {kl:.4f}")

    samples, log_p = flow.sample_and_log_prob(sample_key, 10_000)
    figure, axes = plt.subplots(
        1, 3, figsize=(10, 3.4), sharex=True, sharey=True, layout="constrained"
    )
    gx.plot.samples(test, ax=axes[0]).set_title("data")
    gx.plot.samples(samples, np.exp(log_p), ax=axes[1]).set_title("samples, coloured by density")
    gx.plot.density(flow, test, ax=axes[2]).set_title("density")
    with atomic_write(picture_path) as file:
        figure.savefig(file, format="png", dpi=100)
    print(f"Wrote {model_path} and {picture_path}")


def train(options: Namespace) -> None:
    files.check_output(options.output, [options.data])
    if files.is_array_file(options.data):
        if options.drop or options.bounds or len(options.given) > 1:
            raise ValueError("--drop, --bounds and a second --given need a CSV file's columns.")
        x = files.read_array(options.data, options.array, DATA_NAMES)
        cond = files.read_array(options.data, options.given[0], ()) if options.given else None
        given, weights = (), options.weights and files.read_array(options.data, options.weights, ())
        print(f"{len(x) if x.ndim else 0:,} rows of shape {x.shape[1:]}", file=sys.stderr)
    else:
        x, cond, given = files.read_table(options.data, options), None, options.given
        weights = options.weights
    bounds: dict[str, Any] = {
        name: tuple(None if side.lower() == "none" else float(side) for side in sides)
        for name, *sides in options.bounds
    }
    model = gx.train(
        x,
        cond,
        key=jax.random.key(options.seed),
        method=getattr(gx, METHODS[options.method])(),
        weights=weights,
        steps=options.steps,
        bounds=bounds or None,
        given=given,
        drop=options.drop,
        checkpoint_dir=options.checkpoint_dir,
        restart=options.restart,
        resume_anyway=options.resume_anyway,
        progress=not options.quiet,
    )
    gx.save(options.output, model)
    print(f"Wrote {options.output}", file=sys.stderr)


def sample(options: Namespace) -> None:
    files.check_output(options.output, [options.model, options.given], (".csv", ".npy", ".png"))
    model, key = _load(options), jax.random.key(options.seed)
    is_picture = options.output.suffix.lower() == ".png"
    if is_picture and len(getattr(model, "shape", ())) < 2:
        raise ValueError(
            "Only a model of images can be sampled to a .png. Write a .csv or an .npy."
        )
    n = options.n or (None if options.given else 100 if is_picture else 1000)
    extra = {k: v for k in ("steps", "guidance") if (v := getattr(options, k)) is not None}
    if extra and not isinstance(
        model, (gx.FlowMap, gx.JointFlow) if "steps" in extra else GenerativeModel
    ):
        raise ValueError(
            "--steps needs a few-step model of arrays, and --guidance one with labels."
        )
    if not isinstance(model, GenerativeModel):
        cond = options.given and files.read_table(options.given, options, model.given)
    elif options.given is not None:
        cond = _conditions(model, options.given, options, options.array)
        if n is not None and n < len(cond):
            raise ValueError(f"{n} samples cannot cover {len(cond)} given rows. Leave out -n.")
        cond = cond[np.arange(n or len(cond)) % len(cond)]
    elif is_picture and model.classes is not None:
        cond = np.arange(n or 0) % model.classes
    elif model.classes is not None or model.cond_shape is not None:
        raise ValueError("This model is conditional: pass a file of conditions with --given.")
    else:
        cond = None
    if options.observed:
        if not hasattr(model, "impute"):
            raise ValueError("--observed needs a model of a table. Train one on a CSV file.")
        extra["observed"] = dict(options.observed)
    files.write_rows(options.output, model.sample(key, n, cond=cond, **extra))


def impute(options: Namespace) -> None:
    files.check_output(options.output, [options.model, options.data], (".csv",))
    model = _load(options)
    if not hasattr(model, "impute"):
        raise ValueError(
            f"{options.model} is not a joint model of a table. Train one on a CSV file."
        )
    names = [column.name for column in model.columns]
    frame = files.read_table(options.data, options, names)
    frame = frame.rename(columns={str(name): name for name in names})
    files.write_rows(options.output, model.impute(jax.random.key(options.seed), frame))


def score(options: Namespace) -> None:
    files.check_output(options.output, [options.model, options.data], (".csv", ".npy"))
    model, key = _load(options), jax.random.key(options.seed)
    if isinstance(model, GenerativeModel):
        flow: Any = model.to_flow() if isinstance(model, gx.FlowMap) else model
        x = files.read_numbers(options.data, options, options.array, DATA_NAMES, flow.shape)
        cond = None
        if flow.classes is not None or flow.cond_shape is not None:
            if options.data.suffix.lower() != ".npz":
                raise ValueError("This model is conditional: pass an .npz that holds x and cond.")
            cond = _conditions(flow, options.data, options, options.given)
        log_p = flow.log_prob(x, cond=cond, key=key)
    elif files.is_array_file(options.data):
        raise ValueError("This model was trained on a table, so it scores CSV files.")
    else:
        names = [column.name for column in model.columns]
        frame = files.read_table(options.data, options, names)
        log_p = model.log_prob(frame.rename(columns={str(name): name for name in names}), key=key)
    files.write_rows(options.output, np.asarray(log_p), "log_prob")


def info(options: Namespace) -> None:
    model = _load(options)
    flow: Any = model if isinstance(model, GenerativeModel) else model.flow
    print(type(model).__name__)
    if not isinstance(model, GenerativeModel):
        print(model.report)
    elif flow.classes is not None:
        print(f"samples of shape {flow.shape}, given one of {flow.classes} labels")
    else:
        given = "" if flow.cond_shape is None else f", given values of shape {flow.cond_shape}"
        print(f"samples of shape {flow.shape}{given}")
    if flow is not None:
        size = sum(a.size for a in jax.tree.leaves(eqx.filter(flow, gx.trainable(flow))))
        print(f"{type(getattr(flow.field, 'net', flow.field)).__name__}, {size:,} parameters")


def _load(options: Namespace) -> Any:
    model = gx.load(options.model)
    if not (isinstance(model, GenerativeModel) or hasattr(model, "report")):
        raise ValueError(f"{options.model} holds a {type(model).__name__}. Use it from Python.")
    if isinstance(getattr(model, "space", None), gx.Product) and options.command != "info":
        raise ValueError(f"{options.model} is a model of dicts of arrays. Use it from Python.")
    return dataclasses.replace(model, samples_polars=False) if hasattr(model, "impute") else model


def _conditions(
    model: GenerativeModel, path: Any, options: Namespace, name: str | None
) -> np.ndarray:
    cond = files.read_numbers(path, options, name, COND_NAMES, model.cond_shape or ())
    is_labels = model.classes is not None and np.array_equal(cond, np.round(cond))
    return cond.astype(int) if is_labels else cond
