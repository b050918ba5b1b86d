"""`normalize_lr_cov="spectral"`, against NumPy's singular values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flax_extra.optimizer import scale_by_singd, value_and_grad
from flax_extra.optimizer._singd._spectral import spectral_norm
from flax_extra.optimizer._singd._structures import BySize, as_structures
from tests.optimizer.cases import assert_close
from tests.optimizer.dense_singd import STRUCTURES, DenseSINGD
from tests.optimizer.test_structures import OwnDiagonal

pytestmark = pytest.mark.usefixtures("quick_compilation")
RNG = np.random.default_rng(0)
# Nearly equal columns of alternating sign: a spectral norm 40 times the largest entry.
CORRELATED = (3 * RNG.normal(size=(64, 1)) + 0.1 * RNG.normal(size=(64, 40))) * ([1, -1] * 20)


@pytest.mark.parametrize("name", [*STRUCTURES, OwnDiagonal(), BySize(16, 64)], ids=str)
def test_the_estimate_is_at_most_a_tenth_above_the_norm(name):
    structure, _ = as_structures((name, name))

    @jax.jit
    def both(rows):
        matrix = structure.gram(rows)
        return spectral_norm(structure, matrix, 40), structure.apply(jnp.eye(40), matrix)

    for rows in (CORRELATED, 1e14 * CORRELATED, RNG.normal(size=(64, 40))):
        estimate, dense = both(rows)
        assert 0.9999 < estimate / np.linalg.norm(np.asarray(dense, float), 2) < 1.1001
    assert both(0 * CORRELATED)[0] < 1e-30


def preconditioned(n_steps, **options):
    """Yields a fixed layer's gradient and its preconditioned gradient, at each step."""
    optimizer, params = scale_by_singd(**options), {"kernel": jnp.zeros((40, 2))}
    signs = np.sign(CORRELATED[:, :2] * CORRELATED[::-1, :2] + [0, 9])

    @jax.jit
    def step(state):
        loss_fn = functools.partial(
            lambda x, p: (x @ p["kernel"] * signs).sum(1).mean(), CORRELATED
        )
        _, grads, curvature = value_and_grad(loss_fn, state)(params)
        return grads["kernel"], *optimizer.update(grads, state, curvature=curvature)

    state = optimizer.init(params)
    for _ in range(n_steps):
        grad, update, state = step(state)
        yield signs / 64, np.asarray(grad), update["kernel"]


def test_diagonal_factors_follow_the_dense_implementation(float64):
    options = {"structures": ["diagonal"] * 2, "update_every": 1, "lr_cov": 0.7}
    oracle = DenseSINGD(normalize_lr_cov="spectral", **options)
    for g, grad, update in preconditioned(4, normalize_lr_cov="spectral", **options):
        assert_close(update, oracle.step(CORRELATED[:, None], g[:, None], grad))


def test_it_settles_where_the_largest_entry_diverges():
    options = {"update_every": 1, "lr_cov": 0.9, "damping": 0.1}
    *_, (_, _, unbounded) = preconditioned(80, normalize_lr_cov=True, **options)
    assert not np.isfinite(unbounded).all()
    *_, (g, grad, update) = preconditioned(80, normalize_lr_cov="spectral", **options)
    oracle = DenseSINGD(normalize_lr_cov="spectral", **options)
    *_, expected = (oracle.step(CORRELATED[:, None], g[:, None], grad) for _ in range(80))
    assert_close(update, expected, 1e-3 * abs(expected).max())
