"""What flows and flow maps share: units, a source, conditions and guidance."""

import copy
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from .._core.batching import Rows
from .._core.calls import Outcome, call, failing_where_nan
from .._core.checks import Shape, ShapeLike, as_optional_shape, as_shape, check_count, is_concrete
from .._core.precision import PIXEL_TOLERANCE
from ..distributions import Gaussian, Noise, ProbabilityDistribution
from ..solvers.divergence import Hutchinson
from ..spaces.base import TOLERANCE, Manifold, SamplesLike, Space
from ..spaces.inference import guess_from_shape
from ..spaces.ranges import warn_outside
from ..spaces.structured import Image
from ..spaces.transforms import Identity, Transform
from .conditions import Code
from .density_net import DensityNet
from .fields import AbstractField, Field, FunctionField, NetField

NOT_JOINT = (
    "Only a joint model takes `observed`. Train with method=gx.Joint(), or condition with `cond`."
)


def replaced[M: eqx.Module](module: M, **fields: Any) -> M:
    """A copy with other fields. Unlike `eqx.tree_at`, it can replace one that has no leaves."""
    result = copy.copy(module)
    for name, value in fields.items():
        object.__setattr__(result, name, value)
    return result


class GenerativeModel(ProbabilityDistribution):
    """A field that carries a source distribution to the data.

    Attributes:
        space: What a sample is.
        shape: The shape of one sample. For a dict, that of its entries side by side.
        transform: Between the user's units and the field's.
        explicit_source: A source in the user's units, or None for the space's own noise.
        label_dropout: The share of conditions that training drops. A label becomes `classes`.
    """

    field: eqx.AbstractVar[Field]
    space: Space
    transform: Transform
    explicit_source: ProbabilityDistribution | None
    shape: Shape = eqx.field(static=True)
    cond_shape: Shape | None = eqx.field(static=True)
    classes: int | None = eqx.field(static=True)
    label_dropout: float = eqx.field(static=True)

    def __init__(
        self,
        field: Any,
        shape: ShapeLike,
        cond_shape: ShapeLike | None,
        classes: int | None,
        label_dropout: float,
        source: ProbabilityDistribution | None,
        transform: Transform | None,
        space: Space | None,
    ) -> None:
        if not isinstance(space, Space | None):
            raise TypeError(f"`space` must be an object such as gx.Sphere(), not {space!r}.")
        if cond_shape is None and classes is None:
            net = field.net if isinstance(field, NetField) else field
            cond_shape, classes = getattr(net, "cond_shape", None), getattr(net, "classes", None)
        if cond_shape is not None and classes is not None:
            raise ValueError("Pass `cond_shape` for real conditions or `classes`, not both.")
        if classes is not None:
            check_count(classes, "classes")
        has_null = getattr(getattr(field, "encoder", None), "null", None) is not None
        if not 0 <= label_dropout < 1 or (label_dropout and classes is None and not has_null):
            raise ValueError(
                "`label_dropout` must be at least 0 and below 1, and needs labels or, under "
                "`train`, any condition."
            )
        if source is not None and as_shape(source.shape) != as_shape(shape):
            raise ValueError(
                f"The source has shape {source.shape} but the data has shape {as_shape(shape)}. "
                "A flow cannot change the shape: give both the same one."
            )
        self.space = space or guess_from_shape(as_shape(shape))
        self.transform = transform or self.space.units()
        self.explicit_source = source
        self.shape = as_shape(shape)
        self.cond_shape = as_optional_shape(cond_shape)
        self.classes = classes
        self.label_dropout = float(label_dropout)

    @property
    def source(self) -> ProbabilityDistribution:
        """Where samples start: a standard normal or a manifold's noise, unless one was given."""
        if self.explicit_source is not None:
            return self.explicit_source
        return Gaussian(self.shape) if self.manifold.is_flat else Noise(self.shape, self.manifold)

    @property
    def manifold(self) -> Manifold:
        return self.space.manifold

    @property
    def cond_space(self) -> Space | None:
        """What a real condition is, if the field has an encoder that says so."""
        return getattr(getattr(self.field, "encoder", None), "space", None)

    @property
    def density_net(self) -> DensityNet | None:
        """The mixture density network that a conditional field starts from, if it has one."""
        return getattr(self.field, "density_net", None)

    @property
    def vector_field(self) -> AbstractField:
        """The field, with the methods that solvers need."""
        field = self.field
        return field if isinstance(field, AbstractField) else FunctionField(field, self.manifold)

    @property
    def source_transform(self) -> Transform:
        """From the source's units to the field's. A given source is in the user's units."""
        return Identity() if self.explicit_source is None else self.transform

    def sample_one(self, key: PRNGKeyArray, cond: Array | None) -> Array:
        return self.sample(key, cond=cond)

    def log_prob_one(self, x: Array, cond: Array | None) -> Float[Array, ""]:
        return self.log_prob(x, cond=cond)

    def summary(self, cond: SamplesLike) -> Float[Array, "... features"]:
        """The features that the summary net makes of real conditions, or their scaled numbers."""
        if self.cond_space is None:
            raise ValueError("Only a model that `train` made from real conditions has a summary.")
        return call(_summary, self, cond=cond)

    def warn_if_unseen(self, cond: Any) -> None:
        """Warn of real conditions far outside those of training."""
        if (seen := getattr(getattr(self.field, "encoder", None), "seen", None)) is not None:
            warn_outside(seen, cond)

    def draw_start(self, key: PRNGKeyArray) -> Array:
        """One source sample, in the field's units."""
        return self.source_transform.forward(self.source.sample_one(key, None).astype(float))

    def start_log_prob(self, z: Array) -> Float[Array, ""]:
        """The source's log-density at one point, in the field's units."""
        units = self.source_transform
        return self.source.log_prob_one(units.inverse(z), None) + units.log_slope(z).sum()

    def starts(self, rows: Rows) -> Array:
        """The rows' source points if they have them, or else fresh ones, in the field's units."""
        if rows.x is None:
            return jax.vmap(self.draw_start)(rows.keys_for(0))
        return self.on_manifold(self.source_transform.forward(rows.x))

    def transformed(self, rows: Rows) -> Array:
        """The rows' samples, dequantised and in the field's units."""
        return self.on_manifold(jax.vmap(self.transform.forward)(rows.x, rows.keys_for(2)))

    def on_manifold(self, z: Array) -> Array:
        """Points with their rounding projected away. Those far from the manifold become NaN."""
        if self.manifold.is_flat:
            return z
        projected = self.manifold.project(z)
        return jnp.where(
            jnp.abs(projected - z) > 2 * TOLERANCE * jnp.maximum(jnp.abs(z), 1), jnp.nan, projected
        )

    def usable_conditions(self, rows: Rows) -> tuple[Array | None, Bool[Array, " n"]]:
        """Conditions with the bad ones replaced, so that they spoil no gradient, and a mask."""
        cond = rows.cond
        if cond is None:
            return None, jnp.ones(rows.keys.shape, bool)
        if self.classes is not None:
            good = (cond >= 0) & (cond < self.classes)
        else:
            good = jax.vmap(self.cond_space.is_usable if self.cond_space else jnp.isfinite)(cond)
        return jnp.where(good, cond, 0), good.all(tuple(range(1, cond.ndim)))

    def dropped(self, code: Code) -> Code:
        """The code that stands for no condition."""
        null = self.classes or self.field.encoder.null  # pyright: ignore[reportFunctionMemberAccess]
        return code._replace(value=jnp.zeros_like(code.value) + null if self.classes else null)

    def guided[T](self, predict: Callable[[Code], T], code: Code, guidance: Array | None) -> T:
        """Classifier-free guidance (Ho and Salimans 2022) of any prediction."""
        if guidance is None:
            return predict(code)
        labels = jnp.stack([code.value, self.dropped(code).value])
        both = jax.vmap(lambda label: predict(code._replace(value=label)))(labels)
        return jax.tree.map(lambda pair: pair[1] + guidance * (pair[0] - pair[1]), both)

    def finished(self, z: Array) -> Outcome:
        """Rows of samples in the user's units. One that overflows has failed, like a NaN one."""
        x = self.transform.inverse(self.manifold.project(z))
        failed = ~(jnp.isfinite(z) & jnp.isfinite(x)).all(tuple(range(1, z.ndim)))
        if jnp.issubdtype(x.dtype, jnp.floating):
            x = jnp.where(failed.reshape(failed.shape + (1,) * (x.ndim - 1)), jnp.nan, x)
        return Outcome(self.space.unpack(x), failed)

    def log_prob_from(
        self, start: Array, z: Array, log_determinant: Array, cond: Array | None
    ) -> Float[Array, ""]:
        """The log-density in the user's units at `z`, by the change of variables from `start`."""
        manifold = self.manifold
        start, z = manifold.project(start), manifold.project(z)
        # For a number that is not modelled, this cancels the standard normal source's term.
        slopes = self.vector_field.encode(cond).masked(
            self.transform.log_slope(z), jax.scipy.stats.norm.logpdf(z)
        )
        volume = manifold.log_volume(start).sum() - manifold.log_volume(z).sum()
        return self.start_log_prob(start) - log_determinant + volume - slopes.sum()

    def scores(self, rows: Rows, z: Array, starts: Array, log_determinants: Array) -> Outcome:
        """The log-densities of the rows, from their source points."""

        def score(x: Array, cond: Any, valid: Array, z: Array, *found: Array) -> Array:
            log_p = self.log_prob_from(found[0], z, found[1], cond)
            log_p = jnp.where(jnp.isinf(z).any(), -jnp.inf, log_p)  # outside the transform's range
            return jnp.where(valid & jnp.isfinite(x).all(), log_p, jnp.nan)

        cond, valid = self.usable_conditions(rows)
        return failing_where_nan(jax.vmap(score)(rows.x, cond, valid, z, starts, log_determinants))

    def in_fixed_steps(
        self, rows: Rows, walk: Callable[[Array, Code, PRNGKeyArray], Array], keys: PRNGKeyArray
    ) -> Outcome:
        """The finished samples of `walk(start, code, key)`, which carries one row."""

        def one(start: Array, cond: Array | None, valid: Array, key: PRNGKeyArray) -> Array:
            code = self.vector_field.encode(cond)
            return jnp.where(valid, code.colour(1.0, walk(start, code, key))[0], jnp.nan)

        return self.finished(rows.map(one, self.starts(rows), *self.usable_conditions(rows), keys))


def _summary(model: Any, rows: Rows) -> Outcome:
    return failing_where_nan(rows.map(lambda cond: model.field.encoder(cond).ravel(), rows.cond))


def solver_defaults(space: Space, shape: Shape) -> dict[str, Any]:
    """Pixels need less precision, and the exact divergence would take a pass for each."""
    if not isinstance(space, Image):
        return {}
    divergence = Hutchinson() if math.prod(shape) > 256 else None
    return {"divergence": divergence, "sampling_tolerance": PIXEL_TOLERANCE}


def checked_guidance(model: GenerativeModel, guidance: ArrayLike | None) -> Any:
    if guidance is None:
        return None
    if model.label_dropout:
        return np.asarray(guidance, np.float32) if is_concrete(guidance) else guidance
    if is_concrete(guidance) and guidance == 1:
        return None
    raise ValueError(
        "Guidance needs a model trained with some of its conditions dropped. "
        "Train with conditions and `label_dropout` above 0, or leave out `guidance`."
    )


def check_dequantizing_key(model: GenerativeModel, key: PRNGKeyArray | None) -> None:
    if key is None and model.transform.dequantizes:
        raise ValueError("This model adds noise to pixels and whole numbers: pass `key=`.")


def refuse_observed(observed: Any) -> None:
    if observed is not None:
        raise ValueError(NOT_JOINT)
