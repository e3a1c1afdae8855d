import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import gxflow as gx


def run(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def test_importing_and_help_do_not_load_jax():
    assert run("import sys, gxflow.cli.main; print('jax' in sys.modules)").stdout == "False\n"


def test_loading_every_name_makes_no_array_and_sets_no_option():
    code = """
import jax, diffrax, optax
before, arrays = dict(jax.config.values), len(jax.live_arrays())
import gxflow
[getattr(gxflow, name) for name in gxflow.__all__ if name != "NumPyroDistribution"]
print(before == dict(jax.config.values), len(jax.live_arrays()) - arrays)
"""
    assert run(code).stdout == "True 0\n"


def test_every_public_name_is_documented():
    names = set(gx.__all__) - (set() if find_spec("numpyro") else {"NumPyroDistribution"})
    assert [name for name in names if not getattr(gx, name).__doc__] == []


def test_a_new_process_finds_each_class_that_a_file_can_name():
    source = "".join(path.read_text() for path in Path(gx.__file__).parent.rglob("*.py"))
    names = re.findall(r"@register\nclass (\w+)", source)
    assert {"PiecewiseLinear", "Table", "Dense"} < set(names)
    private = [f"gxflow.{name}" for name in names if name not in gx.__all__]
    code = f"from gxflow.storage.registry import lookup; print(all(map(lookup, {private})))"
    assert run(code).stdout == "True\n"
