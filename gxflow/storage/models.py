"""Saving and loading models."""

import itertools
import json
from pathlib import Path
from typing import Any

import jax
from jaxtyping import PyTree

from . import files, trees
from .files import PathLike


def save(path: PathLike, model: PyTree) -> None:
    """Write a model, or any pytree of registered modules, to one safetensors file.

    An existing file is replaced only once the new one is whole. In a job of several
    processes, only the first writes.
    """
    if jax.process_index() == 0:
        files.write(path, {"kind": "model", "model": trees.describe(model)}, trees.arrays_of(model))


def load(path: PathLike, *, like: PyTree = None) -> Any:
    """Read a model written by `save`, or the model so far from a checkpoint.

    Loading runs no code from the file and imports nothing that the file names.

    Args:
        path: The file.
        like: Needed only if the model holds classes or functions of your own that are not
            registered: a model of the same structure, or the part (your net) that holds them.
    """
    if Path(path).is_dir():
        raise IsADirectoryError(
            f"{path} is a folder. For a run, name its newest step-*.safetensors file."
        )
    header, arrays = files.read(path)
    if header["kind"] == "checkpoint":
        prefix = header["model_prefix"]
        arrays = {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}
    description = header["model"]
    if like is None:
        return trees.rebuild(description, arrays, {})
    named: dict[str, list] = {}
    whole = _class_of(trees.describe(like, named)) == _class_of(description)
    filled = trees.fill(like, dict(arrays)) if whole else None
    extra = {}
    for name, items in named.items():
        # Lambdas share a name, so only their order tells them apart.
        if json.dumps(description).count(json.dumps({"function": name})[:-1]) == len(items):
            extra[name] = iter(items)
        elif len(set(map(id, items))) == 1 and not name.endswith("<lambda>"):
            extra[name] = itertools.repeat(items[0])
    try:
        return trees.rebuild(description, arrays, extra)
    except trees.UnregisteredError:
        if not whole:
            raise
        return filled


def _class_of(description: Any) -> Any:
    return description.get("class") if isinstance(description, dict) else None
