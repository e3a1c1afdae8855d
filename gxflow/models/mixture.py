"""The exact field of a Gaussian mixture, as a starting point for a net."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.checks import device_floats
from .._core.frozen import Frozen
from ..paths import Coefficients
from ..storage import register

_MOST_COMPONENTS, _REFITS = 10, 6
_RIDGE = 1e-3  # keeps a component from collapsing on repeated values


@register
class MixtureField(Frozen):
    """The velocity that carries standard normal noise to a mixture, along any path."""

    log_weights: Float[Array, " k"]
    means: Float[Array, "k d"]
    variances: Float[Array, "k d"]
    axes: Float[Array, "k d d"]
    slopes: Float[Array, "c d"] | None = None  # how the means move with a real condition

    @staticmethod
    def regress(z: Float[np.ndarray, "n d"], cond: Float[np.ndarray, "n c"]) -> "MixtureField":
        """One Gaussian whose mean is linear in the condition."""
        centred = cond - cond.mean(0)
        gram = centred.T @ centred + np.eye(cond.shape[1])
        slopes = np.linalg.solve(gram, centred.T @ z)
        residuals = z - cond @ slopes
        covariance = np.atleast_2d(np.cov(residuals.T, ddof=cond.shape[1] + 1))
        spectrum = np.linalg.eigh(covariance[None] + _RIDGE * np.eye(z.shape[1]))
        return _on_device(np.zeros(1), residuals.mean(0)[None], *spectrum, slopes)

    @staticmethod
    def fit(z: Float[np.ndarray, "n d"]) -> "MixtureField":
        """An average of mixtures of about the size that BIC picks, which steadies the fit."""
        from sklearn.mixture import GaussianMixture

        def fitted(components: int, seed: int, rows: np.ndarray) -> GaussianMixture:
            return GaussianMixture(components, reg_covar=_RIDGE, random_state=seed).fit(rows)

        with warnings.catch_warnings(action="ignore"):  # an unconverged fit is still a fair start
            tried, scores = [], []
            largest = min(_MOST_COMPONENTS, len(z) // 20)
            while len(tried) < min(largest, np.argmin([*scores, np.inf]) + 3):
                tried.append(fitted(len(tried) + 1, 0, z))
                scores.append(tried[-1].bic(z))
            best, rng = int(np.argmin(scores)) + 1, np.random.default_rng(0)
            fits: list = [tried[best - 1]]
            if best > 1:
                subsets = (rng.permutation(z)[: round(0.85 * len(z))] for _ in range(_REFITS))
                fits += [fitted(best + i % 2, i, rows) for i, rows in enumerate(subsets)]
        weights, means, covariances = (
            np.concatenate([getattr(fit, name) for fit in fits])
            for name in ("weights_", "means_", "covariances_")
        )
        return _on_device(np.log(weights / len(fits)), means, *np.linalg.eigh(covariances))

    def __call__(self, at: Coefficients, x: Array, cond: Array | None) -> Array:
        means = self.means
        if self.slopes is not None and cond is not None:
            means += cond.ravel() @ self.slopes
        offsets = jnp.einsum("kde,d->ke", self.axes, x.ravel())
        offsets -= at.alpha * jnp.einsum("kde,kd->ke", self.axes, means)
        variances = at.alpha**2 * self.variances + at.sigma**2
        shares = jax.nn.softmax(
            self.log_weights - jnp.sum(offsets**2 / variances + jnp.log(variances), 1) / 2
        )
        rates = (at.d_alpha * at.alpha * self.variances + at.d_sigma * at.sigma) / variances
        spreading = jnp.einsum("kde,ke->d", self.axes, shares[:, None] * rates * offsets)
        return (at.d_alpha * shares @ means + spreading).reshape(x.shape)


def _on_device(*arrays: np.ndarray) -> MixtureField:
    return MixtureField(*map(device_floats, arrays))
