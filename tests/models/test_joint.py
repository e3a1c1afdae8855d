"""Categories and joint models, against enumeration and closed forms."""

import itertools

import jax
import numpy as np
import pytest
from scipy import stats

import gxflow as gx

RNG = np.random.default_rng(0)


def train(*data, **options):
    return gx.train(*data, **{"key": jax.random.key(0), "progress": False} | options)


@pytest.fixture(scope="module")
def tokens():
    labels = np.arange(6000) % 2
    first = RNG.random(6000) < np.where(labels, 0.9, 0.3)
    x = (first[:, None] + np.cumsum(RNG.random((6000, 3)) < [0, 0.2, 0.2], 1)) % 3
    space, method = gx.Series(gx.Categorical(3)), gx.DiscreteFlowMatching(attention=True)
    return train(x, labels, space=space, method=method, steps=250, batch_size=128)


@pytest.mark.parametrize(("steps", "guidance"), [(None, None), (2, 0.0)])
def test_probabilities_sum_to_one_and_are_those_of_the_samples(tokens, key, steps, guidance):
    options = {"cond": 1, "steps": steps, "guidance": guidance}
    grid = np.array(list(itertools.product(range(3), repeat=3)))
    probabilities = np.exp(jax.jit(jax.vmap(lambda x: tokens.log_prob(x, **options)))(grid))
    assert probabilities.sum() == pytest.approx(1, abs=1e-5)
    assert probabilities[grid[:, 0] == 1].sum() == pytest.approx(
        0.9 if guidance is None else 0.6, abs=0.06
    )
    samples = np.asarray(tokens.sample(key, 20_000, **options))
    np.testing.assert_allclose(
        np.bincount(samples @ [9, 3, 1], minlength=27) / 20_000, probabilities, atol=0.012
    )


def test_bad_tokens_and_observed_values_are_refused(tokens, key):
    assert tokens.log_prob([1, 1, 1], cond=1) == pytest.approx(np.log(0.9 * 0.8**2), abs=0.12)
    with pytest.raises(ValueError, match="3, which is out of range"):
        tokens.log_prob([0, 3, 1], cond=0)
    assert np.isnan(jax.jit(lambda x: tokens.log_prob(x, cond=0))(np.array([0, 3, 1])))
    with pytest.raises(ValueError, match="-1, which is out of range"):
        train(np.array([0, 1, -1]), space=gx.Categorical(2))
    with pytest.raises(ValueError, match="one for each column"):
        train(np.zeros((5, 3), int), space=gx.Categorical([2, 2]))
    with pytest.raises(ValueError, match="cannot learn categories"):
        train(np.array([0, 1, 1]), space=gx.Categorical(2), method=gx.IMM())
    for model in tokens, gx.ContinuousNormalizingFlow(lambda t, x, cond: x, 3, classes=2):
        with pytest.raises(ValueError, match=r"method=gx\.Joint"):
            model.sample(key, cond=0, observed=np.zeros(3))


@pytest.fixture(scope="module")
def joint(tmp_path_factory):
    """A mixture with an angle, and gaps in the training rows."""
    kind = (RNG.random(8000) < 0.3).astype(int)
    a = 3 * kind + RNG.normal(size=8000)
    x = {
        "kind": kind,
        "a": a,
        "b": a + 0.5 * RNG.normal(size=8000),
        "turn": RNG.vonmises(np.pi * kind, 4),
    }
    x = {name: np.where(RNG.random(8000) < 0.1, np.nan, column) for name, column in x.items()}
    path = tmp_path_factory.mktemp("joint") / "model"
    gx.save(
        path,
        train(
            x,
            method=gx.Joint(),
            space={"kind": gx.Categorical(2), "turn": gx.Circle()},
            steps=1500,
            batch_size=256,
        ),
    )
    return gx.load(path)


def test_conditionals_and_marginals_match_the_closed_form(joint):
    kind = (RNG.random(500) < 0.3).astype(int)
    a, turn = 3 * kind + RNG.normal(size=500), RNG.vonmises(np.pi * kind, 4)
    b = a + 0.5 * RNG.normal(size=500)
    parts = stats.norm.pdf(a[:, None], [0, 3]) * [0.7, 0.3]
    cases = [
        ({"a": a}, {}, np.log(parts.sum(1))),
        ({"b": b}, {"a": a}, stats.norm.logpdf(b, a, 0.5)),
        ({"kind": kind}, {"a": a}, np.log(parts[np.arange(500), kind] / parts.sum(1))),
        ({"turn": turn}, {"kind": kind}, stats.vonmises.logpdf(turn, 4, np.pi * kind)),
    ]
    for scored, observed, truth in cases:
        assert np.mean(truth - joint.log_prob(scored, observed=observed)) == pytest.approx(
            0, abs=0.05
        )


def test_observed_values_come_back_and_steer_the_rest(joint, key):
    observed = {"a": np.array([3.25, np.nan]), "kind": np.array([np.nan, 0])}
    x = jax.jit(lambda key: joint.sample(key, (1000, 2), observed=observed))(key)
    assert x["kind"].dtype == np.int32
    assert np.all((x["a"][:, 0] == 3.25) & (x["kind"][:, 1] == 0))
    np.testing.assert_allclose(
        [x["b"].mean(0), x["kind"].mean(0)], [[3.25, 0], [0.99, 0]], atol=0.15
    )
    with pytest.raises(ValueError, match="entry 'a' is both scored and observed"):
        joint.log_prob({"a": 0.0}, observed={"a": 1.0})
    with pytest.raises(ValueError, match="extra entry 'c'"):
        joint.sample(key, observed={"c": 1.0})


@pytest.mark.slow
def test_small_data_starts_from_its_conditional_gaussians(key):
    covariance = 0.5 + 0.5 * np.eye(3)
    x = RNG.multivariate_normal(np.zeros(3), covariance, 1000)
    model = train(x, method=gx.Joint(), steps=1)
    samples = model.sample(key, 4000, observed=[np.nan, 2, np.nan])
    np.testing.assert_allclose(
        [samples.mean(0), samples.var(0)], [[1, 2, 1], [0.75, 0, 0.75]], atol=0.12
    )


def test_a_transformer_without_positions_follows_a_reordering(key):
    net = gx.Transformer((5, 2), 8, 1, positions=False, key=key)
    net = jax.tree.map(lambda a: a + RNG.normal(0, 0.1, a.shape).astype("f4"), net)
    x = RNG.normal(size=(5, 2)).astype("f4")
    np.testing.assert_allclose(net(0.5, x[::-1]), net(0.5, x)[::-1], atol=1e-5)
