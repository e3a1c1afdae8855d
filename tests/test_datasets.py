import hashlib

import numpy as np
import pytest
from sklearn.datasets import make_moons, make_swiss_roll

import gxflow as gx


def test_swiss_roll_matches_scikit_learn_and_its_entropy(key):
    reference = make_swiss_roll(20_000, noise=0.5, random_state=0)[0][:, [0, 2]]
    reference = (reference - reference.mean(0)) / reference.std(0)
    for x in (gx.datasets.swiss_roll(key, 20_000), reference):
        assert -gx.datasets.swiss_roll_log_prob(x).mean() == pytest.approx(1.36, abs=0.02)
    grid = np.stack(np.meshgrid(*[np.linspace(-3, 3, 201)] * 2), -1)
    assert np.exp(gx.datasets.swiss_roll_log_prob(grid)).sum() * 0.03**2 == pytest.approx(
        1, abs=1e-3
    )


def test_toys_have_their_shapes(key):
    reference = make_moons(5000, noise=0.05, random_state=0)[0]
    assert gx.metrics.sliced_w2(gx.datasets.moons(key, 5000), reference, key=key) < 0.03
    radii = np.linalg.norm(gx.datasets.eight_gaussians(key, 100, scale=0.0), axis=1)
    np.testing.assert_allclose(radii, 5, rtol=1e-5)
    squares = np.unique(np.floor(gx.datasets.checkerboard(key, 1000)), axis=0)
    assert len(squares) == 8
    assert np.all(squares.sum(1) % 2 == 0)


def test_digits_are_uint8_images():
    images, labels = gx.datasets.digits()
    assert (images.shape, images.dtype, images.max(), labels.max()) == (
        (1797, 8, 8),
        np.uint8,
        255,
        9,
    )


def test_mnist_is_checked_then_cached(tmp_path, monkeypatch):
    images, labels = np.ones((3, 28, 28), np.uint8), np.arange(3, dtype=np.uint8)
    remote = tmp_path / "remote.npz"
    np.savez(remote, x_train=images, y_train=labels, x_test=images, y_test=labels)
    monkeypatch.setattr(gx.datasets, "MNIST_URL", remote.as_uri())
    monkeypatch.setattr(gx.datasets.platformdirs, "user_cache_path", lambda name: tmp_path / name)
    with pytest.raises(OSError, match="checksum"):
        gx.datasets.mnist()
    digest = hashlib.sha256(remote.read_bytes()).hexdigest()
    monkeypatch.setattr(gx.datasets, "MNIST_SHA256", digest)
    np.testing.assert_array_equal(gx.datasets.mnist()[1], labels)
    remote.unlink()
    np.testing.assert_array_equal(gx.datasets.mnist(split="test")[0], images)
