"""Runs the manual's Python blocks and commands, the docstrings' examples and the notebooks."""

import re
import runpy
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest

import gxflow as gx

pytestmark = pytest.mark.examples

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```(python|sh)\n(.*?)^\1```", re.DOTALL | re.MULTILINE)
PRELUDE = "import equinox as eqx, jax, jax.numpy as jnp, optax, gxflow as gx\n"
# The manual shows full runs, which these defaults shorten.
SHORTENED = """
from functools import partial
import gxflow as gx
gx.train = partial(gx.train, steps=200)
gx.train_sampler = partial(gx.train_sampler, particles=1024, moves=4, steps=300)
gx.plot.globe = partial(gx.plot.globe, resolution=30)
gx.datasets.mnist = gx.datasets.digits
for name in ("distill", "distill_density", "reflow"):
    setattr(gx, name, partial(getattr(gx, name), n=5000, steps=200))
"""
PAGES = [
    path
    for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    if "```python" in path.read_text()
]


def script(path):
    """A page's blocks in order, with its commands as calls."""
    for _, language, code in BLOCK.findall(path.read_text()):
        if language == "python":
            yield textwrap.dedent(code)
        else:
            for line in re.findall(r"^gxflow (.*)", code, re.MULTILINE):
                yield "from gxflow.cli.main import main\n"
                yield f"assert main({shlex.split(line, comments=True)}) == 0\n"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))


def run(code):
    Path("example.py").write_text(code)
    return subprocess.run([sys.executable, "example.py"], check=False).returncode


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda path: path.name)
def test_page(page):
    assert run(SHORTENED + "".join(script(page))) == 0


def test_docstrings():
    blocks = [block for path in sorted(ROOT.glob("gxflow/**/*.py")) for block in script(path)]
    assert len(blocks) > 10
    assert run(PRELUDE + "".join(blocks)) == 0


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, monkeypatch):
    monkeypatch.setenv("GXFLOW_QUICK", "1")
    monkeypatch.delenv("MPLBACKEND")
    saved = nbformat.read(path, 4)
    fresh = nbclient.execute(nbformat.read(path, 4), timeout=600)
    assert pictures(fresh) == pictures(saved) > 0


def pictures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return sum("image/png" in output.get("data", {}) for output in outputs)


def test_the_cifar10_recipe_resumes_at_a_toy_size(monkeypatch):
    recipe = runpy.run_path(str(ROOT / "benchmarks" / "cifar10.py"))
    images = np.random.default_rng(0).integers(256, size=(16, 8, 8, 3), dtype=np.uint8)
    monkeypatch.setattr(gx.datasets, "cifar10", lambda path: (images, None))
    first, second = (recipe["main"](["run", "--toy"]) for _ in range(2))
    np.testing.assert_array_equal(first.history["loss"], second.history["loss"])
    assert np.load("run/samples-2.npy").shape == (4, 8, 8, 3)
