"""Training one model for every conditional and marginal (Gloeckler et al. 2024)."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from ..models.base import GenerativeModel, replaced
from ..models.joint import JointFlow, read
from ..models.joint_start import Evidence
from ..paths import ConditionalOptimalTransport, on_manifold
from ..solvers import unmasking
from ..spaces.variables import Variables
from .ends import Ends, drop_labels, read_batch, whitened_data
from .method import Batch, Loss, Method, Parts
from .stable_targets import pooled_ends
from .times import UniformTimes


class Joint(Method):
    """Each row observes, generates or leaves out each variable at random. NaN marks a gap.

    Categories are trained by cross-entropy on the masked path, and numbers by flow matching.

    Attributes:
        plain: The share of rows that observe nothing and generate everything.
        attention: Whether `train` builds a transformer or an MLP. By default it takes the
            transformer for tokens, and for dicts of 5 to 32 numbers with enough rows.

    Example:
        ```python
        x = gx.datasets.moons(jax.random.key(0), 4000)
        named = {"a": x[:, 0], "b": x[:, 1]}
        joint = gx.train(named, key=jax.random.key(1), method=gx.Joint(), steps=100)
        b = joint.sample(jax.random.key(2), 100, observed={"a": 0.5})["b"]
        ```
    """

    plain: float = 0.15
    attention: bool | None = None
    is_joint: ClassVar[bool] = True
    allows_gaps = True

    def __call__(self, model: JointFlow, batch: Batch, key: PRNGKeyArray) -> Loss:
        if not isinstance(model, JointFlow):
            raise TypeError(f"Joint trains a JointFlow, not a {type(model).__name__}.")
        x, cond = read_batch(model, batch)
        variables = model.field.variables
        cell_key, label_key, role_key, discrete_key, flow_key = jax.random.split(key, 5)
        values, present = jax.vmap(lambda x, key: read(model, x, key))(
            x, jax.random.split(cell_key, len(x))
        )
        codes = jax.vmap(lambda cond, _: model.field.encode_condition(cond))(
            drop_labels(model, cond, label_key), x
        )
        observed, absent = _draw_roles(role_key, len(x), variables, self.plain)
        evidence = Evidence(values, present & observed, codes)
        wanted = present & ~observed & ~absent

        is_modelled = ~np.array(variables.given, bool)
        discrete = np.sum(is_modelled & variables.is_discrete)
        continuous = np.sum(is_modelled & ~variables.is_discrete)
        share = (
            np.clip(discrete / (discrete + 2 * continuous), 0.25, 0.75)
            if discrete and continuous
            else bool(discrete)
        )
        cut, metrics = round(share * len(x)), {}
        if cut:
            first = jax.tree.map(lambda a: a[:cut], evidence)
            metrics["categories"] = _cross_entropy(model, first, wanted[:cut], discrete_key)
        if cut < len(x):
            rest = jax.tree.map(lambda a: a[cut:], evidence)
            metrics["numbers"] = _flow_matching(model, rest, wanted[cut:], flow_key)
        return jnp.asarray(sum(metrics.values())), metrics

    def build(self, parts: Parts) -> JointFlow:
        return parts.joint_flow(is_joint=self.is_joint)

    def adopt(self, model: GenerativeModel) -> GenerativeModel:
        if not isinstance(model, JointFlow):
            raise TypeError(
                "Joint trains further only what it made. Leave out `model` or `method`."
            )
        if self.is_joint and model.field.density_net is not None:
            raise ValueError("This model cannot become a joint one. Leave out `model` or `method`.")
        return replaced(model, is_joint=self.is_joint)


class DiscreteFlowMatching(Joint):
    """What `train` uses for a space that has categories: `Joint` with nothing ever observed."""

    plain: float = 1.0
    is_joint = allows_gaps = False
    takes_density_net = True


def _draw_roles(
    key: PRNGKeyArray, rows: int, variables: Variables, plain: float
) -> tuple[Array, Array]:
    """Which numbers each row observes, and which it leaves out."""
    units, entries = np.array(variables.units), np.array(variables.entries)
    choice_key, unit_key, entry_key = jax.random.split(key, 3)
    style, kind, rate, start, is_inside, leaves, leave_rate = jax.random.uniform(
        choice_key, (7, rows, 1)
    )
    by_unit = jax.random.uniform(unit_key, (2, rows, units.max() + 1))[..., units]
    by_entry = jax.random.uniform(entry_key, (2, rows, entries.max() + 1))
    # Some whole entries, but never all or none of them.
    rank = jnp.argsort(by_entry[0], 1)[:, entries]
    whole_entries = rank <= rate * entries.max() - 1e-6
    place = (units + 0.5) / (units.max() + 1)
    stretch = ((place - start * (is_inside < 0.5)) % 1 < rate) ^ (is_inside > 0.75)
    has_groups = 0 < entries.max() < units.max()
    grouped = whole_entries if has_groups else stretch
    observed = jnp.where(kind < (0.65 if has_groups else 0.3), grouped, by_unit[0] < rate)
    some_units = by_unit[1] < leave_rate
    some_entries = (leaves < 0.2) & (by_entry[1][:, entries] < 0.5)
    absent = jnp.where(
        leaves < 0.1, some_units, some_entries if has_groups else (leaves < 0.25) & some_units
    )
    is_plain = style < plain
    return (observed & ~is_plain) | np.array(variables.given, bool), absent & ~is_plain


def _cross_entropy(model: JointFlow, evidence: Evidence, wanted: Array, key: PRNGKeyArray) -> Array:
    """Half the rows stop part of the way through the order of sampling, and half mask at random."""
    variables, wanted = model.field.variables, wanted & model.field.variables.is_discrete
    time_key, mask_key = jax.random.split(key)
    t, rank = UniformTimes().sample(time_key, len(wanted))[:, None], jnp.cumsum(wanted, 1) - 1
    reached = jnp.floor(t * wanted.sum(1, keepdims=True))
    in_order = np.arange(len(wanted))[:, None] % 2 == 0
    unmasked = wanted & jnp.where(
        in_order, rank < reached, jax.random.uniform(mask_key, (len(wanted), len(variables))) < t
    )
    masked = wanted & ~unmasked
    weights = masked / jnp.maximum(masked.sum(1, keepdims=True), 1)
    weights = jnp.where(in_order, (weights + masked * (rank == reached)) / 2, weights)

    def log_probabilities(evidence: Evidence) -> Array:
        return unmasking.of_values(model.field.log_probabilities(evidence), evidence.values)

    log_p = jax.vmap(log_probabilities)(evidence._replace(known=evidence.known | unmasked))
    return -jnp.mean(jnp.sum(weights * log_p, 1))


def _flow_matching(model: JointFlow, evidence: Evidence, wanted: Array, key: PRNGKeyArray) -> Array:
    field, manifold, rows = model.field, model.manifold, len(wanted)
    flowing = wanted & ~field.variables.is_discrete
    evidence = evidence._replace(known=evidence.known | (wanted & ~flowing))
    time_key, source_key, noise_key = jax.random.split(key, 3)
    path = on_manifold(ConditionalOptimalTransport(), manifold)
    t = UniformTimes(2).sample(time_key, rows)
    x1 = jax.vmap(field.filled)(evidence.values, flowing).reshape(rows, *model.shape)
    codes, nll = jax.vmap(field.code)(evidence, flowing), 0.0
    if field.density_net is not None:
        nll = field.density_net.loss(codes.affine, codes.mixture, x1)
        x1 = whitened_data(codes, x1)
    x0 = manifold.sample_noise(source_key, x1.shape)
    noise = path.draw(noise_key, x0, x1, independent=True)
    xt = path.sample(t, x0, x1, noise).reshape(rows, -1)
    ends = Ends(x0, x1, _all_told(evidence, flowing))
    ends = pooled_ends(path, manifold, t, ends) if field.density_net is None else ends
    target = path.velocity(t, ends.x0, ends.x1, noise).reshape(rows, -1)
    errors = jnp.where(flowing, jax.vmap(field.velocity)(t, xt, codes) - target, 0)
    return (jnp.mean(jnp.sum(errors**2, 1)) + nll) / math.sqrt(len(field.variables.continuous))


def _all_told(evidence: Evidence, flowing: Array) -> Array:
    """Rows may share their targets only where all that the net is told is the same."""
    roles = evidence.known + 2.0 * flowing
    told = [evidence.known * evidence.values, roles, *jax.tree.leaves(evidence.cond)]
    return jnp.hstack([a.reshape(len(flowing), -1) for a in told])
