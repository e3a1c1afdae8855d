import subprocess
import sys

import jax
import numpy as np
import pytest

import gxflow as gx

CALLER = """
import pathlib, sys, jax, numpy as np
folder = pathlib.Path(sys.argv[1])
load = lambda name: jax.export.deserialize(bytearray((folder / name).read_bytes()))
results = {}
for n in (1, 7):
    keys, cond = jax.random.split(jax.random.PRNGKey(0), n), np.arange(n, dtype="int32") % 2
    x = results[f"x{n}"] = load("sampler").call(keys, cond)
    results[f"log_p{n}"] = load("log_prob").call(x, cond)
    results[f"fast{n}"] = load("fast").call(keys)
assert not {"gxflow", "diffrax", "equinox"} & set(sys.modules)
np.savez(folder / "results.npz", **results)
"""


@pytest.mark.slow
def test_exports_run_without_gxflow_at_any_batch_size(key, tmp_path):
    flow = gx.ContinuousNormalizingFlow(
        lambda t, x, cond: (cond + 1) * jax.numpy.tanh(x),
        (2,),
        classes=2,
        transform=gx.Standardize(5.0, 2.0),
    )
    fast = gx.FlowMap(gx.TimeDependentResNet(2, times=2, key=key), (2,))
    (tmp_path / "sampler").write_bytes(gx.export_sampler(flow).serialize())
    (tmp_path / "log_prob").write_bytes(gx.export_log_prob(flow).serialize())
    (tmp_path / "fast").write_bytes(gx.export_sampler(fast, steps=3).serialize())
    subprocess.run([sys.executable, "-c", CALLER, tmp_path], check=True)
    results = np.load(tmp_path / "results.npz")
    for n in (1, 7):
        keys, cond = jax.random.split(jax.random.PRNGKey(0), n), np.arange(n) % 2
        x = np.stack([flow.sample(k, cond=c) for k, c in zip(keys, cond, strict=True)])
        np.testing.assert_allclose(results[f"x{n}"], x, atol=1e-4)
        np.testing.assert_allclose(results[f"log_p{n}"], flow.log_prob(x, cond=cond), atol=1e-4)
        np.testing.assert_allclose(results[f"fast{n}"][0], fast.sample(keys[0], steps=3), atol=1e-5)
