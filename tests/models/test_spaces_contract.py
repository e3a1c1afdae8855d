"""What every kind of model promises in every space, as `train` builds it."""

import equinox as eqx
import jax
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import gxflow as gx

RNG, ROWS = np.random.default_rng(0), 50
POINTS = RNG.normal(size=(ROWS, 3)) + 1
ANGLES, KINDS = RNG.uniform(0, 360, (ROWS, 2)), RNG.integers(3, size=(ROWS, 3))
CONTINUOUS = {
    "bounded": (gx.Real(low=0), np.exp(POINTS[:, :2])),
    "torus": (gx.Circle(360), ANGLES),
    "sphere": (gx.Sphere(), POINTS / np.linalg.norm(POINTS, axis=1, keepdims=True)),
    "rotations": (gx.Rotations(), Rotation.from_rotvec(POINTS).as_matrix()),
    "image": (gx.Image(), RNG.normal(size=(ROWS, 2, 2))),
    "series": (gx.Series(), POINTS),
    "set": (gx.Set(), POINTS),
    "dict": ({"phase": gx.Circle(360)}, {"mass": POINTS[:, 0], "phase": ANGLES[:, 0]}),
}
DISCRETE = {
    "tokens": (gx.Series(gx.Categorical(3)), KINDS),
    "mixed": ({"kind": gx.Categorical(3)}, {"mass": POINTS[:, 0], "kind": KINDS[:, 0]}),
}
METHODS = {"flow": gx.FlowMatching(), "map": gx.MeanFlow(), "joint": gx.Joint()}
# Each case compiles for several seconds, so the quick tests take every model in two spaces.
CASES = [
    pytest.param(space, model, marks=() if space in ("dict", "tokens") else pytest.mark.slow)
    for space in CONTINUOUS | DISCRETE
    for model in METHODS
]


@pytest.fixture
def untrained(monkeypatch, key):
    """`train` with a random nudge in place of the steps, which would take long to compile."""

    def nudge(self, model, *arguments, **options):
        weights, rest = eqx.partition(model, gx.trainable(model))
        rng = np.random.default_rng(0)
        weights = jax.tree.map(lambda a: np.float32(rng.normal(np.asarray(a), 0.03)), weights)
        return gx.Result(eqx.combine(jax.device_put(weights), rest), {}, 0, {}, None)

    monkeypatch.setattr(gx.Trainer, "train", nudge)
    monkeypatch.setattr("gxflow.auto.train.with_density_steps", lambda model, *_: model)
    return lambda x, **options: gx.train(x, key=key, width=4, **options)


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_a_saved_model_scores_its_own_samples_inside_jit(name, kind, untrained, key, tmp_path):
    space, data = (CONTINUOUS | DISCRETE)[name]
    if name in DISCRETE and kind == "map":
        with pytest.raises(ValueError, match="cannot learn categories"):
            untrained(data, space=space, method=METHODS[kind])
        return
    gx.save(tmp_path / "model", untrained(data, space=space, method=METHODS[kind]))
    model = gx.load(tmp_path / "model")

    @eqx.filter_jit
    def both(model):
        x, log_p = model.sample_and_log_prob(key, 4)
        return x, log_p, jax.vmap(lambda x: model.log_prob(x, key=key))(x)

    x, log_p, scores = both(model)
    assert jax.tree.map(lambda a: a.shape, x) == jax.tree.map(lambda a: (4, *a.shape[1:]), data)
    model.space.check(np.asarray(model.space.pack(x, "x")), "x")
    assert np.isfinite(log_p).all()
    np.testing.assert_allclose(scores, log_p, atol=0.02)
