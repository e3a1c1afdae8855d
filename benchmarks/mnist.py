"""Class-conditional MNIST with IMM's defaults, scored in a fixed classifier's features."""

import runpy

import jax
import numpy as np

import gxflow as gx

from .measure import Row, timed, warm


def run(options):
    key, path = jax.random.key(0), options.data / "mnist.npz"
    score = runpy.run_path(str(options.judge))["score"]
    model, seconds = timed(
        gx.train, *gx.datasets.mnist(path), key=key, method=gx.IMM(), progress=False
    )
    labels = np.arange(10_000) % 10
    for steps, guidance in (1, 1), (2, 1), (4, 1), (2, 1.2):
        samples = model.sample(key, cond=labels, steps=steps, guidance=guidance)
        result = score(np.asarray(samples), labels)
        yield Row(
            f"IMM, {steps}-step samples" + f", guidance {guidance}" * (guidance > 1),
            seconds,
            f"distance {result['frechet']}; labels {result['accuracy']:.1%}",
        )
    flow = model.to_flow()
    ode = warm(flow.sample, key, cond=labels[:256])[1]
    yield Row(
        "two steps, 256 images",
        warm(model.sample, key, cond=labels[:256])[1],
        "",
        "its own ODE",
        ode,
    )
    images, labels = (a[:128] for a in gx.datasets.mnist(path, "test"))
    bits, seconds = timed(flow.bits_per_dim, images, cond=labels, key=key)
    yield Row("bits_per_dim, 128 images", seconds, f"{bits.mean():.2f} bits")
