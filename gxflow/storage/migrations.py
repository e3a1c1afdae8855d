"""Upgrading older files as they are read, so that all other code knows one format.

A field that a class gains needs no step here if it has a default. Anything else, such as a
renamed class, field or array, needs a new `FORMAT_VERSION` and a step in `_STEPS`.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

FORMAT_VERSION = 2

Header = dict[str, Any]
Arrays = dict[str, np.ndarray]
Fields = dict[str, Any]

_MOMENTS = {
    r"\[0\]\.inner_states\['adam'\]\.inner_state\[0\]\.mu": "momentum",
    r"\[0\]\.inner_states\['adam'\]\.inner_state\[0\]\.nu": "variance",
    r"\[0\]\.inner_states\['muon'\].*\.inner_state\[0\]\.mu": "momentum",
    r"\[1\]\.count$": "count",
}


def upgrade(version: int, header: Header, arrays: Arrays) -> tuple[Header, Arrays]:
    for step in _STEPS[version - 1 :]:
        header, arrays = step(header, arrays)
    return header, arrays


def _from_version_1(header: Header, arrays: Arrays) -> tuple[Header, Arrays]:
    header = _map_modules(_map_modules(header, _without_solver_defaults), _with_space)
    header = _renamed(
        header,
        {
            "gxflow.Table": "gxflow.FrequencyTable",
            "gxflow.DistilledDensity": "gxflow.OnePassDensity",
        },
    )
    if header["kind"] != "checkpoint":
        return header, arrays
    identity = header["identity"]
    del header["probe"], identity["accumulate"]
    if "contents" in identity["data"]:
        identity["data"]["contents"] = {"checksum": identity["data"]["contents"]}
    if "plan" not in identity["settings"]:
        return header, arrays
    identity["model"]["fields"].pop("divergence", None)  # its default has changed for images
    # The run is one of `train`'s, and must go on with the choices that it began with.
    identity["settings"]["plan"] |= {"version": 1, "steps": identity["settings"].pop("steps")}
    identity["settings"]["plan"] |= {"weight_decay": 0.0, "expansion": 2, "image_net": "mixer"}
    state = [name for name in arrays if name.startswith("optimizer/")]
    if any(name.endswith("['muon'].inner_state[0].ns_coeffs") for name in state):
        del identity["optimiser state"]
        for name in state:
            array = arrays.pop(name)
            for old, new in _MOMENTS.items():
                if match := re.match(f"optimizer/{old}", name):
                    arrays[f"optimizer/{new}{name[match.end() :]}"] = array
    return header, arrays


def _without_solver_defaults(name: str, fields: Fields) -> Fields:
    if name.startswith("diffrax.") or name == "gxflow.CashKarp":
        return {key: value for key, value in fields.items() if value is not None}
    return fields


def _with_space(name: str, fields: Fields) -> Fields:
    """Version 1 had flat spaces alone, and took samples of these shapes for images."""
    if name not in ("gxflow.ContinuousNormalizingFlow", "gxflow.FlowMap"):
        return fields
    shape = fields["shape"]["tuple"]
    is_grey = len(shape) == 2 and min(shape) >= max(8, max(shape) / 3)
    is_colour = len(shape) == 3 and shape[2] <= 4 and min(shape[:2]) >= 8
    real = {"class": "gxflow.Real", "fields": {"low": None, "high": None}}
    image = {"class": "gxflow.Image", "fields": {"element": real}}
    return fields | {"space": image if is_grey or is_colour else real}


def _renamed(node: Any, names: dict[str, str]) -> Any:
    """A description with its classes under their new names."""
    if isinstance(node, list):
        return [_renamed(item, names) for item in node]
    if not isinstance(node, dict):
        return node
    return {
        k: names.get(v, v) if k == "class" and isinstance(v, str) else _renamed(v, names)
        for k, v in node.items()
    }


def _map_modules(node: Any, change: Callable[[str, Fields], Fields]) -> Any:
    """A description with `change(class name, fields)` in place of each module's fields."""
    if isinstance(node, list):
        return [_map_modules(item, change) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: _map_modules(item, change) for key, item in node.items()}
    is_module = node.keys() >= {"class", "fields"}
    return node | {"fields": change(node["class"], node["fields"])} if is_module else node


_STEPS = [_from_version_1]
