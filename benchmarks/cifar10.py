"""The CIFAR-10 recipe of Inductive Moment Matching. Running it again resumes it.

    python -m benchmarks.cifar10 runs/cifar10 [--data cifar-10-binary.tar.gz] [--toy]

It writes 50,000 samples for one and for two steps, to be scored with an Inception net.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gxflow as gx

STEPS, BATCH, PARTS, SAMPLES, EMA = 400_000, 4096, 16, 50_000, 0.9999


def recipe(images, key, toy=False):
    """The arguments of `Trainer.train`, all but the key."""
    sizes = {"width": 8, "blocks": 1, "multipliers": (1, 1), "attention": 0} if toy else {}
    net = gx.UNet(
        images.shape[1:], times=2, dropout=0.2, compute_dtype=jnp.bfloat16, key=key, **sizes
    )
    method = gx.IMM.cifar10()
    # The paper takes pixels to [-1, 1], and their spread there to be 0.5.
    transform = gx.Chain([gx.Pixels(), gx.Standardize(127.5, 127.5 * 0.5)])
    model = method.build(gx.Parts(gx.Image(), images.shape[1:], transform, net=net))
    return {
        "model": model,
        "objective": gx.Flipped(method),
        "data": gx.Batches({"x": images}, 8 if toy else BATCH, on_device=True),
        "optimizer": optax.radam(1e-4),
        "steps": 4 if toy else STEPS,
        "average": EMA,
        "accumulate": 2 if toy else PARTS,
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for checkpoints and samples")
    parser.add_argument("--data", type=Path, help="a local copy; by default it is downloaded")
    parser.add_argument("--toy", action="store_true", help="a tiny net and run, to test the script")
    options = parser.parse_args(arguments)
    net_key, train_key, sample_key = jax.random.split(jax.random.key(0), 3)
    run = recipe(gx.datasets.cifar10(options.data)[0], net_key, options.toy)
    result = gx.Trainer(checkpoint_dir=options.folder).train(**run, key=train_key)
    for steps in (1, 2):
        count = 4 if options.toy else SAMPLES
        x = result.model.sample(sample_key, count, steps=steps, grid=gx.EtaGrid())
        np.save(options.folder / f"samples-{steps}.npy", x)
    return result


if __name__ == "__main__":
    main()
