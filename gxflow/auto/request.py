"""What the caller of `train` says of the data, and the problem that this makes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jaxtyping import PRNGKeyArray

from .._core.checks import refuse
from .._core.frames import is_frame, without_frames
from ..models.joint import JointFlow
from ..objectives.flow_matching import FlowMatching
from ..objectives.joint import DiscreteFlowMatching, Joint
from ..objectives.method import Method
from ..spaces.inference import SpaceLike
from . import simulations
from .arrays import array_problem, continued_problem
from .problem import Problem


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """Arguments of `train`, and `finish`, which turns a trained model into what the user gets."""

    x: Any
    cond: Any
    method: Method
    model: Any
    space: SpaceLike
    cond_space: SpaceLike
    bounds: Any
    weights: Any
    source: Any
    embedding: Callable | None
    label_dropout: float | None
    given: Sequence
    drop: Sequence
    finish: Callable[[Any], Any] = lambda model: model

    def settled(self) -> "Request":
        """With a frame of parameters as a dict, and the method that the data or the model needs."""
        if not is_frame(self.x):
            is_joint = isinstance(self.model, JointFlow) and self.model.is_joint
            stays_joint = is_joint and self.method == FlowMatching()
            return dataclasses.replace(self, method=Joint()) if stays_joint else self
        from . import frames  # pandas is optional

        if self.cond is None:
            return dataclasses.replace(self, method=frames.table_method(self.method))
        columns = {"space": self.space, "bounds": self.bounds, "drop": self.drop}
        x, space, weights, finish = frames.as_parameters(
            self.x, self.model, self.weights, **columns
        )
        changes = {"x": x, "space": space, "weights": weights, "bounds": None, "drop": ()}
        model = without_frames(self.model)
        return dataclasses.replace(self, **changes, model=model, finish=finish).settled()

    def without_failed(self) -> "Request":
        if is_frame(self.x) or hasattr(self.source, "__len__"):
            raise ValueError("`drop_failed` does not apply to a table or to source rows.")
        space = getattr(self.model, "cond_space", self.cond_space)
        x, cond, weights = simulations.without_failed(self.x, self.cond, self.weights, space)
        return dataclasses.replace(self, x=x, cond=cond, weights=weights)

    def problem(self, key: PRNGKeyArray, *, summarises: bool) -> tuple[Problem, Any]:
        """With the flow to train further, if there is one."""
        design: dict = {"embedding": self.embedding, "label_dropout": self.label_dropout}
        design |= {"space": self.space, "cond_space": self.cond_space}
        columns: dict = {"given": self.given, "drop": self.drop}
        if self.model is not None:
            refuse("a trained `model`", bounds=self.bounds, **design)
        if self.model is not None or not is_frame(self.x):
            refuse(
                "arrays or a trained `model`", **{k: list(v) or None for k, v in columns.items()}
            )
        if is_frame(self.x):
            from . import frames

            refuse("a table", source=self.source, **design)
            if self.model is not None:
                return frames.continued_frame_problem(self.x, self.weights, self.model)
            return frames.frame_problem(self.x, self.weights, bounds=self.bounds, **columns), None
        data = self.x, self.cond, self.source, self.weights, self.method
        if self.model is None:
            problem = array_problem(*data, key, bounds=self.bounds, summarises=summarises, **design)
        else:
            problem = continued_problem(*data, self.model)
        return dataclasses.replace(problem, finish=self.finish), self.model


def for_variables(method: Method, problem: Problem) -> Method:
    """The method itself, unless the samples have categories and it cannot learn them."""
    if isinstance(method, Joint) or not len(problem.variables.discrete):
        return method
    if method != FlowMatching():
        raise ValueError(
            f"This {type(method).__name__} cannot learn categories. Leave out `method`, or pass "
            "gx.Joint(); for few steps, pass `steps` to `sample`."
        )
    return DiscreteFlowMatching()
