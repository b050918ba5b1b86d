"""A trained model as one file, which runs without the model's code."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from flax_extra._internal import jaxpr
from flax_extra._internal.annotations import unboxed
from flax_extra._internal.batch import Batch, Keywords
from flax_extra._internal.checks import optional_import
from flax_extra._internal.files import local_folder, write_whole
from flax_extra._internal.json_values import decode, encode
from flax_extra._internal.trees import by_name, is_record, plain, to_host, with_leaves
from flax_extra._runtime.processes import gather_bytes, on_first
from flax_extra.data import as_batch
from flax_extra.evaluation._predict import first_inputs, predict
from flax_extra.precision import Policy, as_policy
from flax_extra.state import Checkpoint
from flax_extra.step import Forward
from flax_extra.typing import Apply, Data, PyTree, Variables

# The model as a function of its input arrays, each under its path among the arguments.
Model = Callable[[Mapping[str, jax.Array]], PyTree]

_N_ROWS_CHECKED = 8
_PLATFORMS = ("cpu", "cuda", "tpu")
_MOST_BYTES = 2**31 - 2**20  # A flatbuffer's limit, less room for the signature.
# Relative to the largest output. Two compilations round differently.
_TOLERANCE = 1e-3
_HALF_TOLERANCE = 5e-2
_MASK_SIZE = 1e8  # Larger values, such as -1e9, mask logits, and would excuse any error.


def export(
    apply: Apply,
    weights: Checkpoint | Variables,
    inputs: PyTree | Iterator[PyTree] | Data,
    path: str | os.PathLike[str],
    *,
    precision: Policy | str | None = None,
) -> None:
    """Writes a model and its weights as a serialised `jax.export.Exported`, of any batch size.

    `jax.export.deserialize(bytearray(content)).call(*inputs)` runs it, and needs only JAX and
    flatbuffers. The file is written once it has given what `predict` gives. With several
    processes, all of them call this and the first one writes.

    Args:
        apply: The model's `apply`. A switch such as `train` that is unbound is set to evaluation.
        weights: A checkpoint, whose `eval_variables` are used, or a model's variables.
        inputs: Real examples, as `predict` takes them. They fix the types and every axis but the
            first, and the file is checked on the first few.
        path: The file to write. It is replaced in one move.
        precision: A `Policy` or a dtype's name, for mixed precision.

    Raises:
        ValueError: If the file's outputs would differ from `predict`'s, or it would exceed 2 GiB.
    """
    optional_import("flatbuffers", needed_for="export")
    file = local_folder("path", path)
    sample = _sample(inputs)
    checks = [sample]
    if sample.n_rows > 1:
        checks.append(sample.map_rows(lambda rows: rows[-1:]))
    expected = [predict(apply, weights, x.given_inputs, precision=precision) for x in checks]
    variables = weights.eval_variables if isinstance(weights, Checkpoint) else weights
    model = _with_weights(Forward(apply, as_policy(precision), None, None), variables, sample)

    def write() -> None:
        with jax.set_mesh(_mesh_of_one_device(weights)):
            exported = _of_any_batch_size(model, sample)
            if (n_bytes := len(exported.mlir_module_serialized)) > _MOST_BYTES:
                raise ValueError(
                    f"the model takes {n_bytes / 2**30:.1f} GiB, and an export holds up to 2: give "
                    "it weights in half precision or quantized, or ship them with save_weights"
                )
            tolerance = _tolerance(model, sample)
        content = exported.serialize()
        loaded = jax.export.deserialize(content)
        with jax.set_mesh(None):  # As on a server.
            for batch, wanted in zip(checks, expected, strict=True):
                args, kwargs = _signature(batch)
                _check(loaded.call(*args, **kwargs), wanted, tolerance)
        write_whole(file, bytes(content))

    on_first(write)


def _mesh_of_one_device(weights: Checkpoint | Variables) -> Mesh | None:
    """The file is for one device, but a model's sharding constraints name the axes of its mesh."""
    layout = weights.layout if isinstance(weights, Checkpoint) else None
    trained_on = layout.devices if layout else None
    names = (trained_on if isinstance(trained_on, Mesh) else jax.sharding.get_mesh()).axis_names
    if not names:
        return None
    return Mesh(np.reshape(jax.local_devices()[:1], [1] * len(names)), names)


def _sample(inputs: PyTree) -> Batch:
    """Returns the first rows. Of a loader, each process would have read a share of its own."""
    batch = as_batch((first_inputs(inputs, _N_ROWS_CHECKED), ()), 1)
    if jax.process_count() == 1:
        return batch
    arrays, structure = jax.tree.flatten(batch)
    shared: Batch = jax.tree.unflatten(structure, decode(gather_bytes(encode(arrays))[0]))
    return shared


def _with_weights(forward: Forward, variables: Variables, sample: Batch) -> Model:
    held = {name: value for name, value in variables.items() if name != "losses"}
    # Annotations may name a mesh, and arrays lie on its devices.
    on_host = jax.tree.map(_on_host, unboxed(held))

    def model(arrays: Mapping[str, jax.Array]) -> PyTree:
        # Otherwise each load would fold the weights' transposes and casts into more constants.
        constants = jax.lax.optimization_barrier(on_host)
        key = jax.random.fold_in(jax.random.key(0), 1)  # That of `predict`'s first batch.
        outputs, _ = forward.call(constants, with_leaves(sample.inputs, arrays), {}, key)
        return _builtin(outputs)

    return model


def _of_any_batch_size(model: Model, sample: Batch) -> jax.export.Exported:
    [n_rows] = jax.export.symbolic_shape("batch")
    shapes = sample.map_rows(
        lambda rows: jax.ShapeDtypeStruct((n_rows, *rows.shape[1:]), rows.dtype),
        lambda whole: jax.ShapeDtypeStruct(whole.shape, whole.dtype),
    )
    has_rows = by_name(sample.map_rows(lambda _: True, lambda _: False).inputs)

    def row_by_row(arrays: Mapping[str, jax.Array]) -> PyTree:
        def on_one(row: dict[str, jax.Array]) -> PyTree:
            outputs = model({**arrays, **{name: array[None] for name, array in row.items()}})
            return jax.tree.map(lambda output: output[0], outputs)

        return jax.vmap(on_one)({name: arrays[name] for name in arrays if has_rows[name]})

    try:
        return _exported(model, shapes)
    except (TypeError, ValueError, NotImplementedError):
        # The model needs its batch size as a number, as `len(x)` does. So it is always given 1.
        return _exported(row_by_row, shapes)


def _exported(model: Model, shapes: Batch) -> jax.export.Exported:
    @jax.jit
    def call(*args: PyTree, **kwargs: PyTree) -> PyTree:
        return model(by_name((kwargs,) if kwargs else args))

    args, kwargs = _signature(shapes)
    with _without_source_paths():
        try:
            return jax.export.export(call, platforms=_PLATFORMS)(*args, **kwargs)
        except (ValueError, RuntimeError):  # Some kernels exist for one platform alone.
            return jax.export.export(call)(*args, **kwargs)


def _signature(batch: Batch) -> tuple[tuple[PyTree, ...], dict[str, PyTree]]:
    """Returns the positional and the keyword arguments of the exported function."""
    args = _builtin(batch.inputs)
    return ((), args[0]) if isinstance(batch.given_inputs, Keywords) else (args, {})


def _builtin(tree: PyTree) -> PyTree:
    """Puts dicts in place of classes, which the process that loads the file would not have."""

    def convert(node: PyTree) -> PyTree:
        return _builtin(node._asdict()) if is_record(node) else node

    return jax.tree.map(convert, plain(tree), is_leaf=is_record)


def _tolerance(model: Model, sample: Batch) -> float:
    """A model may compute in half precision by itself, whatever its weights and outputs are."""
    program = jax.make_jaxpr(model)(by_name(sample.inputs)).jaxpr
    is_half = jaxpr.computes_in(program, jnp.bfloat16) or jaxpr.computes_in(program, jnp.float16)
    return _HALF_TOLERANCE if is_half else _TOLERANCE


def _check(found: PyTree, expected: PyTree, tolerance: float) -> None:
    outputs = by_name({"outputs": found})
    for name, wanted in by_name({"outputs": expected}).items():
        given = np.atleast_1d(outputs[name])
        if given.shape != wanted.shape:
            difference = f"has the shape {given.shape}, and predict's {wanted.shape}"
        elif not _are_close(given, np.asarray(wanted), tolerance):
            largest = np.abs(given.astype(complex) - wanted.astype(complex)).max()
            difference = f"differs from predict's by up to {largest:.3g}"
        else:
            continue
        raise ValueError(
            f"nothing was exported, as the file's {name} {difference}: make each example's outputs "
            "independent of the batch's size and of its other examples, and use x.shape[0] for "
            "len(x)"
        )


def _are_close(found: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    if not jnp.issubdtype(expected.dtype, jnp.inexact):
        return np.array_equal(found, expected)
    wide = np.promote_types(expected.dtype, np.float32)
    wanted = expected.astype(wide)
    sizes = np.abs(wanted)
    scale = sizes[sizes < _MASK_SIZE].max(initial=0)
    return np.allclose(found.astype(wide), wanted, tolerance, tolerance * scale, equal_nan=True)


def _on_host(leaf: PyTree) -> PyTree:
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        bits = to_host(jax.random.key_data(leaf))
        with jax.set_mesh(None):
            return jax.random.wrap_key_data(jnp.asarray(bits), impl=jax.random.key_impl(leaf))
    return to_host(leaf)


@contextlib.contextmanager
def _without_source_paths() -> Iterator[None]:
    """JAX would note in the file where each operation was written, with the user's folders."""
    option = "jax_traceback_in_locations_limit"
    limit = getattr(jax.config, option)
    jax.config.update(option, 0)
    try:
        yield
    finally:
        jax.config.update(option, limit)
