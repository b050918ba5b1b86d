"""The step that `auto_singd` takes for the layers that it preconditions."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import auto_axes
from jax.typing import ArrayLike

from flax_extra.optimizer._singd._auto_factors import read_room
from flax_extra.optimizer._singd._batching import map_alike
from flax_extra.optimizer._singd._factors import Factors, Structures
from flax_extra.optimizer._singd._structures import Matrix, Structure
from flax_extra.optimizer._singd._transform import Seen, SINGDState
from flax_extra.typing import PyTree

EPSILON = 1e-8
# A squared gradient below this share of its layer's mean is rounding noise, as an attention key's
# bias has. Adam would scale it up, and the layer's step would then depend on the order of a sum.
_NOISE = 1e-6
# The preconditioned step avoids the steep directions, so it can go this much further than Adam's.
_LENGTH = 1.6
# A layer's agreement is how far the root mean square of Adam's step is above that of pure noise.
# The preconditioned step grows by this multiple of it,
_STRETCH = 2.5
# and between these two, Adam's step is added. Any sooner, it sets an LSTM back at a high rate.
_SOME_OF_ADAM, _ALL_OF_ADAM = 0.35, 0.6
# Muon's polynomial, which takes each singular value between 0 and 1 toward 1.
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
# The iterations cost the cube of a side, so a wider layer's columns are orthogonalised in groups.
_WIDEST = 1024
_TINY = 1e-30


class Moments(NamedTuple):
    """Averages of the gradients, by path or as one layer's matrices.

    Attributes:
        ahead: The Nesterov momentum.
        means: Adam's first moment.
        squares: Adam's second moment.
    """

    ahead: PyTree
    means: PyTree
    squares: PyTree


def length_of_noise(momentum: ArrayLike, n_steps: jax.Array) -> jax.Array:
    """The root mean square of Adam's step after this many gradients that are pure noise."""
    unfilled = momentum**n_steps
    return jnp.sqrt((1 - momentum) / (1 + momentum) * (1 + unfilled) / (1 - unfilled))


def layer_steps(
    moments: Moments, state: SINGDState, seen: Seen, noise: jax.Array
) -> dict[str, jax.Array]:
    """Returns the steps of the kernels and biases of the layers that were seen, by their paths."""
    compute = functools.partial(_layer_steps, seen)
    names = (name for layer in seen for name in (layer.name, layer.bias) if name)
    shardings = {name: jax.typeof(moments.means[name]).sharding for name in names}
    if axes := jax.sharding.get_abstract_mesh().explicit_axes:
        # A split kernel's product with itself has no explicit sharding, so XLA chooses.
        compute = auto_axes(compute, axes=axes, out_sharding=shardings)
    return compute(moments, state, noise)


def _layer_steps(
    seen: Seen, moments: Moments, state: SINGDState, noise: jax.Array
) -> dict[str, jax.Array]:
    structures = state.plan.structures
    layers = {}
    for layer, found in seen.items():
        room = state.factors[layer.name]._replace(momenta=None)
        factors = read_room(room, layer, found.layout, structures)
        matrices = (jnp.concatenate(found.layout.to_rows(layer, each), -2) for each in moments)
        layers[layer] = found.layout.sizes(layer)[0], (factors, Moments(*matrices))

    steps = {}
    for layer, step in map_alike(functools.partial(_step, structures, noise), layers).items():
        rows = jnp.split(step, [step.shape[-2] - 1], -2) if layer.bias else [step]
        for name, part in seen[layer].layout.from_rows(layer, rows).items():
            like = moments.means[name]
            steps[name] = part.astype(like.dtype).reshape(like.shape)
    return steps


def _step(structures: Structures, noise: jax.Array, layer: tuple[Factors, Moments]) -> jax.Array:
    factors, moments = layer
    mean_square = moments.squares.mean()
    # Entries near 1, so that their fourth powers neither overflow nor vanish.
    gradient = moments.ahead * jax.lax.rsqrt(mean_square + _TINY)
    direction = _direction(structures, factors, gradient)
    floor = _NOISE * mean_square + EPSILON**2
    adam = moments.means * jax.lax.rsqrt(moments.squares + floor)
    length = _root_mean_square(adam)

    agreement = jnp.maximum(jnp.minimum(length, 1) - noise, 0).astype(length.dtype)
    length *= _LENGTH * (1 + _STRETCH * agreement)
    # Whitening holds back the steepest directions, such as that of the data's mean, and the
    # weights may have far to go in those. Then the gradients agree, and Adam's step is added.
    share = jnp.clip((agreement - _SOME_OF_ADAM) / (_ALL_OF_ADAM - _SOME_OF_ADAM), 0, 1)
    step: jax.Array = direction * (length / _root_mean_square(direction)) + share * adam
    return step


def _direction(structures: Structures, factors: Factors, gradient: jax.Array) -> jax.Array:
    """`K orthogonalised(K' G C) C'`. The work is done on the shorter side."""
    if len(gradient) < gradient.shape[1]:
        flipped = factors._replace(k=factors.c, c=factors.k)
        return _direction(structures[::-1], flipped, gradient.T).T
    of_k, of_c = structures
    rows = of_k.apply(gradient.T, factors.k).T
    evened = _evened_whole if rows.shape[1] <= _WIDEST else _evened_in_groups
    return of_k.apply(evened(rows, of_c, factors.c).T, factors.k, transpose=True).T


def _evened_whole(rows: jax.Array, of_c: Structure, c: Matrix) -> jax.Array:
    """`orthogonalised(rows C) C'`, with only two products of the size of `rows`."""
    gram = rows.T @ rows
    # Whitening magnifies the errors of an accelerator that rounds a product's operands.
    with jax.default_matmul_precision("highest"):
        gram = of_c.apply(of_c.apply(gram.T, c).T, c)
    half = of_c.apply(_evening(gram).T, c, transpose=True)
    return rows @ of_c.apply(half.T, c, transpose=True)


def _evened_in_groups(rows: jax.Array, of_c: Structure, c: Matrix) -> jax.Array:
    """The same for each of the fewest equal groups of the columns of `rows C`."""
    n_rows, n_columns = rows.shape
    n_groups = math.ceil(n_columns / _WIDEST)
    whitened = jnp.pad(of_c.apply(rows, c).T, [(0, -n_columns % n_groups), (0, 0)])
    groups = whitened.reshape(n_groups, -1, n_rows)
    evened = jax.vmap(lambda group: _evening(group @ group.T) @ group)(groups)
    return of_c.apply(evened.reshape(-1, n_rows)[:n_columns].T, c, transpose=True)


def _evening(gram: jax.Array) -> jax.Array:
    """From `W'W`, the matrix by which two Newton-Schulz iterations multiply `W`.

    They even out its larger singular values, and leave the small ones in proportion.
    """
    # This bounds the top singular value more tightly than Muon's norm, which saves an iteration.
    gram *= jax.lax.rsqrt(jnp.square(gram).sum() + _TINY)
    first = _polynomial(gram)
    return _polynomial(first @ gram @ first) @ first


def _polynomial(gram: jax.Array) -> jax.Array:
    """The matrix that one Newton-Schulz iteration multiplies by."""
    a, b, c = _NEWTON_SCHULZ
    return a * jnp.eye(len(gram), dtype=gram.dtype) + b * gram + c * (gram @ gram)


def _root_mean_square(matrix: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.square(matrix).mean() + _TINY)
