import jax
import numpy as np
import pytest

from gxflow.solvers import elimination


@pytest.mark.parametrize("size", [1, 3, 7])
def test_solves_determinants_and_gradients_match_numpy(size, x64):
    rng = np.random.default_rng(size)
    matrices, vectors = rng.normal(size=(20, size, size)), rng.normal(size=(20, size))

    @jax.jit
    @jax.vmap
    def run(a, b):
        log_determinant = elimination.log_determinant
        return elimination.solve(a, b), log_determinant(a), jax.grad(log_determinant)(a)

    solutions, logs, gradients = run(matrices, vectors)
    (signs, expected), inverses = np.linalg.slogdet(matrices), np.linalg.inv(matrices)
    np.testing.assert_allclose(solutions, np.einsum("nij,nj->ni", inverses, vectors))
    np.testing.assert_allclose(logs, np.where(signs > 0, expected, np.nan))
    np.testing.assert_allclose(gradients, inverses.swapaxes(1, 2))


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_a_solve_has_its_derivative_at_a_vector_of_zeros(size, x64):
    matrix = np.random.default_rng(size).normal(size=(size, size))
    jacobian = jax.jit(jax.jacfwd(elimination.solve, 1))(matrix, np.zeros(size))
    np.testing.assert_allclose(jacobian, np.linalg.inv(matrix))
