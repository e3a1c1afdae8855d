"""The classes and functions that a model file may name. Loading imports nothing else."""

import contextlib
import functools
import importlib
import inspect
import pkgutil
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any, cast

import equinox as eqx

# For each name, its items by their origins, the newest last.
_registered: dict[str, dict[tuple[str, str], Any]] = {}


def register[T: Callable](item: T) -> T:
    """Let `load` rebuild models that hold this Equinox module class, or this function.

    It works as a decorator. Files know the item by its qualified name, so a class saved from a
    script or a notebook loads after it moves into a package. Items that share a name are told
    apart by their modules and their code.
    """
    if not callable(item) or (isinstance(item, type) and not issubclass(item, eqx.Module)):
        raise TypeError(f"`register` takes an Equinox module class or a function, not {item!r}.")
    if "<lambda>" in item.__qualname__:
        raise TypeError("A lambda has no name to be saved under. Define it with `def`.")
    namesakes, origin = _registered.setdefault(name_of(item), {}), _origin(item)
    namesakes.pop(origin, None)
    namesakes[origin] = item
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


def origin_of(item: Any) -> list[str] | None:
    """What tells a user's item from others of its name."""
    is_known = name_of(item).startswith(("gxflow.", "jax.", "equinox.", "diffrax."))
    return None if is_known else list(_origin(item))


def _origin(item: Any) -> tuple[str, str]:
    """The item's module, and a digest of its code and of the plain values that this encloses."""
    parts = []
    methods = [getattr(item, name, None) for name in vars(item)] if isinstance(item, type) else []
    for function in methods or [item]:
        if inspect.isfunction(function):
            code = function.__code__
            values = list(code.co_consts)
            for cell in function.__closure__ or ():
                with contextlib.suppress(ValueError):  # a name that is not bound yet
                    values.append(cell.cell_contents)
            parts += [code.co_code, code.co_names]
            parts += [value for value in values if isinstance(value, int | float | str)]
    return getattr(item, "__module__", None) or "", f"{zlib.crc32(repr(parts).encode()):08x}"


def lookup(name: str, origin: list[str] | None = None) -> Any:
    """The item that was saved as `name`, or None."""
    if name not in _registered and name.startswith("gxflow."):
        _import_own(name)
    if name not in _registered:
        return _library().get(name)
    module, digest = origin or ("", "")
    namesakes = _registered[name]
    best = max(reversed(namesakes), key=lambda known: (known[0] == module, known[1] == digest))
    if best[0] == module or best[1] == digest:
        return namesakes[best]
    if module != "__main__" and hasattr(sys.modules.get(module), name):
        # The original is still where it was, so a namesake elsewhere is not it.
        original = getattr(sys.modules[module], name)
        return original if original in namesakes.values() else None
    if len(modules := sorted({known[0] for known in namesakes})) > 1:
        raise ValueError(
            f"The file holds a `{name}`, and the modules {modules} each registered one. "
            "Pass `like=` a model, or the part of one, that holds the right one."
        )
    return namesakes[best]


def _import_own(name: str) -> None:
    """A class registers itself when its module loads, and gxflow loads few until they are used."""
    getattr(importlib.import_module("gxflow"), name.removeprefix("gxflow."), None)
    modules = _own_modules()
    while name not in _registered and (module := next(modules, None)):
        importlib.import_module(module)


def _own_modules() -> Iterator[str]:
    for folder in "nn", "spaces", "solvers", "models", "tables":  # the last needs pandas
        package = importlib.import_module(f"gxflow.{folder}")
        yield from (m.name for m in pkgutil.walk_packages(package.__path__, f"gxflow.{folder}."))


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
