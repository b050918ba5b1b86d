"""Tells whether a resumed run has the model, the loss and the optimizer that it had.

Each is known by a hash of its trace. That sees a rate in a closure and a global that a method
reads, and overlooks names, comments and addresses.
"""

from collections.abc import Mapping
from typing import NamedTuple

import flax
import jax
import jax.numpy as jnp
import optax

from flax_extra import __version__
from flax_extra._internal import jaxpr
from flax_extra._internal.batch import Batch
from flax_extra._internal.jax_internals import MISSING, JaxprEqn
from flax_extra._internal.json_values import Json
from flax_extra.step import MODEL_CALL, DefaultStep, TaskStep
from flax_extra.training._digests import digest_of_values, digests
from flax_extra.training._template import Template
from flax_extra.typing import Variables

_LOSS_SCOPE = "flax_extra_loss"


class Fingerprint(NamedTuple):
    """Identifies a model, a loss, an optimizer or a user's step.

    Attributes:
        context: A hash of all else that the trace depends on. Where it differs, nothing is known.
        digest: A hash of the trace.
    """

    context: str
    digest: str


def fingerprints_of(
    step: TaskStep, template: Template, traced: jax.stages.Traced, batch: Batch, then: Json
) -> dict[str, Json]:
    """Returns JSON values to store, and to compare with those that were stored `then`, if any."""
    if MISSING:
        return {}
    own_shapes = [list(leaf.shape) for leaf in jax.tree.leaves(batch)]
    versions = [__version__, jax.__version__, flax.__version__, optax.__version__]
    platform = [*versions, template.placement.devices[0].platform]

    found = {}
    shapes = own_shapes
    if isinstance(step, DefaultStep):
        # On the shapes of the run's first batch, so that another batch size changes nothing.
        shapes = (then or {}).get("shapes", own_shapes)
        parts = _model_and_loss(step, template, batch, shapes)
        if not parts and shapes != own_shapes:
            shapes = own_shapes
            parts = _model_and_loss(step, template, batch, shapes)
        dtypes = [str(leaf.dtype) for leaf in jax.tree.leaves(batch)]
        context = digest_of_values((platform, shapes, dtypes))
        found = {name: Fingerprint(context, digest) for name, digest in sorted(parts.items())}

    # The update is read from the step's own trace, which costs no further one.
    sees_batch = not isinstance(step, DefaultStep) or step.optimizer_sees_batch
    parts = digests(traced.jaxpr, _update_or_none, with_rest=sees_batch)
    surroundings = (own_shapes, repr(template.placement.layout), parts.get(""), found)
    context = digest_of_values((platform, surroundings if sees_batch else None))
    name = "optimizer" if isinstance(step, DefaultStep) else "step"
    found[name] = Fingerprint(context, parts.get("update", ""))
    return {"shapes": shapes, "parts": {name: list(pair) for name, pair in found.items()}}


def changed_parts(then: Mapping[str, Json], now: Mapping[str, Json]) -> list[str]:
    """Names those of the model, the loss, the optimizer and the step that are known to differ."""
    changed = []
    for name, pair in now.get("parts", {}).items():
        new = Fingerprint(*pair)
        old = Fingerprint(*then.get("parts", {}).get(name, new))
        if old.context == new.context and old.digest != new.digest:
            changed.append(name)
    return changed


def _model_and_loss(
    step: DefaultStep, template: Template, batch: Batch, shapes: list[list[int]]
) -> dict[str, str]:
    """Traces the forward pass alone. Returns nothing if it does not take a batch of such shapes."""
    found = {}

    def loss(variables: Variables, rows: Batch, bits: jax.Array, number: jax.Array) -> object:
        key = jax.random.key(bits)
        with jax.named_scope(_LOSS_SCOPE):
            return step.loss_of(variables, rows, key, number)

    def trace() -> None:
        leaves, structure = jax.tree.flatten(batch)
        pairs = zip(shapes, leaves, strict=True)
        resized = [jax.ShapeDtypeStruct(shape, leaf.dtype) for shape, leaf in pairs]
        rows = jax.tree.unflatten(structure, resized)
        number = jax.ShapeDtypeStruct((), jnp.int32)
        traced = jaxpr.trace(loss, template.shapes.variables, rows, number, number)
        found.update(digests(traced.jaxpr, _model_or_loss))

    placement = template.placement
    try:
        placement.traced(lambda: placement.as_one_device(trace))
    except Exception:
        # The user's code may raise anything for shapes that the step never gives it. The step
        # itself has been traced, so the run is sound, and must not end for the sake of a notice.
        return {}
    return found


def _model_or_loss(eqn: JaxprEqn) -> str | None:
    if eqn.params.get("name") == MODEL_CALL:
        return "model"
    return "loss" if _LOSS_SCOPE in jaxpr.scopes_of(eqn) else None


def _update_or_none(eqn: JaxprEqn) -> str | None:
    # Quicker than `scopes_of`, which shows in a step of many equations.
    is_update = jaxpr.UPDATE_SCOPE in str(eqn.source_info.name_stack)
    return "update" if is_update else None
