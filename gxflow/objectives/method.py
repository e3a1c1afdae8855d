"""What `train` needs to know about an objective."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.checks import Shape
from ..distributions import ProbabilityDistribution
from ..models.base import GenerativeModel
from ..models.cnf import ContinuousNormalizingFlow
from ..models.fields import EDMParameterization, NetField, Parameterization
from ..models.flow_map import FlowMap
from ..paths import ConditionalOptimalTransport, Path
from ..solvers.divergence import default_divergence
from ..spaces.transforms import Transform

Batch = dict[str, Any]
Loss = tuple[Float[Array, ""], dict[str, Float[Array, ""]]]


class Parts(NamedTuple):
    """The pieces of a model that depend on the data, for a method to put together."""

    net: Any
    encoder: Callable[[Array], Array | None] | None
    active: Callable[[Any], Array] | None
    shape: Shape
    cond_shape: Shape | None
    classes: int | None
    label_dropout: float
    source: ProbabilityDistribution | None
    transform: Transform

    def flow(
        self, path: Path | None, parameterization: Parameterization | None, *, has_score: bool
    ) -> ContinuousNormalizingFlow:
        field = self._field(path, parameterization, times=1)
        return ContinuousNormalizingFlow(
            field,
            path=field.path if has_score else None,
            divergence=default_divergence(self.shape, self.transform),
            **self._declaration(),
        )

    def flow_map(
        self, path: Path | None, parameterization: Parameterization | None, start: float = 0.0
    ) -> FlowMap:
        return FlowMap(self._field(path, parameterization, 2), start=start, **self._declaration())

    def _field(self, path: Path | None, form: Parameterization | None, times: int) -> NetField:
        path, form = path or ConditionalOptimalTransport(), form or EDMParameterization()
        return NetField(self.net, path, form, times, self.encoder, self.active)

    def _declaration(self) -> dict[str, Any]:
        return {k: v for k, v in self._asdict().items() if k not in ("net", "encoder", "active")}


class Method(eqx.Module):
    """An objective that also says which model `train` should build for it."""

    #: How many times its net takes.
    times: ClassVar[int] = 1
    #: Roughly what a step costs, in steps of flow matching. Default run lengths divide by it.
    cost = 1
    #: Whether distances between samples matter, so that all columns must share one scale.
    needs_distances = False
    #: Whether it reads given source samples from `batch["x0"]`.
    needs_pairs = False
    #: What the batch size must be a multiple of.
    group_size = 1
    #: The share of labels that it drops by default, so that the model can be guided.
    label_dropout = 0.1

    @abc.abstractmethod
    def __call__(self, model: Any, batch: Batch, key: PRNGKeyArray) -> Loss:
        """The loss on `batch["x"]` and `batch["cond"]`, which are in the user's units."""

    def build(self, parts: Parts) -> GenerativeModel:
        """A new model for this objective to train."""
        return parts.flow(None, None, has_score=False)

    def adopt(self, model: GenerativeModel) -> GenerativeModel:
        """A trained model, made ready for this objective to train further."""
        return model


class FlowMapMethod(Method):
    """An objective that trains a `FlowMap`, on the model's own path."""

    path: eqx.AbstractVar[Path | None]
    parameterization: eqx.AbstractVar[Parameterization | None]
    times = 2
    start = 0.0

    def build(self, parts: Parts) -> FlowMap:
        return parts.flow_map(self.path, self.parameterization, self.start)

    def check(self, model: Any) -> None:
        name = type(self).__name__
        if not isinstance(model, FlowMap):
            raise TypeError(f"{name} trains a FlowMap, not a {type(model).__name__}.")
        if self.path is not None and self.path != model.path:
            raise ValueError(f"{name} has another path than the model. Give the path to one only.")
