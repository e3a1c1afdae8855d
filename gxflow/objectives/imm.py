"""Inductive Moment Matching (Zhou, Ermon and Song 2025), in gxflow's time: 0 is noise."""

import abc
import contextlib
import dataclasses
import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from .._core import precision
from .._core.hardware import fusing_attention
from ..metrics.kernels import Kernel, LaplaceKernel, LogKernel, RBFKernel, check_groups, group_mmd
from ..models.flow_map import FlowMap
from ..models.parameterizations import EDMParameterization, EulerParameterization, Parameterization
from ..paths import ConditionalOptimalTransport, Path, on_manifold
from ..spaces.structured import Image
from .ends import Ends, draw_ends, encoded, has_independent_noise, whitened
from .guidance import guided_ends
from .method import Batch, FlowMapMethod, Loss
from .stable_targets import pooled_ends
from .times import MixedTimes, ShortJumps, TimeDistribution, central_times

_PAPER_START = 0.006
# Each gap is an Euler step, which shrinks an image's widest components the most. A jump no longer
# than the gap is plain flow matching.
_IMAGE_GAP = 0.003


class Decrement(eqx.Module):
    """The paper's mapping `r(s, t)`: the slightly later time from which the target jumps."""

    @abc.abstractmethod
    def __call__(self, path: Path, t: ArrayLike, t_to: ArrayLike) -> Array:
        """A time between `t` and `t_to`."""


class TimeDecrement(Decrement):
    """A constant `gap` in time, wide enough for a net that computes in bfloat16."""

    gap: float = 0.01

    def __call__(self, path: Path, t: ArrayLike, t_to: ArrayLike) -> Array:
        return jnp.minimum(jnp.add(t, self.gap), t_to)


class EtaDecrement(Decrement):
    """A constant decrement of `160 / 2^k` in the noise-to-signal ratio, as in the paper."""

    k: int = 12
    smallest_gap: float = 1e-4

    def __call__(self, path: Path, t: ArrayLike, t_to: ArrayLike) -> Array:
        later = path.time_of_eta(jnp.maximum(path.eta(t) - 160 / 2**self.k, 0))
        return jnp.minimum(jnp.maximum(later, jnp.add(t, self.smallest_gap)), t_to)


class Matching(eqx.Module):
    """A kernel, with the length and the weight that it has for each jump."""

    kernel: eqx.AbstractVar[Kernel]

    @abc.abstractmethod
    def scales(
        self, path: Path, t: Array, gap: Array, out: Array, size: int
    ) -> tuple[Array, Array]:
        """The length and the weight, for a jump that scales the net's `size` outputs by `out`."""


class SmoothMatching(Matching):
    """A wide Gaussian kernel. With no cusp at zero, it follows the mean and not the median."""

    kernel: Kernel = eqx.field(default_factory=RBFKernel)

    def scales(
        self, path: Path, t: Array, gap: Array, out: Array, size: int
    ) -> tuple[Array, Array]:
        return out * math.sqrt(size), out / gap


class RobustMatching(Matching):
    """A logarithmic kernel, under which the few huge errors of an image net cannot dominate."""

    kernel: Kernel = eqx.field(default_factory=lambda: LogKernel(bandwidth=0.1))

    def scales(
        self, path: Path, t: Array, gap: Array, out: Array, size: int
    ) -> tuple[Array, Array]:
        return gap * math.sqrt(size), gap / out


class PaperMatching(Matching):
    """The paper's Laplace kernel of length `size * out`, and its weight `w(t)`."""

    a: int = 1
    b: float = 4.0
    kernel: Kernel = eqx.field(default_factory=LaplaceKernel)

    def weight(self, path: Path, t: ArrayLike) -> Array:
        """`sigmoid(b - l) l' alpha^a / (2 (alpha^2 + sigma^2))` with `l = 2 log(alpha / sigma)`."""
        at = path.coefficients(t)
        damping = at.sigma**2 + math.exp(-self.b) * at.alpha**2
        return at.sigma * at.determinant * at.alpha ** (self.a - 1) / (damping * at.variance)

    def scales(
        self, path: Path, t: Array, gap: Array, out: Array, size: int
    ) -> tuple[Array, Array]:
        return out * size, self.weight(path, t)


class IMM(FlowMapMethod):
    """Trains a `FlowMap` so that jumps from `t` and from a slightly later time agree in law.

    The loss is the MMD between the two sets of landing points, within groups that share their
    times. The defaults differ from the paper's, which give small modes too little weight;
    `IMM.paper()` has its exact settings.

    Attributes:
        group_size: The samples that share their times. It must divide the batch size.
        decrement: Chooses the later time. By default `TimeDecrement()`, with a gap of 0.003 for an
            image net of ours that computes in float32.
        matching: The kernel and weighting. By default `SmoothMatching()`, or for images
            `RobustMatching()`.
        path: For `train`, the new model's path.
        parameterization: For `train`, the new model's parameterisation.
        start: For `train`, the new model's earliest time.
        central: The share of time pairs drawn near the middle of the path and not uniformly.
            By default 0. For images it is 0.85, beside some very short jumps.
        pool: Average each path's end over the batch, as in `FlowMatching`.
        time_distribution: Where the pairs of times come from, in place of `central`.
        guidance: A scale of classifier-free guidance to train in, which then costs no second pass.
        end: The latest time that training draws.
        exact_target: Whether the target's pass sees undropped conditions and runs in float32.

    Example:
        ```python
        x = gx.datasets.moons(jax.random.key(0), 2000)
        fast = gx.train(x, key=jax.random.key(1), method=gx.IMM(), steps=200)
        samples = fast.sample(jax.random.key(2), 100, steps=2)
        ```
    """

    group_size: int = 4
    decrement: Decrement | None = None
    matching: Matching | None = None
    path: Path | None = None
    parameterization: Parameterization | None = None
    start: float = 0.0
    central: float | None = None
    pool: bool = True
    time_distribution: TimeDistribution | None = None
    guidance: float = 1.0
    end: float = 1.0
    exact_target: bool = False
    image_times = MixedTimes(central_times(0.85), ShortJumps(_IMAGE_GAP), 0.15)

    @staticmethod
    def paper(path: Path | None = None, *, k: int = 12, a: int = 1, b: float = 4.0) -> "IMM":
        """The published objective: Euler's parameterisation on the straight path, or EDM's."""
        return IMM(
            decrement=EtaDecrement(k),
            matching=PaperMatching(a=a, b=b),
            path=path,
            parameterization=EulerParameterization() if path is None else EDMParameterization(),
            start=_PAPER_START,
            central=0.0,
            pool=False,
            exact_target=True,
        )

    @staticmethod
    def cifar10() -> "IMM":
        """The paper's settings for CIFAR-10, whose net is `UNet` with its defaults."""
        return dataclasses.replace(
            IMM.paper(ConditionalOptimalTransport(), k=15), end=1 - _PAPER_START
        )

    @staticmethod
    def imagenet() -> "IMM":
        """The paper's settings for ImageNet's latents, whose net is `Transformer.dit`."""
        return IMM.paper(a=2)

    def __call__(self, model: FlowMap, batch: Batch, key: PRNGKeyArray) -> Loss:
        self.check(model)
        ends_key, time_key = jax.random.split(key)
        ends = whitened(model, draw_ends(model, batch, ends_key))[0]
        check_groups(len(ends.x1), self.group_size)
        groups = len(ends.x1) // self.group_size
        t, t_to = self.jumps(time_key, groups, model)
        pool = self.pool and has_independent_noise(model, batch)
        return self.at_times(model, ends, t, t_to, pool=pool), {}

    def at_times(
        self, model: FlowMap, ends: Ends, t: Array, t_to: Array, *, pool: bool = False
    ) -> Array:
        """The loss for given times, one pair for each group. A jump of no length adds nothing."""
        field, manifold, size = model.field, model.manifold, math.prod(model.shape)
        decrement, matching = self._choices(model)
        path, later = on_manifold(model.path, manifold), decrement(model.path, t, t_to)
        each_t, each_later, each_to = (jnp.repeat(v, self.group_size) for v in (t, later, t_to))
        xt = path.sample(each_t, ends.x0, ends.x1)
        ends = pooled_ends(path, manifold, each_t, ends) if pool else ends
        ends = guided_ends(model, self.guidance, each_t, xt, ends)
        # The DDIM step from xt towards x1, without its division by sigma.
        x_later = path.sample(each_later, ends.x0, ends.x1)
        codes = encoded(model, ends)  # with the keys, so both passes share their dropout
        whole = encoded(model, ends._replace(cond=ends.whole_cond)) if self.exact_target else codes
        with fusing_attention():
            landed = jax.vmap(field.jump)(each_t, xt, codes, each_to)
            with precision.full() if self.exact_target else contextlib.nullcontext():
                target = jax.vmap(field.jump)(each_later, x_later, whole, each_to)
        target = jax.lax.stop_gradient(codes.masked(target, landed))

        moves = later > t
        out = jnp.abs(field.parameterization.coefficients(path, t, t_to)[1])
        gap, out = (jnp.where(moves, jnp.maximum(v, 1e-7), 1) for v in (later - t, out))
        length, weight = matching.scales(path, t, gap, out, size)
        a, b = (manifold.embed(v).reshape(len(t), self.group_size, -1) for v in (landed, target))
        a, b = a / length[:, None, None], b / length[:, None, None]
        return jnp.mean(jnp.where(moves, weight, 0) * group_mmd(a, b, matching.kernel))

    def _choices(self, model: FlowMap) -> tuple[Decrement, Matching]:
        if not isinstance(model.space, Image):
            return self.decrement or TimeDecrement(), self.matching or SmoothMatching()
        is_precise = getattr(model.field.net, "compute_dtype", "unknown") is None
        default = TimeDecrement(_IMAGE_GAP) if is_precise else TimeDecrement()
        return self.decrement or default, self.matching or RobustMatching()
