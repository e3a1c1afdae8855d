"""Kills a run 20 times: killer.py FOLDER. It forks each attempt before JAX starts a thread."""

import os
import random
import signal
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gxflow as gx

for name in ("Trainer", "Batches", "save"):
    getattr(gx, name)  # import once, not in each attempt
root = Path(sys.argv[1])
jax.config.update("jax_compilation_cache_dir", str(root / "cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def start(folder):
    if pid := os.fork():
        return pid

    def objective(w, batch, key):
        return jnp.mean((jnp.tanh(batch @ w) - jax.random.normal(key, (64,))) ** 2)

    result = gx.Trainer(checkpoint_dir=folder, checkpoint_every=3, progress=False).train(
        jnp.ones((64, 64)) / 64,
        objective,
        gx.Batches(np.eye(64, dtype="float32"), 8),
        optax.adam(0.01),
        steps=900,
        key=jax.random.key(0),
        average=0.9,
        validation=gx.Validation(lambda w: abs(np.asarray(w).sum() - 30), every=7),
    )
    gx.save(
        folder / "result.safetensors", [result.model, jax.tree.leaves(result.state), result.history]
    )
    os._exit(0)


os.waitpid(start(root / "calm"), 0)
random.seed(0)
folder, torn = root / "killed", 0
for attempt in range(20):
    before, pid = set(folder.glob("step-*")), start(folder)
    while not set(folder.glob("step-*")) - before:
        assert not os.waitpid(pid, os.WNOHANG)[0]
        time.sleep(0.001)
    time.sleep(random.uniform(0, 0.01))
    while attempt % 2 and not list(folder.glob(".*.partial")):
        pass
    os.kill(pid, signal.SIGKILL)
    assert os.waitpid(pid, 0)[1] == signal.SIGKILL
    torn += bool(list(folder.glob(".*.partial")))
os.waitpid(start(folder), 0)
print(torn)
