"""Recognises a sum that is divided by the weight which is returned with it."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from flax_extra.step._dependence import Value
from flax_extra.step._pooling import _rules
from flax_extra.step._pooling._kinds import Kind, Pooled, Shared

# The largest `x` for which `sum / (count + x)` counts as a guard against a count of zero.
_LARGEST_EPSILON = 1e-7


def is_sum_over(value: Value, count: Value, kinds: Mapping[Value, Kind]) -> bool:
    """Whether `value` is linear in sums over the examples that are divided by `count`."""
    kind = kinds[value]
    operation = value.producer
    if isinstance(kind, Shared):
        return kind.degree == 0
    if operation is None or operation.reads_rows:
        return False
    operands = operation.operands
    if _rules.is_true_division(operation) and kinds[operands[0]] == Pooled(1):
        return _are_same(_unguarded(operands[1]), count)
    if operation.name == "select_n" and _asks_if_empty(operands[0], count):
        return all(is_sum_over(case, count, kinds) for case in operands[1:])
    varies = [not isinstance(kinds[operand], Shared) for operand in operands]
    is_linear = _rules.is_linear(operation, varies)
    return is_linear and all(is_sum_over(operand, count, kinds) for operand in operands)


def _unguarded(divisor: Value) -> Value:
    """Takes `maximum(count, 1)` and `count + 1e-8` for `count`, where no weight can tell."""
    divisor = _uncast(divisor)
    operation = divisor.producer
    if operation is None or operation.name not in ("max", "add"):
        return divisor
    for count, guard in (operation.operands, operation.operands[::-1]):
        is_whole = jnp.issubdtype(_uncast(count).dtype, jnp.integer)
        limit = 1 if operation.name == "max" and is_whole else _LARGEST_EPSILON
        if 0 <= _number(guard) <= limit:
            return count
    return divisor


def _uncast(value: Value) -> Value:
    """Goes back through the operations that change no number."""
    while (operation := value.producer) is not None:
        is_cast = operation.name == "convert_element_type" and _rules.linear_operands(operation)
        if not (is_cast or operation.name == "stop_gradient"):
            break
        value = operation.operands[0]
    return value


def _number(value: Value) -> float:
    """The value of a real, scalar constant, or else NaN."""
    value = _uncast(value)
    if value.producer or value.is_argument or value.shape or np.iscomplexobj(value.constant):
        return np.nan
    return float(np.asarray(value.constant))


def _asks_if_empty(condition: Value, count: Value) -> bool:
    operation = condition.producer
    if operation is None or operation.name not in ("eq", "ne", "gt"):
        return False
    return _number(operation.operands[1]) == 0 and _are_same(operation.operands[0], count)


def _are_same(first: Value, second: Value) -> bool:
    """Whether two values are computed alike, as those of two calls of `mask.sum()` are."""
    pending: list[Sequence[Value]] = [(first, second)]
    seen = set()
    while pending:
        one, other = map(_uncast, pending.pop())
        if one is other or (one, other) in seen or _number(one) == _number(other):
            continue
        seen.add((one, other))
        a = one.producer
        b = other.producer
        if a is None or b is None or a.name != b.name or str(a.params) != str(b.params):
            return False
        if len(a.operands) != len(b.operands) or a.results.index(one) != b.results.index(other):
            return False
        pending.extend(zip(a.operands, b.operands, strict=True))
    return True
