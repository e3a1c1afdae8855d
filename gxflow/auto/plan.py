"""Default sizes and rates, from the data's size and the hardware."""

import dataclasses
import math
from typing import Any

from jaxtyping import PRNGKeyArray

from ..nn.mixer import PatchMixer, is_image
from ..nn.resnet import TimeDependentResNet
from ..objectives.method import Method
from ..storage.migrations import FORMAT_VERSION
from .problem import Problem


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
    version: int = FORMAT_VERSION  # of the file format, when the run began


def choose_plan(problem: Problem, method: Method, backend: str) -> Plan:
    choose = _for_images if is_image(problem.parts.shape) else _for_vectors
    plan = choose(problem, method, backend != "cpu")
    groups = math.ceil(plan.batch_size / method.cost**0.25 / method.group_size)
    steps = max(round(plan.steps / method.cost**0.75), 50)
    return dataclasses.replace(plan, steps=steps, batch_size=groups * method.group_size)


def _for_vectors(problem: Problem, method: Method, accelerated: bool) -> Plan:
    rows = problem.rows
    inputs = math.prod(problem.parts.shape) + problem.cond_size
    width = 32 if inputs <= 3 else 64 if inputs <= 32 else 128 if inputs <= 256 else 256
    # Small data is fitted in few steps, and validation stops the run once it overfits.
    steps = min(60 * math.sqrt(rows), 4000 if inputs <= 3 else 12_000) * max(rows / 1e5, 1) ** 0.25
    if method.times == 2:
        steps = max(steps, min(3000, 4 * rows))
    if method.needs_distances:
        steps *= 0.6  # straight paths are learnt sooner
    batch_size = 256 if rows < 5000 or method.needs_distances else 512
    if accelerated and rows >= 20_000 and not method.needs_distances:
        width, batch_size = 2 * width, 4096
    return Plan(_rounded(steps), batch_size, width, 3, 0.01, 0.01)


def _for_images(problem: Problem, method: Method, accelerated: bool) -> Plan:
    steps = min(60 * math.sqrt(problem.rows), 15_000)
    if accelerated:
        return Plan(_rounded(steps / 2), 512, 192, 5, 0.005, 0.001, "bfloat16")
    return Plan(_rounded(steps), 128, 64, 3, 0.01, 0.003)


def _rounded(steps: float) -> int:
    return 100 * max(round(steps / 100), 2)


def default_net(plan: Plan, problem: Problem, times: int, key: PRNGKeyArray) -> Any:
    shared: dict[str, Any] = {
        "shape": problem.parts.shape,
        "width": plan.width,
        "blocks": plan.blocks,
        "cond_shape": problem.net_cond_shape,
        "classes": problem.parts.classes,
        "times": times,
        "compute_dtype": plan.compute_dtype,
        "key": key,
    }
    if is_image(problem.parts.shape):
        return PatchMixer(**shared)
    return TimeDependentResNet(hidden=2 * plan.width, **shared)
