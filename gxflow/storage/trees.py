"""A pytree as named arrays and a JSON description of everything else."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from .._core.checks import is_key
from .files import DamagedFileError
from .registry import lookup, name_of, origin_of

_USE_64_BITS = "Enable 64 bits: jax.config.update('jax_enable_x64', True) or JAX_ENABLE_X64=1."


class UnregisteredError(ValueError):
    """A file names a class or function that `register` has not been given."""


@dataclasses.dataclass
class _Slot:
    name: str
    array: Any


def _name(path: tuple) -> str:
    return jax.tree_util.keystr(path).lstrip(".") or "value"


def leaves_of(tree: PyTree) -> dict[str, Any]:
    """The tree's arrays where they are, named by their paths."""
    return {
        _name(path): jax.random.key_data(leaf) if is_key(leaf) else leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
        if eqx.is_array(leaf)
    }


def arrays_of(tree: PyTree) -> dict[str, np.ndarray]:
    """The same, on the host."""
    return {name: np.asarray(leaf) for name, leaf in leaves_of(tree).items()}


def fill(like: PyTree, arrays: dict[str, np.ndarray]) -> PyTree:
    """`like`, with its arrays replaced by those of the same names, which are used up one by one."""
    expected = {name: array.shape for name, array in leaves_of(like).items()}
    found = {name: array.shape for name, array in arrays.items()}
    for name in sorted(expected.keys() | found.keys()):
        if expected.get(name) != found.get(name):
            raise ValueError(
                f"The shape of `{name}` is {found.get(name, 'missing')} in the file but "
                f"{expected.get(name, 'missing')} here. Build it as it was when it was saved."
            )

    def replace(path: tuple, leaf: Any) -> Any:
        return _restore(arrays.pop(_name(path)), _kind(leaf)) if eqx.is_array(leaf) else leaf

    is_rounded = _is_rounded(arrays)
    tree = jax.tree.map_with_path(replace, like)
    return _checked_resolution(tree) if is_rounded else tree


def describe(tree: PyTree, named: dict[str, list] | None = None) -> Any:
    """The tree as JSON values. Each class and function met is added to `named`."""
    named = {} if named is None else named

    def mention(kind: str, item: Any) -> dict[str, Any]:
        named.setdefault(name_of(item), []).append(item)
        origin = origin_of(item)
        return {kind: name_of(item)} | ({"origin": origin} if origin else {})

    def walk(node: Any) -> Any:
        if node is None or type(node) in (bool, int, float, str):
            return node
        if isinstance(node, np.generic):
            return node.item()
        if isinstance(node, _Slot):
            return {"array": node.name, "shape": list(node.array.shape), **_kind(node.array)}
        if isinstance(node, eqx.Module):
            fields = {name: walk(value) for name, value in _fields(node).items()}
            return {**mention("class", type(node)), "fields": fields}
        if type(node) is list:
            return [walk(item) for item in node]
        if type(node) is tuple:
            return {"tuple": [walk(item) for item in node]}
        if type(node) is dict:
            return {"dict": [[walk(key), walk(item)] for key, item in node.items()]}
        if isinstance(node, np.dtype):
            return {"dtype": node.name}
        if type(node) is functools.partial:
            return {"partial": walk([node.func, node.args, node.keywords])}
        return mention("function", node) if callable(node) else {"object": name_of(node)}

    def slot(path: tuple, leaf: Any) -> Any:
        return _Slot(_name(path), leaf) if eqx.is_array(leaf) else leaf

    return walk(jax.tree.map_with_path(slot, tree))


def _fields(module: eqx.Module) -> dict[str, Any]:
    """Of diffrax's fields, whose names it may change, only those that the user has set."""
    is_diffrax = any(base.__module__.startswith("diffrax.") for base in type(module).__mro__)
    return {
        field.name: getattr(module, field.name, None)
        for field in dataclasses.fields(module)
        if not (is_diffrax and getattr(module, field.name, None) is field.default)
    }


def rebuild(description: Any, arrays: dict[str, np.ndarray], extra: dict[str, Iterator]) -> PyTree:
    """The inverse of `describe`. A name is the next of its `extra` items, or a registered one."""

    restored: dict[str, Any] = {}

    def restore(name: str, node: dict[str, Any]) -> Any:
        if name not in arrays:
            raise DamagedFileError(f"The file lacks its array `{name}`. Restore it from a copy.")
        if name not in restored:  # however often a file names an array, it is held once
            restored[name] = _restore(arrays[name], node)
        if list(restored[name].shape) != node.get("shape"):
            raise DamagedFileError(
                f"The file declares the shape {node.get('shape')} for `{name}`, but holds "
                f"{list(restored[name].shape)}. Restore it from a copy."
            )
        return restored[name]

    def resolve(name: str, node: dict[str, Any]) -> Any:
        item = next(extra[name]) if name in extra else lookup(name, node.get("origin"))
        if item is None:
            raise UnregisteredError(
                f"The file holds a `{name}`, which gxflow does not know. Call `gx.register` on it "
                "before loading, or pass `like=` a model, or the part of one, that holds it."
            )
        return item

    def walk(node: Any) -> Any:
        match node:
            case list():
                return [walk(item) for item in node]
            case {"array": name}:
                return restore(name, node)
            case {"class": name, "fields": fields}:
                cls = resolve(name, node)
                return _instance(cls, {key: walk(item) for key, item in fields.items()})
            case {"tuple": items}:
                return tuple(walk(items))
            case {"dict": items}:
                return dict(walk(items))
            case {"dtype": name}:
                return jnp.dtype(name)
            case {"function": name}:
                return resolve(name, node)
            case {"partial": parts}:
                function, arguments, keywords = walk(parts)
                return functools.partial(function, *arguments, **keywords)
            case {"object": name}:
                raise UnregisteredError(
                    f"The file's model holds a `{name}`, which cannot be rebuilt from a file. "
                    "Pass `like=` a model of the same structure."
                )
        return node

    tree = walk(description)
    return _checked_resolution(tree) if _is_rounded(arrays) else tree


def _instance(cls: Any, fields: dict[str, Any]) -> eqx.Module:
    if not (isinstance(cls, type) and issubclass(cls, eqx.Module)):
        raise ValueError(f"The file uses `{name_of(cls)}` as a module class, which it is not.")
    for field in dataclasses.fields(cls):  # a field added since takes its default
        if field.name not in fields and field.default is not dataclasses.MISSING:
            fields[field.name] = field.default
        elif field.name not in fields and field.default_factory is not dataclasses.MISSING:
            fields[field.name] = field.default_factory()
    expected = {field.name for field in dataclasses.fields(cls)}
    if expected != fields.keys():
        raise ValueError(
            f"`{cls.__name__}` has changed since the file was written, in the fields "
            f"{sorted(expected ^ fields.keys())}. Give each new field a default, or load it with "
            "the definition that saved it."
        )
    # As when JAX unflattens a module: the fields are set without running __init__.
    instance = object.__new__(cls)
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance


def _is_rounded(arrays: dict[str, np.ndarray]) -> bool:
    return not jax.enable_x64.value and any(array.dtype == np.float64 for array in arrays.values())


def _checked_resolution(tree: PyTree) -> PyTree:
    """Refuse to round a model to float32 if that cannot resolve a scale beside its location."""
    for part in jax.tree.leaves(tree, lambda node: hasattr(node, "location_and_scale")):
        if hasattr(part, "location_and_scale"):
            location, scale = np.abs(np.broadcast_arrays(*part.location_and_scale()))
            if (lost := np.finfo(np.float32).eps * location > 1e-3 * scale).any():
                raise ValueError(
                    f"The model has a scale of {scale[lost][0]:.3g} around "
                    f"{location[lost][0]:.3g}, which float32 cannot resolve. {_USE_64_BITS}"
                )
    return tree


def _kind(array: Any) -> dict[str, Any]:
    if is_key(array):
        return {"key": str(jax.random.key_impl(array))}
    return {} if isinstance(array, jax.Array) else {"numpy": True}


def _restore(array: np.ndarray, kind: dict[str, Any]) -> Any:
    if "key" in kind:
        return jax.random.wrap_key_data(jax.device_put(array), impl=kind["key"])
    if "numpy" in kind:
        return array
    with np.errstate(over="ignore"):
        held = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if held.dtype != array.dtype:
        if not np.allclose(held, array, rtol=1e-6 * (held.dtype.kind == "f"), equal_nan=True):
            raise ValueError(f"The file holds numbers that {held.dtype} cannot. {_USE_64_BITS}")
        warnings.warn(f"The file's 64-bit arrays are rounded. {_USE_64_BITS}", RuntimeWarning, 1)
    return jax.device_put(held)
