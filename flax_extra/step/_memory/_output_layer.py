"""Finds, in a graph, the products whose logits only the library's losses and metrics read."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from flax_extra._internal import jaxpr as jaxprs
from flax_extra._internal.logits import Mark, Terms
from flax_extra.step._dependence import Graph, Operation, Value, graph_of

# These leave every entry as it is, and where it is.
_UNCHANGED = frozenset({"name", "copy", "sharding_constraint"})
_RESHAPES = frozenset({"reshape", "squeeze", "broadcast_in_dim"})
_ELEMENTWISE = frozenset(
    {"add", "sub", "mul", "div", "neg", "max", "min", "clamp", "select_n", "tanh", "logistic"}
    | {"convert_element_type", "reduce_precision", "stop_gradient"}
)


class Link(NamedTuple):
    """An operation between a product and a loss.

    Attributes:
        operation: It moves the logits, or changes each by itself.
        logits: The operand that holds them.
        class_axis: Where that operand has the classes.
        others: For an elementwise operation, each other operand as one value or one for each
            class, and `None` in the place of the logits.
    """

    operation: Operation
    logits: Value
    class_axis: int
    others: tuple[Value | None, ...] = ()


class Consumer(NamedTuple):
    """One call of a loss or a metric. `total` is the sum of the terms of the rows that count."""

    terms: Terms
    links: list[Link]  # From the product on.
    labels: Value
    counted: Value
    class_weights: list[Value]
    total: Value

    @property
    def by_class(self) -> list[Value]:
        """What it reads that is the same for all rows."""
        others = [value for link in self.links for value in link.others if value is not None]
        return [*others, *self.class_weights]


class OutputLayer(NamedTuple):
    """A product of rows of features with a kernel, and the consumers of its logits.

    Attributes:
        product: A `dot_general`, or a tuned or mixed-precision one.
        dot: The `dot_general` itself.
        kernel_index: Which of the two operands is the kernel.
    """

    product: Operation
    dot: Operation
    kernel_index: int
    consumers: list[Consumer]

    @property
    def features(self) -> Value:
        return self.product.operands[1 - self.kernel_index]

    @property
    def kernel(self) -> Value:
        return self.product.operands[self.kernel_index]

    @property
    def n_classes(self) -> int:
        return self.product.results[0].shape[-self.kernel_index]

    @property
    def n_rows(self) -> int:
        return math.prod(self.product.results[0].shape) // self.n_classes

    @property
    def width(self) -> int:
        return math.prod(self.kernel.shape) // self.n_classes

    @property
    def inputs(self) -> list[Value]:
        """All that the consumers' totals are computed from."""
        values = [self.features, self.kernel]
        for consumer in self.consumers:
            values += [consumer.labels, consumer.counted, *consumer.by_class]
        return values


def output_layers(graph: Graph) -> list[OutputLayer]:
    """Returns each product that some loss or metric reads. Other operations may read it too."""
    layers: dict[tuple[Operation, int], OutputLayer] = {}
    for terms, named, total in _calls(graph):
        links = []
        logits = named["logits"]
        class_axis = len(logits.shape) - 1
        while (link := _link_to(logits, class_axis)) is not None:
            links.append(link)
            logits = link.logits
            class_axis = link.class_axis
        layer = _layer_of(logits, class_axis)
        if layer is None:
            continue
        weights = [named["class_weights"]] if "class_weights" in named else []
        consumer = Consumer(terms, links[::-1], named["labels"], named["counted"], weights, total)
        layers.setdefault((layer.product, class_axis), layer).consumers.append(consumer)
    return list(layers.values())


def _calls(graph: Graph) -> Iterator[tuple[Terms, dict[str, Value], Value]]:
    """Yields each marked call's function, its values by their roles, and its total."""
    named: dict[Terms, dict[str, Value]] = defaultdict(dict)
    for operation in graph.operations:
        if (mark := _mark_of(operation)) is not None:
            named[mark.terms][mark.role] = operation.operands[0]
        if operation.name != "reduce_sum" or operation.results[0].shape:  # As under vmap.
            continue
        mark = _mark_of(operation.operands[0].producer)
        if mark is not None and mark.role == "terms":
            yield mark.terms, named.pop(mark.terms), operation.results[0]


def _mark_of(operation: Operation | None) -> Mark | None:
    name = operation.params.get("name") if operation else None
    return name if isinstance(name, Mark) else None


def _link_to(result: Value, class_axis: int) -> Link | None:
    """Goes back by one operation, if that keeps each row's logits together and apart."""
    operation = result.producer
    if operation is None or not operation.operands:
        return None
    first = operation.operands[0]
    if operation.name in _UNCHANGED:
        return Link(operation, first, class_axis)
    if operation.name == "transpose":
        return Link(operation, first, operation.params["permutation"][class_axis])
    if operation.name == "slice":
        is_dense = set(operation.params["strides"] or [1]) == {1}
        return Link(operation, first, class_axis) if is_dense else None
    if operation.name in _RESHAPES:
        keeps_classes = (
            class_axis == len(result.shape) - 1 and first.shape[-1:] == result.shape[-1:]
        )
        keeps_size = math.prod(first.shape) == math.prod(result.shape)
        is_plain = keeps_classes and keeps_size and _keeps_order(operation)
        return Link(operation, first, len(first.shape) - 1) if is_plain else None
    if operation.name not in _ELEMENTWISE:
        return None
    others = tuple(_by_class(operand, class_axis) for operand in operation.operands)
    if others.count(None) != 1:
        return None
    logits = operation.operands[others.index(None)]
    return Link(operation, logits, class_axis, others) if logits.shape == result.shape else None


def _keeps_order(reshape: Operation) -> bool:
    axes = reshape.params.get("broadcast_dimensions", ())
    is_transposing = reshape.name == "reshape" and reshape.params["dimensions"] is not None
    return not is_transposing and list(axes) == sorted(axes)


def _by_class(value: Value, class_axis: int | None) -> Value | None:
    """What `value` is a broadcast of, if that has one entry or one for each class."""
    if all(size == 1 or axis == class_axis for axis, size in enumerate(value.shape)):
        return value
    operation = value.producer
    if operation is None or operation.name != "broadcast_in_dim":
        return None
    axes = list(operation.params["broadcast_dimensions"])
    return _by_class(operation.operands[0], axes.index(class_axis) if class_axis in axes else None)


def _layer_of(logits: Value, class_axis: int) -> OutputLayer | None:
    product = logits.producer
    dot = product and _dot_in(product)
    if product is None or dot is None or class_axis not in (0, len(logits.shape) - 1):
        return None
    contracted, batched = dot.params["dimension_numbers"]
    # A product's result has the left operand's free axes, and then the right one's.
    kernel_index = 1 if class_axis else 0
    n_free = len(dot.operands[kernel_index].shape) - len(contracted[kernel_index])
    return None if any(batched) or n_free != 1 else OutputLayer(product, dot, kernel_index, [])


def _dot_in(operation: Operation) -> Operation | None:
    """The `dot_general` that an operation is, apart from derivative rules that are only faster."""
    if operation.name == "dot_general":
        return operation
    if operation.name not in jaxprs.CUSTOM_DERIVATIVES or jaxprs.is_opaque(operation.eqn):
        return None
    body = graph_of(jaxprs.bodies(operation.eqn)[0])
    inner = [inner for inner in body.leading_to(body.outputs) if inner.name != "name"]
    is_dot = [(dot.name, dot.operands) for dot in inner] == [("dot_general", body.inputs)]
    return inner[0] if is_dot else None
