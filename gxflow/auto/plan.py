"""Default sizes and rates, from the data's size and the hardware."""

import dataclasses
import functools
import math

import numpy as np

from .._core.hardware import is_accelerated
from ..objectives.method import Method
from ..spaces.base import Space
from ..spaces.structured import Image, Set
from ..storage.migrations import FORMAT_VERSION
from .muon import Muon
from .problem import Problem

_SMALL_IMAGES = 5e7  # numbers in all, as in MNIST


@dataclasses.dataclass(frozen=True)
class Plan:
    """What `train` uses where the caller is silent. A checkpoint keeps it, so runs can move."""

    steps: int
    batch_size: int
    width: int
    blocks: int
    muon_rate: float
    adam_rate: float
    compute_dtype: str | None = None
    weight_decay: float = 0.0
    expansion: int = 2  # of a block's hidden layer over the width
    image_net: str = "mixer"
    version: int = FORMAT_VERSION  # of the file format, when the run began

    def with_sizes(self, steps: int | None, width: int | None = None) -> "Plan":
        return dataclasses.replace(
            self, steps=int(steps or self.steps), width=int(width or self.width)
        )

    def optimizer(self, steps: int, rate: float) -> Muon:
        """With its rates scaled by `rate`."""
        rates = rate * self.muon_rate, rate * self.adam_rate
        return Muon(*rates, steps, self.version == 1, rate * self.weight_decay)


def choose_plan(problem: Problem, method: Method) -> Plan:
    plan = _for_space(problem.parts.space, problem, method)
    if getattr(method, "secants", None) is not None:  # a student is made for the sake of its speed
        plan = dataclasses.replace(
            plan, expansion=1, steps=max(plan.steps, 2 * min(plan.steps, 4000))
        )
    groups = math.ceil(plan.batch_size / method.cost**0.25 / method.group_size)
    steps = max(round(plan.steps / method.cost**0.75), 50)
    return dataclasses.replace(plan, steps=steps, batch_size=groups * method.group_size)


@functools.singledispatch
def _for_space(space: Space, problem: Problem, method: Method) -> Plan:
    rows = problem.rows
    inputs = math.prod(problem.net_shape) + problem.cond_size
    width = 32 if inputs <= 3 else 64 if inputs <= 32 else 128 if inputs <= 256 else 256
    # Small data is fitted in few steps, and validation stops the run once it overfits.
    steps = min(60 * math.sqrt(rows), 4000 if inputs <= 3 else 12_000) * max(rows / 1e5, 1) ** 0.25
    if method.times == 2:
        steps = max(steps, min(3000, 4 * rows))
    if method.needs_distances:
        steps *= 0.6  # straight paths are learnt sooner
    batch_size = 256 if rows < 5000 or method.needs_distances else 512
    if is_accelerated() and rows >= 20_000 and not method.needs_distances:
        # A small net's step is bound by kernel launches, so depth costs and width does not.
        return Plan(rounded(steps), 4096, *((96, 2) if inputs <= 3 else (2 * width, 3)), 0.01, 0.01)
    if method.times == 1 and inputs <= 32 and rows >= 5000 and not is_accelerated():
        steps *= np.clip(rows / 2e4, 1, 5) ** 0.25 if inputs <= 3 else 1
        # For the same arithmetic, more and narrower blocks fit better, but take longer to compile.
        return Plan(rounded(steps), batch_size, width, 5, 0.01, 0.01, expansion=1)
    return Plan(rounded(steps), batch_size, width, 3, 0.01, 0.01)


@_for_space.register
def _(space: Image, problem: Problem, method: Method) -> Plan:
    rows, shape, told = problem.rows, problem.parts.shape, problem.read_directly
    longest = 15_000 if is_accelerated() else 8500  # on two cores, a quarter of an hour at most
    steps = min(60 * math.sqrt(rows), longest) * max(rows / 1e5, 1) ** 0.5
    channels = math.prod(shape[2:])
    net = "unet" if isinstance(told, Image) else "mixer" if told is None else "dit"
    if not is_accelerated():
        sizes = (32, 16, 1) if net == "unet" else (128, 64, 3)
        return Plan(rounded(steps), *sizes, 0.015 if net == "mixer" else 0.01, 0.003, image_net=net)
    numbers = rows * math.prod(shape)
    if net == "mixer" and numbers <= _SMALL_IMAGES:
        return Plan(rounded(steps / 2), 512, 192, 5, 0.005, 0.001, "bfloat16")
    # Photographs suit convolutions, and an autoencoder's latents a transformer.
    doublings = int(np.clip(math.log(numbers / _SMALL_IMAGES, 10), 0, 2))
    if net == "dit" or (net == "mixer" and channels > 3):
        width, blocks, net = 192 * 2**doublings, 12 if doublings else 6, "dit"
    else:
        width, blocks, net = 64 * 2 ** min(doublings, 1), 2 + doublings, "unet"
    batch_size = int(np.clip(2 ** round(math.log2(2**18 / math.prod(shape[:2]))), 16, 256))
    steps *= 2 * (1 + doublings)
    return Plan(rounded(steps), batch_size, width, blocks, 0.003, 0.0005, "bfloat16", image_net=net)


@_for_space.register
def _(space: Set, problem: Problem, method: Method) -> Plan:
    points, width = (2**15, 128) if is_accelerated() else (2**11, 48)  # in a batch
    batch_size = min(max(points // problem.parts.shape[0], 16), 256)
    return Plan(rounded(min(60 * math.sqrt(problem.rows), 8000)), batch_size, width, 3, 0.01, 0.01)


def rounded(steps: float) -> int:
    return 100 * max(round(steps / 100), 2)
