"""The plan of a run, and the model that it begins with."""

import functools
from collections.abc import Callable

from jaxtyping import PRNGKeyArray

from ..models.base import GenerativeModel
from ..nn.joint import JointNet
from ..objectives.joint import Joint
from ..objectives.method import Method
from . import joint, posteriors
from .head_start import fit_base
from .nets import default_net
from .plan import Plan, choose_plan
from .problem import Problem
from .resuming import SavedRun


def plan_for(problem: Problem, method: Method, is_posterior: bool) -> Plan:
    if is_posterior:
        return posteriors.plan_for(problem)
    is_joint = isinstance(method, Joint)
    return joint.plan_for(problem, method) if is_joint else choose_plan(problem, method)


def new_model(
    problem: Problem,
    method: Method,
    plan: Plan,
    saved: SavedRun | None,
    net: Callable | None,
    key: PRNGKeyArray,
) -> GenerativeModel:
    if isinstance(method, Joint):
        if not isinstance(net, JointNet | None):
            raise TypeError(
                "A joint model needs a `gx.JointNet`. "
                "To choose one of ours, pass gx.Joint(attention=...)."
            )
        net = joint.default_net(problem, method, plan, key) if net is None else net
    fit = joint.fit_start if isinstance(method, Joint) else fit_base
    parts = problem.parts._replace(fit_base=functools.partial(fit, problem))
    parts = parts if saved is None else saved.with_fits(parts)
    if net is None:
        shapes: dict = {"shape": problem.net_shape, "cond_shape": problem.net_cond_shape}
        shapes |= {"classes": parts.classes, "times": method.times}
        net = default_net(parts.space, plan, problem.read_directly, key=key, **shapes)
    return method.build(parts._replace(net=net))
