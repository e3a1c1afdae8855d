"""Files written in format version 1 must open, and mean the same, in every later release."""

import json
import shutil
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import gxflow as gx

FOLDER = Path(__file__).with_name("version_1")
POINTS = np.array([[0.3, 0.2, 7.0], [0.9, 1.5, 7.0]])
ROWS = pd.DataFrame(
    {"given": [0.5, -1.0], "kind": ["a", "b"], "x": [np.nan, 0.4], "y": [1.5, -0.5]}
)

ANSWERS = {
    "bounded": lambda flow: flow.log_prob(POINTS),
    "conditional": lambda flow: flow.log_prob(POINTS[:, :2], cond=POINTS[::-1, :2]),
    "images": lambda model: model.field(0.4, jnp.ones((8, 8)), 1)[0],
    "table": lambda table: table.log_prob(ROWS),
}


def train(folder, steps):
    return gx.Trainer(checkpoint_dir=folder, progress=False).train(
        jnp.zeros(2),
        lambda w, batch, key: jnp.mean((w - batch) ** 2),
        gx.Batches(POINTS[:, :2], 4),
        optax.adam(0.1),
        steps=steps,
        key=jax.random.key(0),
        average=0.5,
        validation=gx.Validation(lambda w: abs(w[0] - 0.2), every=2),
    )


@pytest.mark.parametrize("name", ANSWERS)
def test_a_model_gives_the_answers_that_it_gave_when_saved(name):
    saved = json.loads((FOLDER / "answers.json").read_text())[name]
    found = ANSWERS[name](gx.load(FOLDER / f"{name}.safetensors"))
    np.testing.assert_allclose(found, saved, atol=2e-3)


def test_a_checkpoint_resumes(tmp_path):
    shutil.copy(FOLDER / "step-0000000004.safetensors", tmp_path)
    resumed, unbroken = train(tmp_path, 10), train(None, 10)
    np.testing.assert_allclose(resumed.state.average, unbroken.state.average, rtol=1e-5)
    np.testing.assert_allclose(resumed.model, unbroken.model, rtol=1e-5)
    np.testing.assert_allclose(resumed.history["loss"], unbroken.history["loss"], rtol=1e-5)


@pytest.mark.parametrize(("name", "method"), [("flow", gx.FlowMatching()), ("flow_map", gx.IMM())])
def test_a_run_of_train_goes_on_with_its_data_model_and_optimiser(tmp_path, key, name, method):
    folder = shutil.copytree(FOLDER / f"{name}_run", tmp_path / "run")
    x = np.random.RandomState(0).normal(size=(400, 2))
    x[:, 1] += x[:, 0] ** 2
    net = gx.TimeDependentResNet(2, 32, 32, 1, times=method.times, key=key)
    options = {"key": key, "method": method, "net": net, "steps": 40, "batch_size": 32}
    with pytest.raises(gx.CheckpointMismatchError, match="data"):
        gx.train(x[::-1], checkpoint_dir=folder, progress=False, **options)
    model = gx.train(x, checkpoint_dir=folder, progress=False, **options)
    # What the unbroken run gave. A flow map's times now come from other keys.
    unbroken = json.loads((FOLDER / "finished_runs.json").read_text())[name]
    np.testing.assert_allclose(
        model.from_source(x[:3]), unbroken, rtol=1e-3, atol=0.1 * (method.times == 2)
    )
    assert eqx.tree_equal(gx.train(x, checkpoint_dir=folder, progress=False, **options), model)
