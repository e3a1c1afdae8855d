"""One IMM training step on a wide MLP (24 million parameters, batch 512), beside PyTorch's best.

On a GPU both compute in bfloat16, and PyTorch's whole step is compiled and put in a CUDA graph.
"""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import gxflow as gx

from .measure import Row, warm

SIZES, BATCH, GROUP = (786, 4096, 4096, 784), 512, 8
ON_GPU = jax.default_backend() == "gpu"
STEPS = 200 if ON_GPU else 2


class WideMLP(eqx.Module):
    layers: list

    def __init__(self, key):
        pairs = zip(SIZES[:-1], SIZES[1:], jax.random.split(key, 3), strict=True)
        self.layers = [eqx.nn.Linear(a, b, key=k) for a, b, k in pairs]

    def __call__(self, t, x, cond, t_to):
        dtype = jnp.bfloat16 if ON_GPU else jnp.float32
        *hidden, last = jax.tree.map(lambda a: a.astype(dtype), self.layers)
        h = jnp.concatenate([x, jnp.stack([t, t_to])])
        for layer in hidden:
            h = jax.nn.mish(jax.nn.standardize(layer(h.astype(dtype)).astype(jnp.float32)))
        return last(h.astype(dtype))


def jax_steps(model, x, key):
    method = gx.IMM(group_size=GROUP, matching=gx.SmoothMatching(), pool=False)
    learner = gx.Learner(method, optax.adamw(1e-4))
    scan = jax.jit(
        lambda state: jax.lax.scan(lambda s, _: learner.step(s, {"x": x}), state, length=STEPS)[0]
    )
    state = learner.init(model, key=key)
    return lambda: scan(state)


def torch_steps(x):
    import torch
    from torch import nn

    from .peers import DEVICE, fastest_step, tensor

    hidden = [
        m
        for a, b in itertools.pairwise(SIZES[:3])
        for m in (nn.Linear(a, b), nn.LayerNorm(b), nn.Mish())
    ]
    net, x = nn.Sequential(*hidden, nn.Linear(*SIZES[2:])).to(DEVICE), tensor(x)
    optimizer = torch.optim.AdamW(net.parameters(), 1e-4, fused=True, capturable=ON_GPU)

    def loss():
        t, u = torch.rand(2, BATCH // GROUP, 1, device=DEVICE).repeat_interleave(GROUP, 1)
        to, noise = t + (1 - t) * u, torch.randn_like(x)

        def land(t):
            xt = t * x + (1 - t) * noise
            with torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU, cache_enabled=False):
                velocity = net(torch.cat([xt, t, to], 1))
            return (xt + (to - t) * velocity).reshape(-1, GROUP, 784)

        y = land(t)
        with torch.no_grad():
            z = land(torch.minimum(t + 0.01, to))
        yy, zz, yz = (
            torch.exp(-((a[:, None] - b[:, :, None]) ** 2).mean(-1))
            for a, b in ((y, y), (z, z), (y, z))
        )
        return (yy + zz - 2 * yz).mean()

    step = fastest_step(optimizer, loss)
    return lambda: [step() for _ in range(STEPS)]


def run(options):
    key = jax.random.key(0)
    x = jax.random.normal(key, (BATCH, 784))
    ours = warm(jax_steps(gx.FlowMap(WideMLP(key), 784), x, key))[1] / STEPS
    # Two forward passes and one backward, at two operations for each weight and row.
    operations = 4 * 2 * BATCH * np.dot(SIZES[:-1], SIZES[1:])
    square = jnp.ones((4096, 4096), jnp.bfloat16 if ON_GPU else jnp.float32)
    limit = 2 * 4096**3 / warm(jnp.matmul, square, square)[1]
    share = f"{operations / ours / limit:.0%} of a large product's rate"
    yield Row("a training step", ours, share, "PyTorch", warm(torch_steps(x))[1] / STEPS)
