import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import gxflow as gx

INDEX = np.arange(24).reshape(8, 3)


@pytest.mark.parametrize(
    ("size", "h", "expected"),
    [(4, 1.0, (0.37938, 0.22075, 0.4388)), (8, 2.0, (0.17038, 0.03915, 0.3242))],
)
def test_known_values(size, h, expected):
    kernels = gx.LaplaceKernel(bandwidth=h, norm=1), gx.RBFKernel(h), gx.EnergyKernel()
    found = [gx.mmd(np.sin(INDEX), np.cos(INDEX / 2), group_size=size, kernel=k) for k in kernels]
    np.testing.assert_allclose(found, expected, atol=6e-5)


KERNELS = [
    (gx.LaplaceKernel(3.0, norm=1), lambda d: np.exp(-np.abs(d).sum() / 3)),
    (gx.LaplaceKernel(2.0), lambda d: np.exp(-np.linalg.norm(d) / 2)),
    (gx.RBFKernel(2.0), lambda d: np.exp(-(d**2).sum() / 8)),
    (gx.LogKernel(2.0), lambda d: -np.log(1 + (d**2).sum() / 4)),
    (gx.EnergyKernel(), lambda d: -np.linalg.norm(d)),
]


@pytest.mark.parametrize(("kernel", "k"), KERNELS)
def test_matches_a_double_loop(kernel, k):
    a, b = np.random.default_rng(0).normal(size=(2, 12, 2, 2))
    pairs = [(i, j) for i in range(12) for j in range(12) if i // 3 == j // 3]
    expected = np.mean([k(a[i] - a[j]) + k(b[i] - b[j]) - 2 * k(a[i] - b[j]) for i, j in pairs])
    assert gx.mmd(a, b, group_size=3, kernel=kernel) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kernel", [kernel for kernel, _ in KERNELS])
def test_gradient_is_finite_at_zero_distance(kernel):
    same = np.ones((4, 3), "float32")
    assert np.isfinite(jax.grad(lambda a: gx.mmd(a, same, kernel=kernel))(same)).all()


def test_groups_must_divide_the_batch():
    with pytest.raises(ValueError, match="multiple of 3"):
        gx.mmd(INDEX, INDEX, group_size=3)


def test_large_sets_are_compared_in_bounded_memory():
    a, b = np.random.default_rng(0).normal(size=(2, 2000, 784)).astype("float32")
    memory = jax.jit(gx.mmd).lower(a, b).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**28
    a, b = a[:300, :200], b[:300, :200] + 0.5
    expected = 2 * cdist(a, b).mean() - cdist(a, a).mean() - cdist(b, b).mean()
    assert gx.mmd(a, b, kernel=gx.EnergyKernel()) == pytest.approx(expected, rel=1e-4)
