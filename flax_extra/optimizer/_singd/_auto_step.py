"""The step that `auto_singd` takes for one layer."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from flax_extra.optimizer._singd._factors import Factors, Structures

EPSILON = 1e-8
# A squared gradient below this share of its layer's mean is rounding noise, as an attention key's
# bias has. Adam would scale it up, and the layer's step would then depend on the order of a sum.
_NOISE = 1e-6
# The preconditioned step avoids the steep directions, so it can go this much further than Adam's.
_LENGTH = 1.6
# Adam's step is added in full once its root mean square is this far above that of pure noise.
_AGREEMENT = 0.25
# Muon's polynomial, which takes each singular value between 0 and 1 toward 1.
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_N_ITERATIONS = 2
_TINY = 1e-30


def layer_step(
    momentum: ArrayLike,
    structures: Structures,
    factors: Factors,
    ahead: Sequence[jax.Array],
    means: Sequence[jax.Array],
    squares: Sequence[jax.Array],
) -> list[jax.Array]:
    """Returns the step of a kernel and any bias, which are given as blocks of rows.

    Args:
        momentum: The decay of the gradients' average.
        structures: Those of `K` and `C`.
        factors: The layer's factors.
        ahead: The Nesterov momentum.
        means: Adam's first moment.
        squares: Adam's second moment.
    """
    square = jnp.concatenate(squares)
    mean_square = square.mean()
    # Entries near 1, so that their fourth powers neither overflow nor vanish.
    gradient = jnp.concatenate(ahead) * jax.lax.rsqrt(mean_square + _TINY)
    direction = _direction(structures, factors, gradient)
    floor = _NOISE * mean_square + EPSILON**2
    adam = jnp.concatenate(means) * jax.lax.rsqrt(square + floor)
    length = _root_mean_square(adam)

    # Whitening holds back the steepest directions, such as that of the data's mean, and the
    # weights may have far to go in those. Then the gradients agree, and Adam's step is long.
    length_of_noise = jnp.sqrt((1 - momentum) / (1 + momentum))
    share = jnp.clip((length - length_of_noise) / _AGREEMENT, 0, 1)
    step = direction * (_LENGTH * length / _root_mean_square(direction)) + share * adam
    return jnp.split(step, [len(ahead[0])]) if len(ahead) > 1 else [step]


def _direction(structures: Structures, factors: Factors, gradient: jax.Array) -> jax.Array:
    """`K orthogonalised(K' G C) C'`."""
    of_k, of_c = structures
    whitened = of_k.apply(of_c.apply(gradient, factors.c).T, factors.k)
    rows = of_k.apply(_orthogonalised(whitened), factors.k, transpose=True)
    return of_c.apply(rows.T, factors.c, transpose=True)


def _orthogonalised(matrix: jax.Array) -> jax.Array:
    """Evens out the larger singular values, and leaves the small ones in proportion."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    gram = matrix @ matrix.T
    # This bounds the top singular value more tightly than Muon's norm, which saves an iteration.
    bound = jnp.sqrt(jnp.square(gram).sum() + _TINY)
    matrix *= jax.lax.rsqrt(bound)
    gram /= bound
    a, b, c = _NEWTON_SCHULZ
    for iteration in range(_N_ITERATIONS):
        if iteration:
            gram = matrix @ matrix.T
        matrix = a * matrix + (b * gram + c * (gram @ gram)) @ matrix
    return matrix


def _root_mean_square(matrix: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.square(matrix).mean() + _TINY)
