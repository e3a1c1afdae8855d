import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import gxflow as gx


@pytest.mark.slow
def test_a_distilled_density_is_as_close_as_it_says(key, tmp_path):
    @gx.register
    def stretch(t, x, cond):
        return (0.5 * cond - 0.3) * x

    flow = gx.ContinuousNormalizingFlow(stretch, 2, classes=2, transform=gx.Bounded(0.0, np.inf))
    fast = gx.distill_density(
        flow, key=key, cond=[0, 1], n=4000, steps=400, width=16, progress=False
    )
    gx.save(tmp_path / "fast.safetensors", fast)
    fast = gx.load(tmp_path / "fast.safetensors")

    labels = np.arange(2000) % 2
    truth = stats.lognorm(np.exp(0.5 * labels - 0.3)[:, None])
    x = truth.rvs((2000, 2), random_state=0)
    errors = np.abs(jax.jit(fast.log_prob)(x, cond=labels) - truth.logpdf(x).sum(1))
    assert errors.mean() == pytest.approx(fast.mean_error, rel=0.25)
    assert fast.flow_map.density_steps == 4
    assert fast.mean_error < min(0.05, fast.largest_error)
    with pytest.warns(RuntimeWarning, match="1 of 2 rows"):
        bad = fast.log_prob([[-1, 1], [np.nan, 1]], cond=0)
    np.testing.assert_array_equal(bad, [-np.inf, np.nan])


@pytest.mark.slow
def test_a_frame_model_is_refitted_and_exported_through_its_model_of_dicts(key):
    frame = pd.DataFrame({"mean": np.random.default_rng(0).normal(5, 2, 300)})
    options = {"key": key, "steps": 1, "progress": False}
    model = gx.train(frame, np.linspace(0, 1, 300), **options)
    straight = gx.reflow(model, cond=[0.2, 0.5, 0.8], n=300, **options)
    assert straight.sample(key, 2000, cond=0.5)["mean"].mean() == pytest.approx(5, abs=0.5)
    fast = gx.distill_density(model, cond=[0.2, 0.5, 0.8], n=300, **options)
    np.testing.assert_allclose(
        fast.log_prob(frame[:9], cond=0.5), model.log_prob(frame[:9], cond=0.5), atol=0.1
    )
    drawn = gx.export_sampler(straight).call(np.zeros((3, 2), "uint32"), np.full(3, 0.5, "f4"))
    assert drawn["mean"].shape == (3,)
