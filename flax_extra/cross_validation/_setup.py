"""Describes a cross-validation, so that a change is noticed in any later process.

A model, a loss or an optimizer is known by the program that JAX makes of it. That covers what
no `repr` shows, such as a rate inside a closure or a global that a method reads, and ignores
what does not matter, such as names and addresses. A program that includes this library's code,
such as SINGD's, may change with the library's version while its results do not. `reproduces`
settles that case by experiment.
"""

import dataclasses
import hashlib
import sys
import types
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from flax_extra.cross_validation._encoders import Encoder
from flax_extra.cross_validation._features import Array, Table, is_frame, take
from flax_extra.cross_validation._fit import Fold
from flax_extra.cross_validation._learner import Learner
from flax_extra.cross_validation._problems import Problem
from flax_extra.cross_validation._splits import Split
from flax_extra.optimizer import value_and_grad
from flax_extra.precision import allowing_fused_attention, as_policy
from flax_extra.random import into_collection
from flax_extra.step import Forward, Streams, modes, update_optimizer
from flax_extra.typing import Params, PyTree, Variables

# How far a fold's outputs may be from the stored ones, as a share of their largest deviation.
_TOLERANCE = 1e-4
# A relative change in the initial weights that stands for rounding, and a margin on its effect.
_ROUNDING, _ROUNDING_MARGIN = 1e-6, 10


class Setup(NamedTuple):
    """JSON values that differ whenever the folds' outputs could.

    A change in one entry can carry over to later ones, so the first that differs is the cause.

    Attributes:
        settings: The data, the splits and the learner's plain settings.
        programs: A digest of the model's program, the loss's and the optimizer's.
        library: A digest of this library's source.
        is_optimizer_foreign: Whether the optimizer runs none of this library's code.
    """

    settings: dict[str, object]
    programs: dict[str, str]
    library: str
    is_optimizer_foreign: bool


def describe_setup(
    learner: Learner, problem: Problem, x: Table, y: Array, splits: list[list[Split]]
) -> Setup:
    """Describes a cross-validation, without compiling or training anything."""
    rows = splits[0][0].train
    batch = rows[: learner.batch_size]
    inputs = Encoder.fit(take(x, rows), preprocess=learner.preprocess)(take(x, batch))[:]
    settings = {
        "x": _digest(_table_parts(x)),
        "y": _digest([y] if problem.classes is None else [y, problem.classes]),
        "seed": int(learner.seed),
        "n_repeats": len(splits),
        "splits": _digest(rows for repeat in splits for split in repeat for rows in split),
        "n_epochs": int(learner.n_epochs),
        "batch_size": int(learner.batch_size),
        "preprocess": bool(learner.preprocess),
        "precision": _precision(learner),
        "JAX version": jax.__version__,
    }
    with allowing_fused_attention(as_policy(learner.precision)):
        programs, is_foreign = _programs(
            learner, problem, inputs, problem.training_targets(y[batch])
        )
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    library = _digest(np.frombuffer(path.read_bytes(), np.uint8) for path in sources)
    return Setup(settings, programs, library, is_foreign)


def reproduces(
    learner: Learner, test_outputs: Callable[[Learner, Fold], Array], fold: Fold, stored: Array
) -> bool:
    """Trains a finished fold again, and says whether it gives the stored outputs up to rounding."""
    learner = dataclasses.replace(learner, on_step=None)
    try:
        found = test_outputs(learner, fold)
        if found.shape != stored.shape:
            return False
        distance = np.abs(found - stored).max()
        if distance <= _TOLERANCE * np.abs(stored - stored.mean()).max():
            return True
        # Long training amplifies rounding, so measure how much it does here.
        sensitivity = np.abs(test_outputs(_with_other_rounding(learner), fold) - found).max()
    except FloatingPointError:  # The stored fold did not diverge.
        return False
    if not distance <= _ROUNDING_MARGIN * sensitivity:
        return False
    warnings.warn(
        "output_dir holds folds from another version of flax_extra, and they are kept. Trained "
        f"again, {fold} differs from them by {distance:.2g}, while rounding alone moves it by "
        f"{sensitivity:.2g}, so a change to the model, the loss or the optimizer could go "
        "unnoticed: if you made one, choose another output_dir",
        stacklevel=5,
    )
    return True


def _with_other_rounding(learner: Learner) -> Learner:
    init, apply, eval_apply = modes(learner.model)

    def nudged(weights: jax.Array) -> jax.Array:
        if not jnp.issubdtype(weights.dtype, jnp.floating):
            return weights
        noise = jax.random.normal(jax.random.key(0), weights.shape, weights.dtype)
        return weights * (1 + _ROUNDING * noise)

    def nudged_init(*arguments: PyTree) -> Variables:
        variables = init(*arguments)
        return {**variables, "params": jax.tree.map(nudged, variables["params"])}

    model = types.SimpleNamespace(init=nudged_init, apply=apply, eval_apply=eval_apply)
    return dataclasses.replace(learner, model=model)


def _precision(learner: Learner) -> str:
    """Spells the policy as folders hold it, whatever its `repr` becomes."""
    if (policy := as_policy(learner.precision)) is None:
        return "None"
    return f"Policy(compute_dtype={policy.compute_dtype!r}, master_dtype={policy.master_dtype!r})"


def _programs(
    learner: Learner, problem: Problem, x: Array, targets: tuple[Array, ...]
) -> tuple[dict[str, str], bool]:
    """Returns the digests, and whether the optimizer runs none of this library's code."""
    init, train_apply, eval_apply = modes(learner.model)
    optimizer = optax.with_extra_args_support(learner.optimizer)

    def model(key: jax.Array, x: Array) -> PyTree:
        variables = init(into_collection(key, Streams().for_init), x)
        trained = Forward(train_apply, None, None, mutable=True)(variables, (x,), key)
        return variables, trained, Forward(eval_apply, None, None)(variables, (x,), key)

    def step(key: jax.Array, variables: Variables, x: Array) -> PyTree:
        def total(params: Params) -> PyTree:
            forward = Forward(train_apply, None, None, mutable=True)
            outputs, _ = forward({**variables, "params": params}, (x,), key)
            return outputs[0].sum()

        params = variables["params"]
        state = optimizer.init(params)
        if is_foreign:
            (value, grads), curvature = jax.value_and_grad(total)(params), None
        else:
            value, grads, curvature = value_and_grad(total, state)(params)
        given = {"value": value} | ({} if curvature is None else {"curvature": curvature})
        on_demand = {"grad": grads, "value_fn": total}
        return update_optimizer(optimizer, grads, state, params, given, on_demand)

    key = jax.random.key(0)
    variables, (outputs, _), _ = jax.eval_shape(model, key, x)
    state = jax.eval_shape(optimizer.init, variables["params"])
    is_foreign = not any(map(_is_ours, jax.tree.leaves(state, is_leaf=_is_ours)))
    programs = {
        "model": _program(model, key, x),
        "loss": _program(problem.loss, outputs[0], *targets),
        "optimizer": _program(step, key, variables, x),
    }
    return programs, is_foreign


def _is_ours(node: object) -> bool:
    return type(node).__module__.startswith("flax_extra.")


def _program(function: Callable[..., PyTree], *arguments: PyTree) -> str:
    text = jax.jit(lambda *values: function(*values)).lower(*arguments).as_text()
    return hashlib.sha256(text.encode()).hexdigest()


def _table_parts(x: Table) -> list[Array]:
    if not is_frame(x):
        return [x]
    kinds = [
        (name, str(c.dtype), list(getattr(c.dtype, "categories", []))) for name, c in x.items()
    ]
    rows = sys.modules["pandas"].util.hash_pandas_object(x, index=False)
    return [np.asarray(repr(kinds)), rows.to_numpy()]


def _digest(arrays: Iterable[Array]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return digest.hexdigest()
