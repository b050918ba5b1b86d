"""Computes large logits a block of rows at a time, with the losses and metrics that read them."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from flax_extra._internal import jaxpr as jaxprs
from flax_extra._internal.batch import Batch
from flax_extra._internal.jax_internals import MISSING
from flax_extra.step._dependence import Graph, Operation, Value, compute, graph_of
from flax_extra.step._memory._block_sums import summed_over_blocks
from flax_extra.step._memory._output_layer import Consumer, Link, OutputLayer, output_layers
from flax_extra.typing import PyTree

T = TypeVar("T")
Arrays = Mapping[Value, jax.Array]

# Fewer logits than this are not worth a loop's turn.
_BLOCK_LOGITS = 2**21
# Each block goes through the kernel and its gradient, which only enough rows pay for.
_ENOUGH_ROWS = 1024


def may_have_large_logits(weights: PyTree, batch: Batch) -> bool:
    """Tells from shapes alone, so that a small model is spared a look at its trace."""
    n_rows = batch.n_rows
    for leaf in jax.tree.leaves(batch):
        # Bytes are pixels, or else tokens of too few kinds.
        if jnp.issubdtype(leaf.dtype, jnp.integer) and leaf.dtype.itemsize > 1:
            n_rows = max(n_rows, leaf.size)
    for leaf in jax.tree.leaves(batch.targets):
        n_rows = max(n_rows, math.prod(leaf.shape[:-1]))
    sizes = [size for leaf in jax.tree.leaves(weights) for size in jnp.shape(leaf)]
    return n_rows * max(sizes, default=0) > _BLOCK_LOGITS and not MISSING


def with_blockwise_logits(
    function: Callable[[], T], n_shards: int, tapped: Sequence[jax.Array] = ()
) -> T:
    """Calls `function`, and never holds large logits that only losses and metrics read.

    Args:
        function: Runs a model, and its losses and metrics.
        n_shards: The number of devices among which the compiler will share the rows.
        tapped: The kernels whose products stay as they are, for SINGD to measure.
    """
    jaxpr, rebuild = jaxprs.trace(function)
    graph = graph_of(jaxpr)
    large = [layer for layer in output_layers(graph) if _n_blocks(layer, n_shards) > 1]
    identities = set(map(id, tapped))
    from_tapped = graph.depending_on(lambda value: id(value.constant) in identities)
    layers = [each for each in large if each.kernel not in from_tapped and _schedule(graph, [each])]
    schedule = _schedule(graph, layers) if layers else None
    if schedule is None:
        outputs = jaxprs.evaluate(jaxpr, [], {})
    else:
        before, after = schedule
        wanted = [value for layer in layers for value in layer.inputs]
        wanted += [value for operation in before for value in operation.results]
        known = dict(zip(wanted, compute(before, {}, wanted), strict=True))
        for layer in layers:
            totals = [consumer.total for consumer in layer.consumers]
            known.update(zip(totals, _totals(layer, known, n_shards), strict=True))
        outputs = compute(after, known, graph.outputs)
    result: T = rebuild(outputs)
    return result


def _schedule(
    graph: Graph, layers: Sequence[OutputLayer]
) -> tuple[list[Operation], list[Operation]] | None:
    """The operations that go before and after the layers, or `None` if they cannot be replaced."""
    totals = {consumer.total for layer in layers for consumer in layer.consumers}
    inputs = [value for layer in layers for value in layer.inputs]
    effects = [operation for operation in graph.operations if jaxprs.has_effects(operation.eqn)]
    shown = [value for operation in effects for value in operation.operands]
    needed = {*effects, *graph.leading_to([*graph.outputs, *shown, *inputs], totals.__contains__)}
    late = totals | graph.depending_on(totals.__contains__)
    if any(layer.product in needed for layer in layers) or late.intersection(inputs):
        return None
    operations = [operation for operation in graph.operations if operation in needed]
    before = [operation for operation in operations if late.isdisjoint(operation.operands)]
    after = [operation for operation in operations if not late.isdisjoint(operation.operands)]
    keeps_order = effects == list(filter(set(effects).__contains__, [*before, *after]))
    return (before, after) if keeps_order else None


def _n_blocks(layer: OutputLayer, n_shards: int) -> int:
    """The blocks of each device's rows. Logits no larger than their features stay whole."""
    n_rows = math.ceil(layer.n_rows / n_shards)
    is_real = jnp.issubdtype(layer.product.results[0].dtype, jnp.floating)
    if not is_real or layer.n_classes <= layer.width:
        return 1
    rows_of_block = max(_BLOCK_LOGITS // layer.n_classes, min(layer.width // 2, _ENOUGH_ROWS), 1)
    return math.ceil(n_rows / rows_of_block)


def _totals(layer: OutputLayer, known: Arrays, n_shards: int) -> list[jax.Array]:
    contracted = layer.dot.params["dimension_numbers"][0][1 - layer.kernel_index]
    features = jnp.moveaxis(known[layer.features], contracted, range(-len(contracted), 0))
    features = features.reshape(layer.n_rows, *features.shape[features.ndim - len(contracted) :])
    targets = [_targets(consumer, known) for consumer in layer.consumers]
    in_blocks = functools.partial(_in_blocks, n_shards, _n_blocks(layer, n_shards))
    blocks = jax.tree.map(in_blocks, (features, targets))
    by_class = [[jnp.asarray(known[v], v.dtype) for v in r.by_class] for r in layer.consumers]

    def of_block(block: PyTree, shared: PyTree) -> list[jax.Array]:
        logits = _product(layer, block[0], shared[0])
        return list(map(functools.partial(_total, logits), layer.consumers, block[1], shared[1]))

    def of_shard(blocks: PyTree) -> list[jax.Array]:
        return summed_over_blocks(of_block, blocks, (known[layer.kernel], by_class))

    if n_shards == 1:
        return of_shard(jax.tree.map(lambda leaf: leaf[0], blocks))
    # Each device loops over its own rows, and the gradients are exchanged once, at the end.
    return [totals.sum() for totals in jax.vmap(of_shard)(blocks)]


def _in_blocks(n_shards: int, n_blocks: int, rows: jax.Array) -> jax.Array:
    """Reshapes to `[shards, blocks, rows, ...]`. Rows of zeros fill up, and do not count."""

    def split(array: jax.Array, axis: int, n_parts: int) -> jax.Array:
        padding = [(0, 0)] * array.ndim
        padding[axis] = (0, -array.shape[axis] % n_parts)
        shape = (*array.shape[:axis], n_parts, -1, *array.shape[axis + 1 :])
        return jnp.pad(array, padding).reshape(shape)

    return split(split(rows, 0, n_shards), 1, n_blocks)


def _targets(consumer: Consumer, known: Arrays) -> tuple[jax.Array, jax.Array]:
    """The labels of the product's own rows, and which of those count."""

    def of_product(array: jax.Array) -> jax.Array:
        class_axis = array.ndim - 1
        for link in reversed(consumer.links):
            array = _moved_back(link, array)
            class_axis = link.class_axis
        array = jnp.moveaxis(array, class_axis, -1)
        return array.reshape(-1, array.shape[-1])

    labels = jnp.asarray(known[consumer.labels])
    counted = jnp.asarray(known[consumer.counted])
    are_classes = labels.shape == counted.shape
    labels = of_product(labels[..., None])[:, 0] if are_classes else of_product(labels)
    return labels, of_product(counted[..., None])[:, 0]


def _moved_back(link: Link, array: jax.Array) -> jax.Array:
    """Undoes what a link does to the rows. Those that it drops get zeros."""
    params = link.operation.params
    shape = list(link.logits.shape)
    match link.operation.name:
        case "transpose":
            return jnp.moveaxis(array, range(array.ndim), params["permutation"])
        case "slice":
            limits = zip(params["start_indices"], params["limit_indices"], shape, strict=True)
            padding = [(start, size - limit) for start, limit, size in limits]
            padding[link.class_axis] = (0, 0)
            return jnp.pad(array, padding)
    shape[link.class_axis] = -1
    return array.reshape(shape)


def _product(layer: OutputLayer, features: jax.Array, kernel: jax.Array) -> jax.Array:
    """The logits of a block, as `[rows, classes]`."""
    contracted = layer.dot.params["dimension_numbers"][0][layer.kernel_index]
    numbers = (tuple(range(1, features.ndim)), contracted), ((), ())

    def multiply(left: jax.Array, right: jax.Array, **changes: object) -> jax.Array:
        return jaxprs.bind(layer.dot.eqn, left, right, dimension_numbers=numbers, **changes)[0]

    if layer.product is layer.dot:
        return multiply(features, kernel)
    # Under mixed precision the logits are wide, and the backward products are still narrow.
    narrow = functools.partial(multiply, preferred_element_type=kernel.dtype)
    product = jax.custom_jvp(lambda left, right: multiply(left, right))
    product.defjvps(
        lambda tangent, logits, _, right: narrow(tangent, right).astype(logits.dtype),
        lambda tangent, logits, left, _: narrow(left, tangent).astype(logits.dtype),
    )
    logits: jax.Array = product(features, kernel)
    return logits


def _total(
    logits: jax.Array,
    consumer: Consumer,
    targets: tuple[jax.Array, jax.Array],
    by_class: Sequence[jax.Array],
) -> jax.Array:
    """One consumer's sum over a block."""
    unused = iter(by_class)
    for operation, _, class_axis, others in consumer.links:
        if operation.name == "slice":
            start = operation.params["start_indices"][class_axis]
            limit = operation.params["limit_indices"][class_axis]
            logits = lax.slice_in_dim(logits, start, limit, axis=1)
        elif others:
            operands = [
                logits if other is None else jnp.broadcast_to(next(unused).ravel(), logits.shape)
                for other in others
            ]
            [logits] = jaxprs.bind_in_context(operation.eqn, *operands)
    labels, counted = targets
    assert consumer.total.producer is not None
    with jaxprs.context_of(consumer.total.producer.eqn):
        return jnp.where(counted, consumer.terms(logits, labels, *unused), 0).sum()
