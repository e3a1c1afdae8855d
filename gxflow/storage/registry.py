"""The classes and functions that a model file may name. Loading imports nothing else."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import equinox as eqx

T = TypeVar("T", bound=Callable)

_registered: dict[str, Any] = {}


def register(item: T) -> T:
    """Let `load` rebuild models that hold this Equinox module class, or this function.

    It works as a decorator. Files know the item by its qualified name, without its module,
    so a class saved from a script or a notebook loads after it moves into a package.
    """
    if not callable(item) or (isinstance(item, type) and not issubclass(item, eqx.Module)):
        raise TypeError(f"`register` takes an Equinox module class or a function, not {item!r}.")
    if "<lambda>" in item.__qualname__:
        raise TypeError("A lambda has no name to be saved under. Define it with `def`.")
    _registered[name_of(item)] = item
    return cast(T, item)


def name_of(item: Any) -> str:
    """The name under which a class or function is written."""
    own_name = getattr(item, "__qualname__", type(item).__qualname__)
    package = (getattr(item, "__module__", None) or "").partition(".")[0]
    if package == "gxflow":
        return f"gxflow.{own_name}"
    if package in ("jax", "jaxlib", "equinox", "diffrax"):
        return next((name for name, known in _library().items() if known is item), own_name)
    return own_name


def lookup(name: str) -> Any:
    """The item called `name`, or None."""
    if name not in _registered and name.startswith("gxflow."):
        # Public names are lazy, and a class registers itself when its module loads.
        getattr(importlib.import_module("gxflow"), name.removeprefix("gxflow."), None)
    return _registered.get(name) or _library().get(name)


@functools.cache
def _library() -> dict[str, Any]:
    """Layers, activations and solvers of the libraries that models are built from."""
    import diffrax
    import jax

    items: dict[str, Any] = {
        f"{module.__name__}.{name}": item
        for module in (eqx.nn, diffrax)
        for name, item in vars(module).items()
        if isinstance(item, type) and issubclass(item, eqx.Module)
    }
    items |= {
        f"jax.nn.{name}": item
        for name, item in vars(jax.nn).items()
        if callable(item) and not name.startswith("_")
    }
    # What pooling and rotary layers hold, and activations that `jax.nn` lacks.
    others = {jax.lax: ["add", "max"], jax.numpy: ["sin", "mean", "float32", "float64", "bfloat16"]}
    items |= {f"{m.__name__}.{n}": getattr(m, n) for m, names in others.items() for n in names}
    items["equinox.nn.identity"] = (
        inspect.signature(eqx.nn.MLP.__init__).parameters["final_activation"].default
    )
    return items
