"""Rematerialises a function: it cuts its trace into segments, and checkpoints each.

The backward pass then holds the values that cross a cut, and the activations of one segment.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax

from flax_extra._internal import jaxpr as jaxprs
from flax_extra._internal.jax_internals import JaxprEqn
from flax_extra.step._dependence import Graph, Operation, Value, compute, graph_of
from flax_extra.step._memory._cuts import best_cuts

T = TypeVar("T")


class _Segment(NamedTuple):
    operations: Sequence[Operation]
    is_recomputed: bool


def rematerialised(function: Callable[[], T]) -> T:
    """Calls `function`, such that a backward pass computes most of its activations again."""
    jaxpr, rebuild = jaxprs.trace(function)
    graph = graph_of(jaxpr)
    operations = _in_lazy_order(graph)
    cuts = [0, *best_cuts(operations)]
    segments = []
    for start, end in itertools.pairwise(cuts):
        segments += _around(_stands_alone, operations[start:end])
    # The backward pass starts with the last segment, so recomputing that would save nothing.
    segments.append(_Segment(operations[cuts[-1] :], is_recomputed=False))
    result: T = rebuild(_run(segments, {}, graph.outputs, prevent_cse=True))
    return result


def _in_lazy_order(graph: Graph) -> list[Operation]:
    """Puts off what needs no product, such as a weight's cast or a mask, until its first use.

    It is then recomputed with the segment that reads it, and crosses no cut ahead of that.
    """
    ordered: list[Operation] = []
    waiting: dict[Operation | None, int] = {}
    for index, operation in enumerate(graph.operations):
        producers = [value.producer for value in operation.operands if value.producer]
        can_wait = not (jaxprs.holds_product(operation.eqn) or jaxprs.has_effects(operation.eqn))
        waiting[operation] = index
        if can_wait and all(producer in waiting for producer in producers):
            continue
        due = {}
        pending = [operation]
        while pending:
            if (needed := pending.pop()) in waiting:
                due[waiting.pop(needed)] = needed
                pending += [value.producer for value in needed.operands if value.producer]
        ordered += [due[position] for position in sorted(due)]
    return ordered + [graph.operations[index] for index in waiting.values()]


def _around(is_kept: Callable[[JaxprEqn], bool], operations: Sequence[Operation]) -> list[_Segment]:
    """Makes segments that recompute all but the operations that are kept."""
    runs = itertools.groupby(operations, lambda operation: is_kept(operation.eqn))
    return [_Segment(list(run), is_recomputed=not kept) for kept, run in runs]


def _run(
    segments: Sequence[_Segment],
    given: Mapping[Value, jax.Array],
    wanted: Sequence[Value],
    *,
    prevent_cse: bool,
) -> list[jax.Array]:
    last_read = {}
    for index, segment in enumerate(segments):
        for operation in segment.operations:
            last_read.update(dict.fromkeys(operation.operands, index))
    last_read.update(dict.fromkeys(wanted, len(segments)))

    known = dict(given)
    for index, (operations, is_recomputed) in enumerate(segments):
        results = [value for operation in operations for value in operation.results]
        crossing = [value for value in results if last_read.get(value, index) > index]
        if is_recomputed:
            segment_of = functools.partial(compute, operations, known, crossing)
            arrays = jax.checkpoint(segment_of, prevent_cse=prevent_cse)()
        else:
            arrays = compute(operations, known, crossing, _bind_with_recomputed_layers)
        known.update(zip(crossing, arrays, strict=True))
    return compute([], known, wanted)


def _bind_with_recomputed_layers(eqn: JaxprEqn, *operands: jax.Array) -> Sequence[jax.Array]:
    if not _is_layer_stack(eqn):
        return jaxprs.bind_in_context(eqn, *operands)
    layer = graph_of(jaxprs.bodies(eqn)[0])
    segments = _around(_must_run_as_written, layer.operations)
    # A loop keeps the compiler from sharing the two computations, unless it is unrolled.
    is_unrolled = not 0 < eqn.params["unroll"] < eqn.params["length"]

    def body(*arrays: jax.Array) -> list[jax.Array]:
        given = dict(zip(layer.inputs, arrays, strict=True))
        return _run(segments, given, layer.outputs, prevent_cse=is_unrolled)

    return jaxprs.scan_with_body(eqn, operands, body)


def _stands_alone(eqn: JaxprEqn) -> bool:
    return _must_run_as_written(eqn) or _is_layer_stack(eqn)


def _must_run_as_written(eqn: JaxprEqn) -> bool:
    """An effect must happen once, and the model's own `remat` has its own policy."""
    is_models_remat = eqn.primitive.name == "remat2" and jaxprs.holds_product(eqn)
    return is_models_remat or jaxprs.has_effects(eqn)


def _is_layer_stack(eqn: JaxprEqn) -> bool:
    """Whether it is a scan over layers or over time. One with no carry is a part of a layer."""
    if eqn.primitive.name != "scan":
        return False
    _, n_carried = jaxprs.scan_counts(eqn)
    return n_carried > 0 and jaxprs.holds_product(eqn)
