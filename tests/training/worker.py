"""A training run as its own process: worker.py FOLDER STEPS [PORT PROCESS]."""

import sys
import time

import jax
import numpy as np
import optax

import gxflow as gx

folder, steps, *cluster = sys.argv[1:]
if cluster:
    address = f"127.0.0.1:{cluster[0]}"
    jax.distributed.initialize(address, 2, int(cluster[1]), coordinator_bind_address=address)

key = jax.random.key(0)
x = np.random.default_rng(0).normal(size=(256, 2)).astype("float32") ** 3
model = gx.FlowMap(gx.TimeDependentResNet(2, 8, 8, 1, times=2, key=key), 2)
result = gx.Trainer(checkpoint_dir=folder, checkpoint_every=5, progress=False).train(
    model,
    gx.IMM(),
    gx.Batches({"x": x}, 24),  # four devices get a group and a half each
    optax.sgd(0.003, momentum=0.5),
    steps=int(steps),
    key=key,
    average=0.9,
    callbacks=[gx.Callback(lambda result: time.sleep(0.05), every=5)],
)
samples = gx.map_sharded(result.model.from_source, x[:13])
gx.save(f"{folder}/result.safetensors", {"model": result.model, "samples": samples})
