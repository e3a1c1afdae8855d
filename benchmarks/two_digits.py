"""Mode weights on images: two digits mixed 3 to 1, without labels."""

import runpy

import jax
import numpy as np

import gxflow as gx

from .measure import Row, timed

COMMON, RARE = 0, 1


def run(options):
    key, embed = jax.random.key(0), runpy.run_path(str(options.judge))["embed"]
    images, labels = gx.datasets.mnist(options.data / "mnist.npz")
    x = np.concatenate([images[labels == COMMON][:5400], images[labels == RARE][:1800]])
    for method in (gx.IMM(), gx.MeanFlow()):
        model, seconds = timed(gx.train, x, key=key, method=method, progress=False)
        shares = []
        for steps in (1, 2, 8):
            samples = np.asarray(model.sample(key, 10_000, steps=steps))
            seen = embed(samples, options.judge.with_name("mnist_weights.npz"))[1]
            shares.append(f"{np.sum(seen == RARE) / np.isin(seen, (COMMON, RARE)).sum():.3f}")
        yield Row(type(method).__name__, seconds, f"rare share {' / '.join(shares)}")
