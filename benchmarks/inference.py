"""Amortised posteriors, beside zuko's spline flow and sbi's NPE and FMPE."""

import jax
import numpy as np

import gxflow as gx

from . import simulators
from .measure import Row, from_scratch, timed

KEY, SHORT_RUN, TEST_ROWS = jax.random.key(0), 1000, 2000


def trained(*data, **options):
    return from_scratch(gx.train, *data, key=KEY, progress=False, **options)


def compare(name, theta, x, accuracy, peer_names=("zuko",), **options):
    """The default run, and a short one, which shows how soon the peers' quality is passed."""
    from . import peers

    runs = [
        (case, *trained(theta, x, steps=steps, **options))
        for case, steps in ((name, None), (f"{name}, {SHORT_RUN:,} steps", SHORT_RUN))
    ]
    default, short = ((case, seconds, accuracy(flow)) for case, flow, seconds in runs)
    yield Row(*default)
    for name in peer_names:
        if name == "zuko":
            fit = peers.Spline(theta, x, hidden=(50, 50), bins=10).fit_with_early_stopping
        else:
            name, fit = f"sbi's {name}", peers.Sbi(name, theta, x).fit
        model, seconds = timed(fit)
        yield Row(*short, name, seconds, accuracy(model))


def nll(theta, x, truth=None):
    def accuracy(model):
        mean = -np.mean(model.log_prob(theta, cond=x))
        return f"NLL {mean:.3f}" if truth is None else f"KL {mean + truth.mean():.3f}"

    return accuracy


def sinusoid(rng):
    (theta, x), (test, seen) = (simulators.sinusoid(rng, n) for n in (20_000, TEST_ROWS))
    yield from compare(
        "sinusoid",
        theta,
        x,
        nll(test, seen),
        ("zuko", "NPE", "FMPE"),
        bounds=simulators.SINUSOID_BOUNDS,
    )

    def named(theta):
        return dict(zip("afp", theta.T, strict=True))

    space = {"a": gx.Real(0.5, 2), "f": gx.Real(2, 6), "p": gx.Circle()}
    flow, seconds = trained(named(theta), x, space=space, cond_space=gx.Series())
    samples, log_q = flow.sample_and_log_prob(KEY, (500, 40), cond=seen[:40])
    errors = simulators.sinusoid_mean(np.stack([samples[k] for k in "afp"], -1)) - seen[:40]
    weights = np.asarray(jax.nn.softmax(-2 * np.sum(errors**2, -1) - log_q, 0))
    ess = np.median(1 / np.sum(weights**2, 0)) / len(weights)
    yield Row(
        "the same, phase on a circle", seconds, f"{nll(named(test), seen)(flow)}; ESS {ess:.2f}"
    )


def autoregression(rng):
    flow, seconds = trained(
        *simulators.autoregression(rng, 20_000), bounds=([-0.95, 0.3], [0.95, 2])
    )
    test = simulators.autoregression(rng, TEST_ROWS)
    yield Row("AR(1)", seconds, nll(*test, simulators.autoregression_log_prob(*test))(flow))


def trials(rng):
    spaces = {"space": {"wide": gx.Categorical(2)}, "cond_space": gx.Set()}
    model, seconds = trained(*simulators.trials(rng, 20_000), **spaces)
    seen, grid = simulators.trials(rng, 200)[1], np.arange(-5, 5, 0.1)[:, None]
    chances = 0.1 * np.exp(model.log_prob({"mean": grid, "wide": 1}, cond=seen)).sum(0)
    error = np.abs(chances - np.array([simulators.chance_of_wide(draws) for draws in seen])).mean()
    yield Row("3 to 30 trials", seconds, f"a spread's probability is off by {error:.3f}")


def run(options):
    rng, task = np.random.default_rng(0), np.load(options.data / "two_moons.npz")
    references, seen = task["reference_samples"][:, :200], task["observations"].reshape(-1, 1, 2)
    on_references = nll(references.reshape(-1, 2), np.repeat(seen, 200, 1).reshape(-1, 2))
    yield from compare("two moons", *simulators.two_moons(rng, 10_000), on_references, ["NPE"])
    yield from trials(rng)


def further(options):
    rng = np.random.default_rng(0)
    yield from sinusoid(rng)
    yield from autoregression(rng)
    for simulate in (
        simulators.gaussian_linear,
        simulators.gaussian_mixture,
        simulators.bernoulli_glm,
    ):
        name, data = simulate.__name__.replace("_", " "), simulate(rng, 10_000)[:2]
        yield from compare(name, *data, nll(*simulate(rng, TEST_ROWS)))
