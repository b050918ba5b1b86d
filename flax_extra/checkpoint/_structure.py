"""Checks stored arrays against a loop's state, and puts them into its tree structure."""

from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from flax_extra._internal.trees import KeyPath, by_name, classes_in, leaves, path_name, with_leaves
from flax_extra.random import into_collection
from flax_extra.state import Checkpoint
from flax_extra.typing import Init, PyTree, Variables

TREE_FIELDS = ("model_params", "model_state", "optimizer_state")

_PYTHON_NUMBERS = (bool, int, float, complex)
_DIFFERENCES_SHOWN = 5


def conform(stored: Checkpoint, template: Checkpoint) -> Checkpoint:
    """Returns `stored` with its arrays in the tree structures of `template`.

    Raises:
        ValueError: If a leaf is in only one of them, or differs in shape or dtype. One in half
            precision fits a float32 one, and is left as it is.
    """
    require_fit(stored, template)
    found = all_leaves(stored)
    wanted = all_leaves(template)
    structure = jax.tree.structure([getattr(template, field) for field in TREE_FIELDS])
    trees = jax.tree.unflatten(structure, [_like(found[at], leaf) for at, leaf in wanted.items()])
    return stored.replace(**dict(zip(TREE_FIELDS, trees, strict=True)))


def with_classes_of(target: Init | Variables | None, stored: Checkpoint) -> Checkpoint:
    """Puts the variables back into the target's own classes, of which storage keeps only names."""
    like = target if isinstance(target, Mapping) else _traced(target, stored)
    variables = stored.variables
    for collection in variables.keys() & like.keys():
        arrays = by_name(variables[collection])
        if classes_in(like[collection]) and arrays.keys() == by_name(like[collection]).keys():
            variables[collection] = with_leaves(like[collection], arrays)
    return stored.replace(model_params=variables.pop("params"), model_state=variables)


def _traced(init: Init | None, stored: Checkpoint) -> Variables:
    """Returns the shapes of the variables, if the loop has noted what `init` is called with."""
    call = stored.loop_state.get("init_call")
    if init is None or call is None:
        return {}
    inputs = [jax.ShapeDtypeStruct(shape, np.dtype(dtype)) for shape, dtype in call["inputs"]]

    def initialise(*inputs: jax.Array) -> Variables:
        return init(into_collection(jax.random.key(0), call["streams"]), *inputs)

    shapes: Variables = jax.eval_shape(initialise, *inputs)
    return shapes


def require_fit(stored: Checkpoint, template: Checkpoint) -> None:
    """Raises a `ValueError` that names the leaves in which the two differ, if there are any."""
    if differences := list(_differences(all_leaves(stored), all_leaves(template))):
        raise ValueError(_mismatch_message(stored.step, differences))


def all_leaves(checkpoint: Checkpoint) -> dict[KeyPath, PyTree]:
    """Returns the leaves of the three trees, by paths that start with the field's name."""
    return {
        path: leaf
        for field in TREE_FIELDS
        for path, leaf in leaves(getattr(checkpoint, field), (field,))
    }


def _differences(found: dict[KeyPath, object], wanted: dict[KeyPath, object]) -> Iterator[str]:
    for path in wanted | found:
        if path in found and path in wanted and _fits(found[path], wanted[path]):
            continue
        there, here = (
            _describe(side[path]) if path in side else "absent" for side in (found, wanted)
        )
        yield f"{path_name(path)} is {there} in the checkpoint but {here} here"


def _fits(stored: PyTree, wanted: PyTree) -> bool:
    if type(stored) in _PYTHON_NUMBERS or type(wanted) in _PYTHON_NUMBERS:
        # A Python number has no width, and becomes an array in the first step.
        return np.shape(stored) == np.shape(wanted) and _kind(stored) is _kind(wanted)
    if not (hasattr(stored, "dtype") and hasattr(wanted, "dtype")):
        return type(stored) is type(wanted)
    on_device = jax.dtypes.canonicalize_dtype(wanted.dtype, allow_extended_dtype=True)
    # Half-precision weights, and the moments that follow them, become float32 in a loop.
    is_widened = stored.dtype in (jnp.bfloat16, jnp.float16) and wanted.dtype == jnp.float32
    has_type = is_widened or stored.dtype in (wanted.dtype, on_device)
    return bool(stored.shape == wanted.shape and has_type)


def _kind(leaf: object) -> type | None:
    dtype = getattr(leaf, "dtype", type(leaf))
    kinds = (np.bool_, np.integer, np.floating, np.complexfloating)
    return next((kind for kind in kinds if jnp.issubdtype(dtype, kind)), None)


def _like(stored: object, wanted: object) -> object:
    if type(stored) in _PYTHON_NUMBERS and hasattr(wanted, "dtype"):
        return np.asarray(stored, wanted.dtype)
    return stored


def _describe(leaf: PyTree) -> str:
    return f"{leaf.dtype} of shape {tuple(leaf.shape)}" if hasattr(leaf, "dtype") else repr(leaf)


def _mismatch_message(step: int, differences: list[str]) -> str:
    lines = differences[:_DIFFERENCES_SHOWN]
    if len(differences) > len(lines):
        lines.append(f"and {len(differences) - len(lines)} more")
    return (
        f"the checkpoint of step {step} does not fit this model and optimizer: {'; '.join(lines)}. "
        "Use the ones that wrote it, or start a new run from its weights with "
        "init=reader.variables()"
    )
