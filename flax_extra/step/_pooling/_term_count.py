"""Reads from a loss how many terms it is a mean of, which SINGD scales its curvature by."""

import math

import numpy as np

from flax_extra._internal.jaxpr import PRODUCTS
from flax_extra.step._dependence import Operation, TraceMismatchError, Value
from flax_extra.step._pooling import _rules
from flax_extra.step._pooling._analysis import MEAN, Analysis, NoWholeError
from flax_extra.step._pooling._kinds import Pooled, Shared
from flax_extra.step._pooling._plan import Planner


def count_terms(planner: Planner, name: str) -> float | None:
    """Returns 1 for a sum, and else the examples or tokens that are averaged over, if it can tell.

    A mean over the features of an output, as a squared error takes, makes no more terms. A loss
    whose divisor is no constant is taken for a mean over all the positions of the outputs.
    """
    try:
        analysis = planner.analysis([name])
    except (NoWholeError, TraceMismatchError):
        return None
    last = analysis.graph.leading_to([analysis.results[MEAN, name]], lambda value: value.has_rows)
    pooling = [operation for operation in last if operation.reads_rows]
    operands = [value for operation in last for value in operation.operands]
    constants = [value for value in operands if value.producer is None and not value.shape]
    divisors = [value for value in constants if analysis.kinds[value] == Shared(degree=1)]
    if pooling and not divisors and _is_sum(analysis, last, pooling):
        return 1
    n_terms = _n_positions(analysis)
    if pooling and divisors:
        over_rows = max(abs(float(np.asarray(value.constant))) for value in divisors)
        within_row = max(_n_averaged(operation.operands[0]) for operation in pooling)
        n_terms = min(n_terms, round(over_rows * within_row))
    n_terms = max(n_terms, analysis.n_rows if pooling else 1)
    return n_terms * planner.batch.n_rows / analysis.n_rows if pooling else n_terms


def _is_sum(analysis: Analysis, last: list[Operation], pooling: list[Operation]) -> bool:
    """Whether the loss adds sums over the examples, and perhaps a penalty."""

    def is_linear(operation: Operation) -> bool:
        varies = [not isinstance(analysis.kinds[value], Shared) for value in operation.operands]
        return not any(varies) or _rules.is_linear(operation, varies)

    are_sums = all(analysis.kinds[op.results[0]] == Pooled(1) for op in pooling)
    return are_sums and all(is_linear(op) for op in last if op not in pooling)


def _n_positions(analysis: Analysis) -> int:
    """The examples, tokens or pixels that the model gives an output for."""
    counts = [math.prod(value.shape[:-1]) for value in analysis.graph.model_outputs]
    products = [op for op in analysis.graph.operations if op.name in PRODUCTS]
    # A last layer with one feature often has that axis squeezed out.
    for head in ([op for op in products if op.in_model] or products)[-1:]:
        shape = head.results[0].shape or (1,)
        axis = -1
        if head.name == "conv_general_dilated":
            axis = head.params["dimension_numbers"].out_spec[1]
        counts.append(math.prod(shape) // shape[axis])
    return max(counts, default=1)


def _n_averaged(value: Value) -> int:
    """How many entries each one of `value` is the mean of, as in `terms.mean(1).mean()`."""
    count = 1
    while (operation := value.producer) is not None and not operation.in_model:
        with_rows = [operand for operand in operation.operands if operand.has_rows]
        varies = [operand.has_rows for operand in operation.operands]
        if not (with_rows and _rules.is_linear(operation, varies)):
            break
        value = with_rows[0]
        total = value.producer
        if operation.name == "div" and total is not None and total.name == "reduce_sum":
            n_added = math.prod(total.operands[0].shape) // math.prod(value.shape)
            divisor = operation.operands[1]
            if not divisor.is_argument and np.array_equal(divisor.constant, n_added):
                count *= n_added
    return count
