"""Describes a cross-validation, so that a change is noticed in any later process.

A model, a loss or an optimizer is known by the program that JAX makes of it. That covers what
no `repr` shows, such as a rate inside a closure or a global that a method reads, and ignores
what does not matter, such as names and addresses.
"""

import hashlib
import sys
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
import optax

from flax_extra.cross_validation._features import Array, fit_encoder, is_frame, take
from flax_extra.cross_validation._learner import Learner
from flax_extra.cross_validation._problems import Problem
from flax_extra.cross_validation._splits import Split
from flax_extra.optimizer import value_and_grad
from flax_extra.precision import as_policy
from flax_extra.random import into_collection
from flax_extra.step import Forward, Streams, modes


def describe_setup(
    learner: Learner, problem: Problem, x: Any, y: Array, splits: list[list[Split]]
) -> dict[str, Any]:
    """Returns JSON values that differ whenever the folds' outputs could.

    A change in one entry can carry over to later ones, so the first that differs is the cause.
    """
    rows = splits[0][0].train
    batch = rows[: learner.batch_size]
    inputs = fit_encoder(take(x, rows), preprocess=learner.preprocess)(take(x, batch))
    return {
        "x": _digest(_table_parts(x)),
        "y": _digest([y] if problem.classes is None else [y, problem.classes]),
        "seed": int(learner.seed),
        "n_repeats": len(splits),
        "splits": _digest(rows for repeat in splits for split in repeat for rows in split),
        "n_epochs": int(learner.n_epochs),
        "batch_size": int(learner.batch_size),
        "preprocess": bool(learner.preprocess),
        "precision": repr(as_policy(learner.precision)),
        "JAX version": jax.__version__,
        **_programs(learner, problem, inputs, problem.training_targets(y[batch])),
    }


def _programs(
    learner: Learner, problem: Problem, x: Array, targets: tuple[Array, ...]
) -> dict[str, str]:
    init, train_apply, eval_apply = modes(learner.model)
    optimizer = optax.with_extra_args_support(learner.optimizer)

    def model(key: jax.Array, x: Array) -> Any:
        variables = init(into_collection(key, Streams().for_init), x)
        trained = Forward(train_apply, None, None, mutable=True)(variables, (x,), key)
        return variables, trained, Forward(eval_apply, None, None)(variables, (x,), key)

    def step(key: jax.Array, variables: Any, x: Array) -> Any:
        def total(params: Any) -> Any:
            forward = Forward(train_apply, None, None, mutable=True)
            outputs, _ = forward({**variables, "params": params}, (x,), key)
            return outputs[0].sum()

        params = variables["params"]
        state = optimizer.init(params)
        value, grads, curvature = value_and_grad(total, state)(params)
        return optimizer.update(grads, state, params, curvature=curvature, value=value)

    key = jax.random.key(0)
    variables, (outputs, _), _ = jax.eval_shape(model, key, x)
    return {
        "model": _program(model, key, x),
        "loss": _program(problem.loss, outputs[0], *targets),
        "optimizer": _program(step, key, variables, x),
    }


def _program(function: Callable[..., Any], *arguments: Any) -> str:
    text = jax.jit(lambda *values: function(*values)).lower(*arguments).as_text()
    return hashlib.sha256(text.encode()).hexdigest()


def _table_parts(x: Any) -> list[Array]:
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
