"""A training run as its own process: worker.py FOLDER STEPS [PORT PROCESS]."""

import os
import signal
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

if "SIGTERM_AT_START" in os.environ:
    signal.raise_signal(signal.SIGTERM)
layout = {}
if "SHARD_THE_STATE" in os.environ:
    layout = {"mesh": jax.make_mesh((jax.device_count(),), ("fsdp",))}
elif "LAST_DEVICE" in os.environ:
    layout = {"devices": jax.devices()[-1:]}

key = jax.random.key(0)
x = np.random.default_rng(0).normal(size=(256, 2)).astype("float32") ** 3
model = gx.FlowMap(gx.TimeDependentResNet(2, 8, 8, 1, times=2, key=key), 2)
result = gx.Trainer(checkpoint_dir=folder, checkpoint_every=5, progress=False, **layout).train(
    model,
    gx.IMM(),
    gx.Batches({"x": x}, 24),  # four devices get a group and a half each
    optax.sgd(0.003, momentum=0.5),
    steps=int(steps),
    key=key,
    average=0.9,
    callbacks=[gx.Callback(lambda result: time.sleep(0.05), every=5)],
)
for part in result.state.model, result.state.average, result.state.optimizer[0].trace:
    weight = part.field.net.blocks[0].up.weight
    if "mesh" in layout and not cluster:
        assert weight.addressable_data(0).size == weight.size // jax.device_count()
    if "devices" in layout:
        assert weight.devices() == set(layout["devices"])
samples = gx.map_sharded(result.model.from_source, x[:13])
gx.save(f"{folder}/result.safetensors", {"model": result.model, "samples": samples})
