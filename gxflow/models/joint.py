"""One model of discrete and continuous variables, for every conditional and marginal."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._core import precision
from .._core.batching import Rows
from .._core.calls import Outcome, call, failing_where_nan
from .._core.checks import ShapeLike, check_count, leading_axes
from ..solvers import unmasking
from ..solvers.divergence import Divergence
from ..solvers.ode import Integrator
from ..spaces.base import Samples, SamplesLike
from ..spaces.product import Product
from ..storage import register
from .base import NOT_JOINT, GenerativeModel, check_dequantizing_key, checked_guidance, replaced
from .cnf import ContinuousNormalizingFlow
from .conditions import Code
from .dynamics import Transport, WithDivergence
from .joint_field import JointField
from .joint_start import Evidence


@register
class JointFlow(GenerativeModel):
    """Categories are unmasked in a fixed order, and then the numbers flow given them.

    By the chain rule, `log_prob` is exact and normalised. `train` makes this model for a space
    that has categories, and for `method=Joint()`, which lets it take `observed` values.
    """

    field: JointField
    integrator: Integrator
    divergence: Divergence
    is_joint: bool = eqx.field(static=True)

    def __init__(self, field: JointField, *, is_joint: bool, **declaration: Any) -> None:
        # The numbers are solved for as in any other flow, so it lends its checks and defaults.
        flow = ContinuousNormalizingFlow(field, **declaration)
        for name in (
            "integrator",
            "divergence",
            *(f.name for f in dataclasses.fields(GenerativeModel)),
        ):
            setattr(self, name, getattr(flow, name))
        self.field, self.is_joint = field, is_joint

    def with_solver(
        self,
        solver: diffrax.AbstractSolver | None = None,
        *,
        divergence: Divergence | None = None,
        **settings: Any,
    ) -> "JointFlow":
        """The same model, with its numbers solved another way, as for a flow."""
        integrator = self.integrator.changed(solver=solver, **settings)
        return replaced(self, integrator=integrator, divergence=divergence or self.divergence)

    def sample(
        self,
        key: PRNGKeyArray,
        n: ShapeLike | None = None,
        *,
        cond: SamplesLike | None = None,
        observed: SamplesLike | None = None,
        steps: int | None = None,
        guidance: ArrayLike | None = None,
    ) -> Samples:
        """Draw all that is not `observed`. The rest comes back as it was given.

        Args:
            key: The randomness.
            n: The leading axes of the result. By default, those of `cond` and `observed`.
            cond: One condition, or conditions that broadcast against `n`.
            observed: Some entries of a dict, or a sample with NaN where it is not observed.
            steps: The net evaluations in which categories are unmasked. By default, one for each.
            guidance: 1 is the plain conditional model and 0 the unconditional one.
        """
        return self.complete(key, n, cond=cond, observed=observed, steps=steps, guidance=guidance)

    def complete(
        self,
        key: PRNGKeyArray,
        n: ShapeLike | None,
        *,
        observed: Any,
        barred: Any = None,
        steps: int | None = None,
        guidance: Any = None,
        cond: Any = None,
    ) -> Samples:
        """`sample`, which never draws the `barred` category of each number, if that is not -1."""
        options = self._options(steps, guidance) | {"barred": barred}
        return call(_sample, self, x=self._observed(observed), key=key, n=n, cond=cond, **options)

    def log_prob(
        self,
        x: SamplesLike,
        *,
        cond: SamplesLike | None = None,
        observed: SamplesLike | None = None,
        key: PRNGKeyArray | None = None,
        steps: int | None = None,
        guidance: ArrayLike | None = None,
    ) -> Float[Array, "..."]:
        """The categories' log-probability plus the numbers' log-density, given what is `observed`.

        A joint model marginalises NaN, and entries that are in neither `x` nor `observed`. With
        `steps`, this is the probability of what `sample` draws in so many.
        """
        check_dequantizing_key(self, key)
        return self.score(x, cond=cond, observed=observed, key=key, steps=steps, guidance=guidance)

    def score(
        self,
        x: Any,
        *,
        observed: Any,
        key: PRNGKeyArray | None,
        cond: Any = None,
        steps: int | None = None,
        guidance: Any = None,
    ) -> Float[Array, "..."]:
        """`log_prob`, which without a key reads whole numbers at the middle of their cells."""
        if key is None and self.divergence.estimates:
            raise ValueError("This model estimates the divergence: pass `key=`.")
        scored = self._partial(x, "x") if self.is_joint else self.space.pack(x, "x")
        known = self._observed(observed)
        xp: Any = np if isinstance(scored, np.ndarray) and isinstance(known, np.ndarray) else jnp
        leading_axes(scored, self.shape, "x")
        pair = xp.stack(xp.broadcast_arrays(scored, known), -1)
        if xp is np and (clash := ~np.isnan(pair).any(-1)).any():
            raise ValueError(
                f"{self._name_of(clash)} is both scored and observed. "
                "Leave it out of one, or make it NaN there."
            )
        passes = 1 + self.divergence.passes(len(self.field.variables.continuous))
        options = self._options(steps, guidance) | {"dequantize": key is not None}
        return call(
            _log_prob,
            self,
            x=pair,
            x_shape=(*self.shape, 2),
            key=key,
            cond=cond,
            passes=passes,
            **options,
        )

    def sample_and_log_prob(
        self,
        key: PRNGKeyArray,
        n: ShapeLike | None = None,
        *,
        observed: SamplesLike | None = None,
        **options: Any,
    ) -> tuple[Samples, Float[Array, "..."]]:
        """Samples, and the log-probability of what was drawn. It takes the options of `sample`."""
        x = self.sample(key, n, observed=observed, **options)
        drawn = jnp.where(jnp.isnan(self._observed(observed)), self.space.pack(x, "x"), jnp.nan)
        return x, self.log_prob(drawn, observed=observed, key=key, **options)

    def guided[T](self, predict: Callable[[Code], T], code: Code, guidance: Array | None) -> T:
        def given(label: Code) -> T:
            return predict(code._replace(value=code.value._replace(cond=label.value)))

        return super().guided(given, Code(code.value.cond), guidance)

    def _options(self, steps: int | None, guidance: ArrayLike | None) -> dict[str, Any]:
        if steps is not None:
            check_count(steps, "steps")
        return {"steps": steps and int(steps), "guidance": checked_guidance(self, guidance)}

    def _observed(self, observed: Any) -> Any:
        if observed is None:
            return np.full(self.shape, np.nan)
        if not self.is_joint:
            raise ValueError(NOT_JOINT)
        observed = self._partial(observed, "observed")
        leading_axes(observed, self.shape, "observed")
        return observed

    def _partial(self, x: Any, name: str) -> Any:
        if isinstance(x, Mapping) and isinstance(self.space, Product):
            entries = zip(self.space.names, self.space.shapes, strict=True)
            x = {entry: np.full(shape, np.nan) for entry, shape in entries} | dict(x)
        return self.space.pack(x, name)

    def _name_of(self, marked: np.ndarray) -> str:
        index = int(marked.reshape(-1, math.prod(self.shape)).any(0).argmax())
        if isinstance(self.space, Product):
            return f"The entry {self.space.names[self.field.variables.entries[index]]!r}"
        return f"Number {index} of the sample"


def _sample(
    model: JointFlow, rows: Rows, *, steps: int | None, guidance: Array | None, barred: Any
) -> Outcome:
    field, size = model.field, len(model.field.variables)
    given = rows.x.reshape(rows.x.shape[0], size)
    evidence, valid = _evidence(model, rows, rows.x, rows.keys_for(2))
    valid &= jnp.all(jnp.isfinite(evidence.values), 1)
    wanted = ~evidence.known & ~np.array(field.variables.given, bool)

    def unmask(evidence: Evidence, wanted: Array, key: PRNGKeyArray) -> Evidence:
        predict = _predictor(model, evidence, guidance)
        values, known = unmasking.sample(
            predict, evidence.values, evidence.known, wanted, _groups(model, steps), key, barred
        )
        return Evidence(values, known, evidence.cond)

    if len(field.variables.discrete):
        evidence = rows.map(unmask, evidence, wanted, rows.keys_for(1))
    z = evidence.values
    flowing = wanted & ~field.variables.is_discrete & _exists(model, evidence.values)
    if len(field.variables.continuous):
        starts = jax.vmap(model.draw_start)(rows.keys_for(0)).reshape(z.shape)
        code = jax.vmap(field.code)(evidence, flowing)
        ends = (
            Transport(model, guidance)
            .solve_encoded(
                model.integrator, jnp.where(flowing, starts, 0), code, valid, rows, 0.0, 1.0
            )
            .x
        )
        z = jnp.where(flowing, ends, z)
    is_there = flowing | evidence.known
    z = jax.vmap(lambda z, there: field.geometry("project", field.filled(z, there)))(z, is_there)
    x = model.transform.inverse(z.reshape(rows.x.shape)).reshape(z.shape)
    failed = ~valid | ~jnp.all(jnp.isfinite(z) & jnp.isfinite(x), 1)
    drawn = jnp.where(is_there & ~failed[:, None], x, jnp.nan)
    x = jnp.where(jnp.isnan(given), drawn, given).astype(x.dtype)
    return Outcome(model.space.unpack(x.reshape(rows.x.shape)), failed)


def _log_prob(
    model: JointFlow, rows: Rows, *, steps: int | None, guidance: Array | None, dequantize: bool
) -> Outcome:
    field, variables = model.field, model.field.variables
    scored, observed = rows.x[..., 0], rows.x[..., 1]
    keys = rows.keys_for(2) if dequantize else None
    whole, valid = _evidence(model, rows, jnp.where(jnp.isnan(scored), observed, scored), keys)
    wanted = (
        whole.known
        & ~jnp.isnan(scored).reshape(whole.known.shape)
        & ~np.array(variables.given, bool)
    )
    valid &= model.is_joint | whole.known.all(1)
    is_outside = jnp.isinf(whole.values)  # as of a transform's range
    valid &= ~jnp.any(is_outside & ~wanted, 1)
    whole = whole._replace(values=jnp.where(is_outside, 0, whole.values))
    flowing, log_p = wanted & ~variables.is_discrete, jnp.zeros(wanted.shape[0])

    def of_categories(whole: Evidence, wanted: Array) -> Array:
        predict, known = _predictor(model, whole, guidance), whole.known & ~wanted
        return unmasking.log_prob(predict, whole.values, known, wanted, _groups(model, steps))

    def of_numbers(z: Array, start: Array, flowing: Array) -> Array:
        slopes = jnp.where(flowing, model.transform.log_slope(z.reshape(model.shape)).ravel(), 0)
        volume = field.log_volume(start, flowing) - field.log_volume(z, flowing)
        return field.noise_log_prob(start, flowing) + volume - slopes.sum()

    if len(variables.discrete):
        with precision.full():
            log_p += rows.map(of_categories, whole, wanted)
    if len(variables.continuous):
        code = jax.vmap(field.code)(whole._replace(known=whole.known & ~flowing), flowing)
        dynamics = WithDivergence(model, guidance, model.divergence)
        solution = dynamics.solve_encoded(
            model.integrator, jnp.where(flowing, whole.values, 0), code, valid, rows, 1.0, 0.0
        )
        log_p += solution.integrals[:, 0] + jax.vmap(of_numbers)(whole.values, solution.x, flowing)
    return failing_where_nan(
        jnp.where(valid, jnp.where(is_outside.any(1), -jnp.inf, log_p), jnp.nan)
    )


def _evidence(
    model: JointFlow, rows: Rows, x: Array, keys: PRNGKeyArray | None
) -> tuple[Evidence, Array]:
    """The rows' numbers that are not NaN, and whether those and the condition are usable."""
    cond, valid = model.usable_conditions(rows)
    cond = (
        rows.map(lambda cond, _: model.field.encode_condition(cond), cond, valid)
        if cond is not None
        else None
    )
    values, known = jax.vmap(lambda x, key: read(model, x, key))(x, keys)
    sizes = np.array(model.field.variables.sizes)
    is_wrong = (sizes > 0) & ((values < 0) | (values >= sizes) | (values != jnp.round(values)))
    return Evidence(jnp.where(is_wrong, 0, values), known, cond), valid & ~is_wrong.any(1)


def read(model: JointFlow, x: Array, key: PRNGKeyArray | None) -> tuple[Array, Array]:
    """One sample, flat and in the field's units with 0 in its gaps, and where it has none."""
    z = model.transform.forward(x, key)
    z = model.manifold.project(jnp.where(jnp.isnan(x), jnp.nan, z)).ravel()
    return jnp.where(jnp.isnan(z), 0, z), ~jnp.isnan(z)


def _predictor(model: JointFlow, evidence: Evidence, guidance: Array | None) -> unmasking.Predictor:
    def predict(values: Array, known: Array) -> list[tuple[np.ndarray, Array]]:
        indices: list[np.ndarray] = []

        def log_probabilities(code: Code) -> list[Array]:
            found = model.field.log_probabilities(code.value)
            indices[:] = [logits.indices for logits in found]
            return [logits.values for logits in found]

        mixed = model.guided(
            log_probabilities, Code(Evidence(values, known, evidence.cond)), guidance
        )
        return list(
            zip(indices, mixed if guidance is None else map(jax.nn.log_softmax, mixed), strict=True)
        )

    return predict


def _groups(model: JointFlow, steps: int | None) -> np.ndarray:
    variables = model.field.variables
    return unmasking.schedule(variables.is_discrete & ~np.array(variables.given, bool), steps)


def _exists(model: JointFlow, values: Array) -> Array:
    gates = np.array(model.field.variables.gates)
    return (values[:, gates] == 0) | (gates < 0)
