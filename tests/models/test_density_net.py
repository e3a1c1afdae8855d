import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import gxflow as gx
from gxflow.models.density_net import Mixture
from gxflow.models.whitening import Affine
from gxflow.nn.summaries import Autocorrelations, PatchPyramid

RNG = np.random.default_rng(0)


def test_a_mixtures_field_carries_noise_to_the_mixture():
    means, directions = RNG.normal(size=(3, 2)), RNG.normal(size=(2, 2))
    variances, weights = RNG.uniform(0.1, 0.3, (3, 2)), np.array([0.3, 0.7])
    mixture = Mixture(
        *map(jnp.asarray, (np.log(weights), means, variances, directions)), (0, 1), (2,)
    )
    space = gx.Product({"x": gx.Real(), "angle": gx.Circle()}, {"x": 2, "angle": ()})
    path = gx.CosinePath()
    flow = gx.ContinuousNormalizingFlow(
        lambda t, x, cond: mixture.velocity(path.coefficients(t), x), 3, space=space
    )
    x, log_p = flow.sample_and_log_prob(jax.random.key(0), 50)
    turns = np.asarray(x["angle"]) + 2 * np.pi * np.arange(-1, 2)[:, None]
    truth = sum(
        w
        * stats.multivariate_normal(m[:2], np.diag(v[:2]) + np.outer(u, u)).pdf(x["x"])
        * stats.norm(m[2], v[2] ** 0.5).pdf(turns).sum(0)
        for w, m, v, u in zip(weights, means.T, variances.T, directions.T, strict=True)
    )
    np.testing.assert_allclose(log_p, np.log(truth), atol=0.02)  # the noise is uniform to 1.5%


def test_whitening_inverts_and_has_its_log_determinant():
    affine = Affine(*RNG.normal(size=(2, 4)), np.tril(RNG.normal(size=(4, 4)), -1))
    z = RNG.normal(size=4).astype("f4")
    x, log_determinant = affine.colour(0.7, z)
    np.testing.assert_allclose(affine.whiten(0.7, x)[0], z, atol=1e-5)
    jacobian = jax.jacfwd(lambda z: affine.colour(0.7, z)[0])(z)
    np.testing.assert_allclose(np.linalg.slogdet(jacobian)[1], log_determinant, atol=1e-5)


def test_summaries_find_an_autoregression_and_ignore_padding():
    x = RNG.normal(size=4000)
    for t in range(2, len(x)):
        x[t] += 0.5 * x[t - 1] - 0.3 * x[t - 2]
    partial = np.tanh(jax.jit(Autocorrelations())(np.r_[x, [np.nan] * 500])[-8:])
    np.testing.assert_allclose(partial, [0.5 / 1.3, -0.3, *[0] * 6], atol=0.05)

    pyramid, image = PatchPyramid((9, 7, 2), 2, key=jax.random.key(0)), RNG.normal(size=(9, 7, 2))
    image[6:] = np.nan
    gradient = jax.jit(jax.grad(lambda image: pyramid(image).sum()))(image)
    assert np.all(gradient[:6] != 0) and np.all(gradient[6:] == 0)
