"""Describes a cross-validation, so that a change is noticed in any later process."""

import functools
import hashlib
import sys
from collections.abc import Iterable
from typing import NamedTuple

import flax
import jax
import numpy as np
import optax

import flax_extra
from flax_extra.cross_validation._encoders import Encoder
from flax_extra.cross_validation._features import NumpyArray, Table, take_rows
from flax_extra.cross_validation._fit import check_one_array
from flax_extra.cross_validation._frames import (
    columns_of,
    is_data_frame,
    is_pandas_frame,
    unwrapped,
)
from flax_extra.cross_validation._problems import Problem
from flax_extra.cross_validation._programs import (
    first_update,
    in_both_modes,
    is_plain_optax,
    loss_gradient,
    lower,
    program_digest,
)
from flax_extra.cross_validation._recipe import Recipe
from flax_extra.cross_validation._splits import FoldRows
from flax_extra.precision import allowing_fused_attention, as_policy
from flax_extra.step import modes


class Setup(NamedTuple):
    """JSON values that differ whenever the folds' outputs could.

    A change in one entry can carry over to later ones, so the first that differs is the cause.

    Attributes:
        settings: The data, the splits and the learner's plain settings.
        programs: A digest of the model's program, the loss's and the optimizer's.
        versions: The packages whose upgrade may change a program.
        has_plain_optimizer: Whether the optimizer runs none of this library's code.
    """

    settings: dict[str, object]
    programs: dict[str, str]
    versions: dict[str, str]
    has_plain_optimizer: bool


def describe_setup(
    learner: Recipe, problem: Problem, x: Table, y: NumpyArray, splits: list[list[FoldRows]]
) -> Setup:
    """Describes a cross-validation, without compiling or training anything."""
    rows = splits[0][0].train
    batch = rows[: learner.batch_size]
    inputs = Encoder.fit(take_rows(x, rows), preprocess=learner.preprocess)(take_rows(x, batch))[:]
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
    }
    versions = {
        "JAX version": jax.__version__,
        "Flax version": flax.__version__,
        "Optax version": optax.__version__,
        "flax_extra version": flax_extra.__version__,
    }
    model = modes(learner.model)
    run_model = functools.partial(in_both_modes, model)
    update = functools.partial(first_update, model, learner.optimizer)
    gradient = functools.partial(loss_gradient, problem.loss)
    targets = problem.training_targets(y[batch])
    key = jax.random.key(0)
    with allowing_fused_attention(as_policy(learner.precision)):
        variables, ((outputs,), _), _ = jax.eval_shape(run_model, key, inputs)
        check_one_array(outputs)
        lowered = {
            "model": lower(run_model, key, inputs),
            "loss": lower(problem.loss, outputs, *targets),
            "loss gradient": lower(gradient, outputs, *targets),
            "optimizer": lower(update, key, variables, inputs),
        }
    programs = {name: program_digest(program) for name, program in lowered.items()}
    if problem.classes is None and learner.preprocess:
        # The default loss gets standardised targets, and the same function from a user does not.
        programs["loss units"] = "standardised" if learner.loss is None else "original"
    state = jax.eval_shape(learner.optimizer.init, variables["params"])
    return Setup(settings, programs, versions, is_plain_optax(state))


def _precision(learner: Recipe) -> str:
    """Spells the policy as folders hold it, whatever its `repr` becomes."""
    if (policy := as_policy(learner.precision)) is None:
        return "None"
    return f"Policy(compute_dtype={policy.compute_dtype!r}, master_dtype={policy.master_dtype!r})"


def _table_parts(x: Table) -> list[NumpyArray]:
    if not is_data_frame(x):
        return [x]
    columns = columns_of(x)
    kinds = np.asarray(repr([(c.name, str(c.dtype), c.declared) for c in columns]))
    if is_pandas_frame(x):
        return [kinds, sys.modules["pandas"].util.hash_pandas_object(x, index=False).to_numpy()]
    if all(column.holds == "numbers" for column in columns):
        array = np.asarray(unwrapped(x))
        if array.dtype.kind in "biuf":  # Stored folders know such a frame by this array.
            return [array]
    parts = [kinds]
    for column in columns:
        if column.holds == "categories":
            parts.append(np.frombuffer(repr(column.cells()).encode(), np.uint8))
        else:
            parts.append(column.numbers())
    return parts


def _digest(arrays: Iterable[NumpyArray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return digest.hexdigest()
