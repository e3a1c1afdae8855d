"""What `train` needs to know about an objective."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.checks import Shape
from ..distributions import ProbabilityDistribution
from ..models.base import GenerativeModel, replaced, solver_defaults
from ..models.cnf import ContinuousNormalizingFlow
from ..models.density_net import DensityNet
from ..models.fields import NetField, net_field
from ..models.flow_map import FlowMap
from ..models.joint import JointFlow
from ..models.joint_field import JointField
from ..models.parameterizations import EDMParameterization, Parameterization
from ..paths import ConditionalOptimalTransport, Path
from ..spaces.base import Space
from ..spaces.structured import Image
from ..spaces.transforms import Transform
from .times import TimeDistribution, Times, central_times

Batch = dict[str, Any]
Loss = tuple[Float[Array, ""], dict[str, Float[Array, ""]]]


class Parts(NamedTuple):
    """The pieces of a model that depend on the data, for a method to put together.

    `fit_base(times)` gives a classical fit for a net to correct, and is called only where one can
    be used. A `density_net` takes its place.
    """

    space: Space
    shape: Shape
    transform: Transform
    cond_shape: Shape | None = None
    classes: int | None = None
    label_dropout: float = 0.0
    source: ProbabilityDistribution | None = None
    net: Any = None
    encoder: Callable[[Array], Array | None] | None = None
    active: Callable[[Any], Array] | None = None
    fit_base: Callable[[int], Any] = lambda times: None
    density_net: DensityNet | None = None

    def flow(
        self, path: Path | None, parameterization: Parameterization | None, *, has_score: bool
    ) -> ContinuousNormalizingFlow:
        is_plain = has_score and not (path and path.diffusion)
        base = self.fit_base(1) if is_plain and self.density_net is None else None
        field = self._field(path, parameterization, times=1, base=base)
        return ContinuousNormalizingFlow(
            field,
            path=field.path if has_score else None,
            **solver_defaults(self.space, self.shape),
            **self._declaration(),
        )

    def flow_map(
        self,
        path: Path | None,
        parameterization: Parameterization | None,
        start: float = 0.0,
        *,
        has_score: bool = True,
    ) -> FlowMap:
        is_plain = (
            has_score and parameterization is None and self.source is self.density_net is None
        )
        base = self.fit_base(2) if is_plain else None
        field = self._field(path, parameterization, times=2, base=base)
        return FlowMap(field, start=start, has_score=has_score, **self._declaration())

    def joint_flow(self, *, is_joint: bool) -> JointFlow:
        if self.source is not None:
            raise ValueError(
                "Categories and joint models start from their own noise. Leave out `source`."
            )
        field = JointField(
            self.net,
            self.space.manifold,
            self.fit_base(1),
            self.shape,
            self.encoder,
            self.density_net,
        )
        divergence = solver_defaults(self.space, self.shape).get("divergence")
        return JointFlow(field, is_joint=is_joint, divergence=divergence, **self._declaration())

    def _field(self, path: Path | None, form: Parameterization | None, **parts: Any) -> NetField:
        path, form = path or ConditionalOptimalTransport(), form or EDMParameterization()
        parts |= {"encoder": self.encoder, "active": self.active, "density_net": self.density_net}
        return net_field(self.space.manifold, self.net, path, form, **parts)

    def _declaration(self) -> dict[str, Any]:
        of_field = ("net", "encoder", "active", "fit_base", "density_net")
        return {name: part for name, part in self._asdict().items() if name not in of_field}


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
    #: Whether NaN in `x` marks a value that is missing.
    allows_gaps = False
    #: Whether it can train a `DensityNet`.
    takes_density_net = False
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

    def inherited(self) -> GenerativeModel | None:
        """A model whose spaces and units the new one must share."""
        return None

    def adopt(self, model: GenerativeModel) -> GenerativeModel:
        """A trained model, made ready for this objective to train further."""
        return model

    def frozen(self, model: Any) -> Callable[[Any], Any] | None:
        """Picks the parts of this model that the objective must leave alone."""
        return None


class FlowMapMethod(Method):
    """An objective that trains a `FlowMap`, on the model's own path."""

    path: eqx.AbstractVar[Path | None]
    parameterization: eqx.AbstractVar[Parameterization | None]
    central: eqx.AbstractVar[float | None]
    time_distribution: eqx.AbstractVar[TimeDistribution | None]
    #: The default for images.
    image_times: ClassVar[TimeDistribution] = central_times(2 / 3)
    times = 2
    start = 0.0
    end = 1.0

    def build(self, parts: Parts) -> FlowMap:
        return parts.flow_map(self.path, self.parameterization, self.start)

    def adopt(self, model: GenerativeModel) -> GenerativeModel:
        return replaced(model, jumps_back=False) if isinstance(model, FlowMap) else model

    def frozen(self, model: FlowMap) -> Callable[[Any], Any] | None:
        if model.density_net is None:
            return None
        return lambda model: (model.field.encoder, model.field.density_net)

    def jumps(self, key: PRNGKeyArray, n: int, model: FlowMap) -> tuple[Times, Times]:
        """Times to jump from and to, none before the model's start."""
        is_default_image = isinstance(model.space, Image) and self.central is None
        default = self.image_times if is_default_image else central_times(self.central or 0)
        t, t_to = (self.time_distribution or default).sample_jumps(key, n)
        span = self.end - model.start
        return model.start + span * t, model.start + span * t_to

    def check(self, model: Any) -> None:
        name = type(self).__name__
        if not isinstance(model, FlowMap):
            raise TypeError(f"{name} trains a FlowMap, not a {type(model).__name__}.")
        if self.path is not None and self.path != model.path:
            raise ValueError(f"{name} has another path than the model. Give the path to one only.")
