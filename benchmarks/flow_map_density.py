"""A distilled flow map's own density, beside the ODE and zuko's spline flow."""

import jax
import numpy as np
from scipy import stats

import gxflow as gx

from .measure import Row, timed, warm

KEY = jax.random.key(0)


def curved(key, n, size):
    """The swiss roll, then columns that bend with it, and their log-density."""
    roll, noise = gx.datasets.swiss_roll(key, n), 0.3 * jax.random.normal(key, (n, size))[:, 2:]
    bends = np.sin(roll @ np.random.default_rng(0).normal(size=(2, size - 2)))
    log_p = gx.datasets.swiss_roll_log_prob(roll) + stats.norm.logpdf(noise, 0, 0.3).sum(1)
    return np.hstack([roll, bends + noise]), np.asarray(log_p)


def compare(size, rows, scored):
    from . import peers

    x, (test, truth) = curved(KEY, rows, size)[0], curved(jax.random.key(1), scored, size)

    def measure(model):
        log_p, seconds = warm(model.log_prob, test)
        failed = np.isnan(log_p).sum()
        return seconds, f"KL {np.nanmean(truth - log_p):.3f}" + f"; {failed} failed" * bool(failed)

    flow = gx.train(x, key=KEY, progress=False)
    student, seconds = timed(gx.distill, flow, key=KEY, progress=False)
    yield Row(f"distill, {size}-D", seconds, f"{student.density_steps} jumps")
    spline = peers.Spline(x, hidden=(64, 64), bins=16).fit_for(1000)
    ours = (f"log_prob, {scored:,} x {size}", *measure(student))
    yield Row(*ours, "its ODE", *measure(flow))
    yield Row(*ours, "zuko", *measure(spline))
    if size == 2:
        yield from on_the_roll(flow, student, test)


def on_the_roll(flow, student, test):
    (x, log_q), seconds = warm(student.sample_and_log_prob, KEY, len(test))
    weights = np.exp(gx.datasets.swiss_roll_log_prob(x) - log_q)
    accuracy = f"mass {weights.mean():.3f}; ESS {weights.mean() ** 2 / np.mean(weights**2):.3f}"
    ode = warm(flow.sample_and_log_prob, KEY, len(test))[1]
    yield Row("sample_and_log_prob, 10,000 x 2", seconds, accuracy, "its ODE", ode)
    far = np.random.default_rng(0).uniform(-6, 6, (2000, 2))
    ours, theirs = student.log_prob(far), flow.log_prob(far)
    yield Row(
        "log_prob within 6 sd",
        None,
        f"at most {ours[theirs < -20].max():.1f} where the ODE has under -20",
    )
    for name, model in (("ODE", flow), ("flow map", student)):
        gradient = jax.jit(jax.grad(model.log_prob))
        first = timed(gradient, test[0])[1]
        seconds = warm(lambda g=gradient: [g(point) for point in test[:100]])[1] / 100
        yield Row(f"one point's gradient, {name}", seconds, f"compiles in {first:.1f} s")


def run(options):
    yield from compare(2, rows=100_000, scored=10_000)


def further(options):
    yield from compare(10, rows=20_000, scored=2000)
    yield from compare(50, rows=20_000, scored=200)
