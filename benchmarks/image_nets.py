"""One flow-matching step of a UNet and of a DiT, beside the same nets under `torch.compile`."""

import jax
import numpy as np
import optax
import torch
from torch import nn
from torch.nn import functional as F

import gxflow as gx

from .measure import Row, warm
from .peers import DEVICE, descend, tensor

SHAPE, ON_GPU = (32, 32, 3), DEVICE == "cuda"
BATCH, WIDTH = (128, 128) if ON_GPU else (16, 32)
STEPS = 4


class Attention(nn.Module):
    def __init__(self, ours):
        super().__init__()
        self.project, self.merge, self.heads = linear(ours.project), linear(ours.merge), ours.heads

    def forward(self, h):
        parts = self.project(h).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.merge(F.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2))


def linear(ours):
    return nn.Linear(*ours.weight.shape)


def convolution(ours):
    return nn.Conv2d(len(ours.weight) // 9, len(ours.bias), 3, padding=1)


def group_norm(ours):
    channels = len(ours.scale)
    return nn.GroupNorm(int(np.gcd.reduce([channels, 32, channels // 4])), channels)


class Context(nn.Sequential):
    def __init__(self, ours):
        super().__init__(linear(ours.time), nn.SiLU(), linear(ours.hidden), nn.SiLU())

    def forward(self, t):
        rates = torch.linspace(0.5, 30, self[0].in_features, device=t.device)
        return super().forward(torch.sin(t[:, None] * rates))


class UNetBlock(nn.Module):
    def __init__(self, ours):
        super().__init__()
        self.norms, self.zoom = nn.ModuleList(map(group_norm, ours.norms)), ours.zoom
        self.up, self.down = convolution(ours.up), convolution(ours.down)
        self.modulation = linear(ours.modulation)
        self.skip = nn.Conv2d(*ours.skip.weight.shape, 1) if ours.skip else nn.Identity()
        self.attention = ours.attention and Attention(ours.attention)

    def zoomed(self, x):
        if self.zoom < 1:
            return F.avg_pool2d(x, 2)
        return F.interpolate(x, scale_factor=2.0) if self.zoom > 1 else x

    def forward(self, x, context):
        h = (
            self.up(self.zoomed(F.silu(self.norms[0](x))))
            + self.modulation(context)[..., None, None]
        )
        x = (self.skip(self.zoomed(x)) + self.down(F.silu(self.norms[1](h)))) * 0.5**0.5
        if self.attention is None:
            return x
        return (x + self.attention(self.norms[2](x).flatten(2).mT).mT.reshape(x.shape)) * 0.5**0.5


class UNet(nn.Module):
    """Both twins take their layers' sizes from gxflow's net."""

    def __init__(self, ours):
        super().__init__()
        self.context, self.first = Context(ours.conditioning.context), convolution(ours.first)
        parts = ours.descent, ours.middle, ours.ascent
        self.descent, self.middle, self.ascent = (nn.ModuleList(map(UNetBlock, p)) for p in parts)
        self.last = nn.Sequential(group_norm(ours.norm), nn.SiLU(), convolution(ours.last))

    def forward(self, t, x):
        context, skips = self.context(t), [self.first(x)]
        for block in self.descent:
            skips.append(block(skips[-1], context))
        h = self.middle[1](self.middle[0](skips[-1], context), context)
        for block in self.ascent:
            h = block(h if block.zoom > 1 else torch.cat([h, skips.pop()], 1), context)
        return self.last(h)


def modulated(h, scale, shift):
    return F.layer_norm(h, h.shape[-1:]) * (1 + scale) + shift


class DiTBlock(nn.Module):
    def __init__(self, ours):
        super().__init__()
        self.modulation, self.attention = linear(ours.modulation), Attention(ours.attention)
        self.mlp = nn.Sequential(linear(ours.up), nn.GELU("tanh"), linear(ours.down))

    def forward(self, h, context):
        parts = self.modulation(context)[:, None].chunk(6, -1)
        h = h + parts[2] * self.attention(modulated(h, *parts[:2]))
        return h + parts[5] * self.mlp(modulated(h, *parts[3:5]))


class DiT(nn.Module):
    def __init__(self, ours):
        super().__init__()
        self.context, self.patch = Context(ours.conditioning.context), ours.patch
        self.first, self.modulation, self.last = map(
            linear, (ours.first, ours.modulation, ours.last)
        )
        self.positions = nn.Parameter(torch.zeros(ours.positions.shape))
        self.blocks = nn.ModuleList(map(DiTBlock, ours.blocks))

    def forward(self, t, x):
        grid, context = F.pixel_unshuffle(x, self.patch), self.context(t)
        h = self.first(grid.flatten(2).mT) + self.positions
        for block in self.blocks:
            h = block(h, context)
        out = self.last(modulated(h, *self.modulation(context)[:, None].chunk(2, -1)))
        return F.pixel_shuffle(out.mT.reshape(grid.shape), self.patch)


def jax_step(net, x, key):
    learner = gx.Learner(gx.FlowMatching(pool=False), optax.adam(1e-4))
    states = [learner.init(gx.ContinuousNormalizingFlow(net, SHAPE), key=key)]

    @jax.jit
    def scan(state):  # as the Trainer takes its steps
        return jax.lax.fori_loop(0, STEPS, lambda _, s: learner.step(s, {"x": x})[0], state)

    def advance():
        states[0] = scan(states[0])
        return states[0]

    return advance


def torch_step(net, x):
    net, x = net.to(DEVICE, memory_format=torch.channels_last), tensor(x).permute(0, 3, 1, 2)
    optimizer, net = torch.optim.Adam(net.parameters(), 1e-4, fused=True), torch.compile(net)

    def advance():
        t, noise = torch.rand(BATCH, device=DEVICE), torch.randn_like(x)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU):
            velocity = net(t, torch.lerp(noise, x, t[:, None, None, None]))
        descend(optimizer, F.mse_loss(velocity.float(), x - noise))

    advance()  # compiles
    return lambda: [advance() for _ in range(STEPS)]


def run(options):
    key = jax.random.key(0)
    x = jax.random.normal(key, (BATCH, *SHAPE))
    shared = {"compute_dtype": "bfloat16" if ON_GPU else None, "key": key}
    for net, twin in (
        (gx.UNet(SHAPE, WIDTH, 1, multipliers=(1, 2, 2), **shared), UNet),
        (gx.Transformer(SHAPE, 6 * WIDTH, 4, patch=4, **shared), DiT),
    ):
        size = sum(leaf.size for leaf in jax.tree.leaves(net))
        ours, theirs = warm(jax_step(net, x, key))[1], warm(torch_step(twin(net), x))[1]
        case = f"{twin.__name__} of {size / 1e6:.1f} M, batch {BATCH}"
        yield Row(case, ours / STEPS, "", "PyTorch", theirs / STEPS)
