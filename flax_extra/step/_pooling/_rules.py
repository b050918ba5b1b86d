"""What each of JAX's primitives does with the rows of a batch, and where it is linear."""

import math
from collections.abc import Collection, Sequence

import jax.numpy as jnp

from flax_extra.step._dependence import Operation, Value


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


MIXES = 0
"""What `sweeps_after` says of an operation that does not keep the examples apart."""

COLLECTIVES = _names("all_gather all_to_all axis_index pmax pmin ppermute psum reduce_scatter")

# These treat all rows alike and apart, whenever their results have a single row axis.
_ROW_WISE = _names(
    """
    abs acos acosh add add_any and argmax argmin asin asinh atan atan2 atanh bessel_i0e bessel_i1e
    bitcast_convert_type broadcast_in_dim cbrt ceil clamp clz complex conj convert_element_type copy
    cos cosh custom_linear_solve device_put digamma div dot_general empty eq eq_to erf erf_inv erfc
    exp exp2 expm1 floor ge gt igamma igamma_grad_a igammac imag integer_pow iota is_finite le le_to
    lgamma log log1p log2 logistic lt lt_to lu_pivots_to_permutation max min mul name ne neg
    nextafter not one_minus_square optimization_barrier or polygamma population_count pow pvary
    random_bits random_clone random_fold_in random_gamma random_seed random_split random_unwrap
    random_wrap real reduce reduce_and reduce_max reduce_min reduce_or reduce_precision reduce_prod
    reduce_sum reduce_xor regularized_incomplete_beta rem reshard round rsqrt select_n
    sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt
    square squeeze stack stop_gradient sub tan tanh threefry2x32 transpose triangular_solve unstack
    xor zeta
    """
)
_ALONG_AXIS = _names("cumlogsumexp cummax cummin cumprod cumsum top_k")
_OF_MATRICES = _names("cholesky eig eigh geqrf householder_product lu qr svd")
_LINEAR_IN_ALL = _names("add add_any complex concatenate pad stack sub")
_LINEAR_IN_FIRST = _names(
    """
    broadcast_in_dim conj copy cumsum device_put dynamic_slice gather imag name neg pvary real
    reduce_sum reshape reshard rev sharding_constraint slice split squeeze stop_gradient tile
    transpose unstack
    """
)


def linear_operands(operation: Operation) -> Sequence[int]:
    """The operands that the operation only adds, moves or chooses among."""
    name = operation.name
    if name in _LINEAR_IN_ALL:
        return range(len(operation.operands))
    if name == "select_n":
        return range(1, len(operation.operands))
    if name == "scatter-add":
        return (0, 2)
    if name == "convert_element_type":
        before = operation.operands[0].dtype
        after = operation.results[0].dtype
        are_integers = jnp.issubdtype(before, jnp.integer) and jnp.issubdtype(after, jnp.integer)
        return (0,) if are_integers or jnp.issubdtype(after, jnp.inexact) else ()
    return (0,) if name in _LINEAR_IN_FIRST else ()


def is_true_division(operation: Operation) -> bool:
    return operation.name == "div" and jnp.issubdtype(operation.results[0].dtype, jnp.inexact)


def is_linear(operation: Operation, varies: Sequence[bool]) -> bool:
    """Whether the results are linear, plus a constant, in the operands that vary."""
    if operation.name in ("mul", "dot_general"):
        return sum(varies) <= 1
    if is_true_division(operation):
        return not varies[1]
    terms = linear_operands(operation)
    return all(index in terms for index, does_vary in enumerate(varies) if does_vary)


def sweeps_after(operation: Operation, sweeps: Sequence[int | None], n_rows: int) -> int | None:
    """How often the results' row axis runs through the examples, given the operands', or `MIXES`.

    Flattening `[time, rows]`, or joining two views of a batch, gives more than one sweep.
    """
    known = {count for count in sweeps if count is not None}
    first = next((value for value in operation.operands if value.has_rows), None)
    axis = 0 if first is None else first.row_axis or 0
    if operation.name == "concatenate" and operation.params["dimension"] == axis:
        return _sweeps_joined(operation, sweeps, axis)
    if len(known) > 1:
        return MIXES
    n_sweeps = next(iter(known), None)
    if first is None:
        return None if operation.name in _ROW_WISE else MIXES
    if operation.name == "reshape":
        return _sweeps_reshaped(operation, n_sweeps, n_rows)
    if operation.name in ("slice", "split") and _length(operation.results[0]) != _length(first):
        return _sweeps_taken(operation, n_sweeps or 1, axis)
    if operation.name == "tile":
        return (n_sweeps or 1) * int(operation.params["reps"][axis])
    keeps_length = all(_length(value) == _length(first) for value in operation.results)
    return n_sweeps if keeps_length and _keeps_rows_apart(operation, first, axis) else MIXES


def indexes_own_rows(operation: Operation, columns: Collection[int] | None) -> bool:
    """Whether a gather or a scatter takes its row from `columns`, which hold the rows' numbers."""
    array, indices, *_ = operation.operands
    indexed = _indexed_axes(operation)
    if columns is None:
        columns = range(len(indexed))
    return [indexed[i] for i in columns] == [array.row_axis] and _length(array) == _length(indices)


def _keeps_rows_apart(operation: Operation, first: Value, axis: int) -> bool:
    name = operation.name
    params = operation.params
    if name in _ALONG_AXIS:
        return bool(params.get("axis", -1) % len(first.shape) != axis)
    if name in _OF_MATRICES:
        return axis < len(first.shape) - 2
    if name == "gather" or name.startswith("scatter"):
        array = operation.operands[0]
        return not array.has_rows or array.row_axis not in _indexed_axes(operation)
    if name.startswith(("reduce_window", "select_and_")):
        return bool(params["window_dimensions"][axis] == 1)
    match name:
        case "concatenate" | "slice" | "split" | "dynamic_slice":
            return True  # The row axis has kept its length.
        case "dynamic_update_slice":
            return _length(operation.operands[1]) == _length(first)
        case "sort":
            return bool(params["dimension"] != axis)
        case "rev":
            return axis not in params["dimensions"]
        case "pad":
            return not any(params["padding_config"][axis])
        case "fft":
            return axis < len(first.shape) - len(params["fft_lengths"])
        case "conv_general_dilated":
            is_batch = axis == params["dimension_numbers"].lhs_spec[0]
            return is_batch and not operation.operands[1].has_rows
    return name in _ROW_WISE


def _indexed_axes(operation: Operation) -> Sequence[int]:
    numbers = operation.params["dimension_numbers"]
    if operation.name == "gather":
        return tuple(numbers.start_index_map)
    return tuple(numbers.scatter_dims_to_operand_dims)


def _length(value: Value) -> int | None:
    return None if value.row_axis is None else value.shape[value.row_axis]


def _sweeps_reshaped(operation: Operation, n_sweeps: int | None, n_rows: int) -> int | None:
    before = operation.operands[0]
    after = operation.results[0]
    if operation.params["dimensions"] is not None:
        return MIXES
    if n_sweeps is None and _length(before) == _length(after):
        return None
    # The entries keep their order, so the examples are gone through as often as before.
    in_all = math.prod(before.shape[: before.row_axis]) * (n_sweeps or 1)
    along_axis, rest = divmod(in_all, math.prod(after.shape[: after.row_axis]))
    if rest or not along_axis or (_length(after) or 0) % (along_axis * n_rows):
        return MIXES
    return along_axis


def _sweeps_joined(operation: Operation, sweeps: Sequence[int | None], axis: int) -> int:
    if not all(value.has_rows for value in operation.operands):
        return MIXES
    counts = [count or 1 for count in sweeps]
    lengths = {v.shape[axis] // count for v, count in zip(operation.operands, counts, strict=True)}
    return sum(counts) if len(lengths) == 1 else MIXES


def _sweeps_taken(operation: Operation, n_sweeps: int, axis: int) -> int:
    """A slice along the row axis keeps the examples apart if it takes whole sweeps."""
    sweep = operation.operands[0].shape[axis] // n_sweeps
    lengths = {value.shape[axis] for value in operation.results}
    if operation.name == "slice":
        start = operation.params["start_indices"][axis]
        doubled_start = operation.doubled_eqn.params["start_indices"][axis]
        strides = operation.params["strides"]
        if start % sweep or doubled_start != 2 * start or (strides and strides[axis] != 1):
            return MIXES
    length = lengths.pop()
    return MIXES if lengths or length % sweep else length // sweep
