"""A trained model's outputs for new inputs."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import jax

from flax_extra._internal.batch import Batch, Keywords, row_arrays
from flax_extra._internal.checks import whole_number
from flax_extra._internal.trees import classes_in, is_record
from flax_extra.data import ArrayData, Split, as_arrays, inputs_of
from flax_extra.evaluation._runner import BatchRunner, joined, placement_for
from flax_extra.precision import Policy, as_policy
from flax_extra.sharding import Peers, recorded_splits
from flax_extra.state import Checkpoint
from flax_extra.step import Forward, check_function
from flax_extra.typing import Apply, Data, Devices, PyTree, Variables

_EMPTY = "inputs is empty: the iterator gave nothing; it may have been used up"


def predict(
    apply: Apply,
    weights: Checkpoint | Variables,
    inputs: PyTree | Iterator[PyTree] | Data,
    *,
    targets: str | Sequence[str] | None = None,
    batch_size: int = 256,
    precision: Policy | str | None = None,
    devices: Devices = None,
) -> PyTree:
    """Runs a model on any number of examples, a batch at a time, and returns NumPy arrays.

    With several processes, give each the same inputs. They share the work, and each gets all the
    outputs.

    Args:
        apply: The model's `apply`. A switch such as `train` that is unbound is set to evaluation.
        weights: A checkpoint, whose `eval_variables` are used, or a model's variables.
        inputs: An array, a tuple of arguments or any pytree, with a row for each example. It may
            also be an iterator of such, for more than fits in memory, or a loader such as a task
            takes, whose targets are left out.
        targets: The entries to leave out of inputs that are a `Mapping`, as a task has them. The
            others are keyword arguments. A loader's `"labels"` need not be named.
        batch_size: The examples in a batch, over all devices. A loader keeps its own batches.
        precision: A `Policy` or a dtype's name, for mixed precision.
        devices: A list of devices, how many, or a mesh. By default those that trained the
            checkpoint, or else all.

    Returns:
        What `apply` returns, with the rows of all the batches joined in their order.

    Examples:
        >>> import numpy as np
        >>> from flax import linen as nn
        >>> model, x = nn.Dense(3), np.ones((1000, 2))
        >>> predict(model.apply, model.init(jax.random.key(0), x[:1]), x).shape
        (1000, 3)
    """
    check_function("apply", apply)
    whole_number("batch_size", batch_size)
    if not isinstance(weights, Checkpoint | Mapping):
        raise ValueError(
            "weights must be a Checkpoint or a model's variables, but got a "
            f"{type(weights).__name__}: for a stored run, pass a reader's read()"
        )
    if isinstance(weights, Checkpoint):
        variables: Variables = weights.eval_variables
        layout = weights.layout
        splits = recorded_splits(weights)
    else:
        variables = weights
        layout = None
        splits = {}
    forward = Forward(apply, as_policy(precision), None, None)

    def outputs_of(
        variables: Variables, rows: Batch, key: jax.Array, step: jax.Array, peers: Peers
    ) -> PyTree:
        try:
            outputs, _ = forward.call(variables, rows.inputs, {}, key)
        except TypeError:
            # Collators add this entry. A model that takes it has been given it.
            if not (isinstance(rows.given_inputs, Keywords) and "labels" in rows.given_inputs):
                raise
            outputs, _ = forward.call(variables, (inputs_of(rows.given_inputs, "labels"),), {}, key)
        _check_rows(outputs, rows)
        return peers.concatenate(outputs) if row_arrays(rows) else outputs

    batches, split = _batches(inputs, targets, batch_size)
    runner = BatchRunner(outputs_of, placement_for(layout, devices), warn=devices is not None)
    results = runner.results(variables, splits, batches, jax.random.key(0), 0, split=split)
    try:
        found = [outputs for _, outputs in results]
    except (TypeError, ValueError, AttributeError) as error:
        if any(map(is_record, classes_in(variables))):
            error.add_note(
                "If the weights were read from storage, named tuples stand in for their classes: "
                "pass the model's variables to the reader, as its target."
            )
        raise
    if not found:
        raise ValueError(_EMPTY)
    return joined(found, "predict")


def first_inputs(inputs: PyTree, n_rows: int) -> PyTree:
    """Returns up to `n_rows` of what `predict` takes, as one batch's inputs without labels."""
    is_loader = _is_loader(inputs)
    first = inputs
    if is_loader or isinstance(inputs, Iterator):
        first = next(iter(inputs), None)
        if first is None:
            raise ValueError(_EMPTY)
    if is_loader:
        first, _ = _without_targets(first, ())
        first = inputs_of(first, "labels") if isinstance(first, Keywords) else first
    return Batch(as_arrays(first), ()).map_rows(lambda rows: rows[:n_rows]).given_inputs


def _batches(
    inputs: PyTree, targets: str | Sequence[str] | None, batch_size: int
) -> tuple[Data, Split | None]:
    """Returns data of the inputs, and what makes a pair of each of its batches."""
    if _is_loader(inputs) or (targets is not None and isinstance(inputs, list | tuple)):
        return inputs, functools.partial(_without_targets, targets=targets or ())
    parts = inputs if isinstance(inputs, Iterator) else [inputs]
    if targets is not None:
        parts = (inputs_of(part, targets) for part in parts)
    return (batch for part in parts for batch in ArrayData(part, (), batch_size)), None


def _is_loader(inputs: object) -> bool:
    if isinstance(inputs, Iterator | Mapping | Sequence) or hasattr(inputs, "__array__"):
        return False
    return isinstance(inputs, Iterable) and jax.tree_util.all_leaves([inputs])


def _without_targets(batch: PyTree, targets: str | Sequence[str]) -> tuple[PyTree, PyTree]:
    if isinstance(batch, Mapping) or targets:
        return inputs_of(batch, targets), ()
    if type(batch) not in (tuple, list):
        return batch, ()
    if len(batch) not in (1, 2):
        raise ValueError(
            f"expected inputs or (inputs, targets) but got {len(batch)} items: "
            "group several inputs, as in ((a, b, c), ())"
        )
    return batch[0], ()


def _check_rows(outputs: PyTree, rows: Batch) -> None:
    for path, leaf in jax.tree.leaves_with_path(outputs) if row_arrays(rows) else ():
        if (shape := jax.numpy.shape(leaf))[:1] != (rows.n_rows,):
            raise ValueError(
                f"outputs{jax.tree_util.keystr(path)} has the shape {shape} for {rows.n_rows} "
                "examples, so it cannot be joined across batches: wrap apply to return only "
                "arrays with a row for each example"
            )
