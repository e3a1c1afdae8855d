import numpy as np
import pandas as pd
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
