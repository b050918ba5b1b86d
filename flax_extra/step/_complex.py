"""Makes complex weights descend.

JAX's gradient of a complex weight points uphill only once it is conjugated. Optax leaves that to
the user, so an optimizer may or may not do it, for each group of parameters.
"""

from collections.abc import Collection

import jax
import jax.numpy as jnp
import optax

from flax_extra._internal.trees import by_name, with_leaves
from flax_extra.step._optimizer import update_optimizer
from flax_extra.typing import Params, PyTree

# A schedule may begin at zero, and `optax.MultiSteps` waits.
_MAX_TRIAL_STEPS = 1000


def conjugated(grads: Params, paths: Collection[str]) -> Params:
    """Returns `grads` with the leaves at `paths` conjugated."""
    if not paths:
        return grads
    named = by_name(grads)
    return with_leaves(grads, {path: named[path].conj() for path in paths})


def needing_conjugation(
    optimizer: optax.GradientTransformationExtraArgs, shapes: Params
) -> frozenset[str]:
    """Returns the paths of the complex parameters whose gradients the optimizer takes as given."""
    named = by_name(shapes)
    paths = [path for path in named if jnp.issubdtype(named[path].dtype, jnp.complexfloating)]
    if not paths:
        return frozenset()
    try:
        moves = jax.jit(lambda: _first_moves(optimizer, shapes, paths))().tolist()
    except (TypeError, ValueError):
        # It needs more than a gradient, as SINGD does, and none of those conjugates.
        return frozenset(paths)
    return frozenset(path for path, move in zip(paths, moves, strict=True) if not move < 0)


def _first_moves(
    optimizer: optax.GradientTransformationExtraArgs, shapes: Params, paths: list[str]
) -> jax.Array:
    """Tries conjugated gradients of the distance to `1j`, and returns each leaf's imaginary move.

    That is positive unless the optimizer conjugates them back.
    """

    def loss(params: Params) -> jax.Array:
        leaves = [by_name(params)[path] for path in paths]
        return jnp.array([jnp.sum(x.real**2 + (x.imag - 1) ** 2) for x in leaves]).sum()

    params = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    value, grads = jax.value_and_grad(loss)(params)
    grads = conjugated(grads, paths)

    def is_waiting(carry: PyTree) -> jax.Array:
        _, moves, n_steps = carry
        waits: jax.Array = (moves == 0).any() & (n_steps < _MAX_TRIAL_STEPS)
        return waits

    def step(carry: PyTree) -> PyTree:
        state, moves, n_steps = carry
        updates, new_state = update_optimizer(
            optimizer, grads, state, params, {"value": value}, {"grad": grads, "value_fn": loss}
        )
        latest = jnp.array([by_name(updates)[path].imag.sum() for path in paths], moves.dtype)
        moves = jnp.where(moves == 0, latest, moves)
        return optax.tree.cast_like(new_state, state), moves, n_steps + 1

    start = (optimizer.init(params), jnp.zeros(len(paths)), 0)
    _, moves, _ = jax.lax.while_loop(is_waiting, step, start)
    return jnp.asarray(moves)
