"""Identifies a model, a loss or an optimizer by the program that JAX makes of it.

That covers what no `repr` shows, such as a rate inside a closure or a global that a method reads,
and ignores what does not matter, such as names and addresses.

Stored folders hold these digests, so each function that is lowered here must keep its program, down
to the nesting of its results. That is why none of them calls the training step.
"""

import hashlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.errors import InvalidRngError

from flax_extra._internal.jax_internals import hidden_constants
from flax_extra.cross_validation._features import NumpyArray
from flax_extra.optimizer import value_and_grad
from flax_extra.random import into_collection
from flax_extra.step import Modes
from flax_extra.typing import Apply, Loss, Params, PyTree, Variables


def lower(function: Callable[..., PyTree], *arguments: PyTree) -> jax.stages.Lowered:
    """Makes a function's program, without compiling it."""
    # The text holds the function's name, which the lambda hides.
    return jax.jit(lambda *values: function(*values)).lower(*arguments)


def program_digest(program: jax.stages.Lowered) -> str:
    """Returns a hash of the text, followed by one of any large constants that it leaves out."""
    text = program.as_text()
    digest = hashlib.sha256(text.encode()).hexdigest()
    if "jax.const = true" not in text:
        return digest
    constants = hidden_constants(program)
    if constants is None:
        raise RuntimeError(
            f"JAX {jax.__version__} hides the arrays that a function closes over, so a stored "
            "model or loss could not be recognised: install an earlier JAX"
        )
    of_constants = hashlib.sha256()
    for constant in constants:
        if jnp.issubdtype(constant.dtype, jax.dtypes.prng_key):
            constant = jax.random.key_data(constant)
        of_constants.update(np.asarray(constant).tobytes())
    return f"{digest}+{of_constants.hexdigest()}"


def apply_with_key(
    apply: Apply, variables: Variables, x: NumpyArray, key: jax.Array, *, mutable: bool
) -> PyTree:
    """Calls a model with the random streams that it needs."""
    try:
        return apply(variables, x, rngs=into_collection(key, ["dropout"]), mutable=mutable)
    except InvalidRngError:
        rngs = into_collection(key, ["dropout", "params"])
        return apply(variables, x, rngs=rngs, mutable=mutable)


def initial_variables(model: Modes, key: jax.Array, x: NumpyArray) -> Variables:
    return model.init(into_collection(key, ["params", "dropout"]), x)


def in_both_modes(model: Modes, key: jax.Array, x: NumpyArray) -> PyTree:
    """Returns the initial variables, then the outputs and the changed state in each mode."""
    variables = initial_variables(model, key, x)
    outputs, state = apply_with_key(model.train_apply, variables, x, key, mutable=True)
    evaluated = apply_with_key(model.eval_apply, variables, x, key, mutable=False)
    return variables, ((outputs,), state), ((evaluated,), {})


def loss_gradient(loss: Loss, outputs: jax.Array, *targets: NumpyArray) -> PyTree:
    """Shows what the loss's value does not: a `stop_gradient`, or a custom derivative."""

    def mean(outputs: jax.Array) -> jax.Array:
        return jnp.sum(jax.tree.leaves(loss(outputs, *targets))[0], dtype=float)

    return jax.grad(mean)(outputs)


def first_update(
    model: Modes,
    optimizer: optax.GradientTransformation,
    key: jax.Array,
    variables: Variables,
    x: NumpyArray,
) -> PyTree:
    """Returns the optimizer's updates and state, for a loss that sums the outputs."""

    def total(params: Params) -> PyTree:
        current = {**variables, "params": params}
        outputs, _ = apply_with_key(model.train_apply, current, x, key, mutable=True)
        return outputs.sum()

    params = variables["params"]
    state = optimizer.init(params)
    extras = {}
    if is_plain_optax(state):
        value, grads = jax.value_and_grad(total)(params)
    else:
        value, grads, extras["curvature"] = value_and_grad(total, state)(params)
    update = optax.with_extra_args_support(optimizer).update
    try:
        return update(grads, state, params, value=value, grad=grads, value_fn=total, **extras)
    except TypeError:  # SAM says that it takes extra arguments, but refuses these.
        return update(grads, state, params)


def is_plain_optax(state: optax.OptState) -> bool:
    """Whether the optimizer with this state runs none of this library's code."""
    return not any(map(_is_ours, jax.tree.leaves(state, is_leaf=_is_ours)))


def _is_ours(node: object) -> bool:
    return type(node).__module__.startswith("flax_extra.")
