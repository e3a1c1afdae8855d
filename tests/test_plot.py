import numpy as np
import pandas as pd
import pytest
from PIL import Image

import gxflow as gx

POINTS = np.random.default_rng(0).normal(size=(200, 2))


def test_density_shows_the_models_values():
    image = gx.plot.density(gx.Gaussian(2), POINTS, resolution=51).get_images()[0].get_array()
    np.testing.assert_allclose(image.max(), 1 / (2 * np.pi), rtol=0.01)


def test_panels():
    figure = gx.plot.path(gx.CosinePath(), POINTS, POINTS + 3, [0, 0.5, 1])
    np.testing.assert_allclose(figure.axes[2].collections[0].get_offsets(), POINTS + 3, atol=1e-5)
    frame = pd.DataFrame(POINTS, columns=["a", "b"]).assign(kind="x")
    shown = [ax for ax in gx.plot.corner(frame, frame).axes if ax.get_visible()]
    assert [ax.get_xlabel() for ax in shown] == ["", "a", "b"]
    assert len(gx.plot.loss({"step": np.arange(300), "loss": np.ones(300)}).lines) == 2


def test_tiles_run_along_rows():
    images = np.arange(1, 4, dtype=np.uint8)[:, None, None] * np.ones((3, 1, 2), np.uint8)
    np.testing.assert_array_equal(gx.plot.tile(images), [[1, 1, 2, 2], [3, 3, 0, 0]])


@pytest.mark.slow
def test_animation_has_a_frame_for_each_stage(key, tmp_path):
    animation = gx.plot.Animation(tmp_path / "a.gif", key=key, cond=np.arange(4))
    net = gx.PatchMixer((8, 8), 8, 1, classes=10, times=2, key=key)
    options = {"steps": 30, "batch_size": 8, "callbacks": [animation.callback(every=10)]}
    gx.train(*gx.datasets.digits(), key=key, method=gx.IMM(), net=net, **options)
    with Image.open(tmp_path / "a.gif") as gif:
        assert (gif.n_frames, gif.size) == (3, (16, 16))


def test_a_globe_puts_places_where_they_are():
    flow = gx.ContinuousNormalizingFlow(
        lambda t, x, cond: np.array([0.0, 0, 1]), 3, space=gx.Sphere()
    )
    mesh, points = gx.plot.globe(
        gx.Sphere.from_degrees([30], [-100]), flow, resolution=6
    ).collections
    np.testing.assert_allclose(np.degrees(points.get_offsets()), [[-100, 30]])
    assert np.all(np.diff(mesh.get_array(), axis=0) > 0)


def test_a_corner_plot_weighs_names_and_marks_several_posteriors():
    named = {"a": POINTS[:, 0], "b": POINTS[:, 1]}
    figure = gx.plot.corner(
        [named, named], truth={"b": 7.0, "a": 0.0}, weights=[None, POINTS[:, 0] > 0]
    )
    first, _, pair, _ = figure.axes
    assert all(bar.get_height() == 0 for bar in first.containers[1] if bar.get_x() < -0.3)
    assert (pair.get_ylabel(), pair.lines[1].get_ydata()[0]) == ("b", 7)
    assert pair.get_ylim()[1] > 7


def test_checks_show_their_bands():
    draws = np.random.default_rng(1).normal(size=(30, 200, 2))
    result = gx.metrics.calibration(draws, POINTS)
    band = gx.plot.coverage(result).collections[0].get_paths()[0].vertices
    np.testing.assert_allclose(np.abs(band[:, 1] - band[:, 0]), result.band)
    test = gx.metrics.HypothesisTest(2.0, np.linspace(0, 1, 99))
    assert gx.plot.hypothesis_test(test).lines[0].get_label() == "observed, p = 0.01"
