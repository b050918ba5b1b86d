"""Puts the cause of a non-finite value into words."""

import linecache
from collections.abc import Iterator

from flax_extra._internal.jaxpr import PRODUCTS, Jaxpr
from flax_extra.diagnosis import _sources
from flax_extra.diagnosis._diagnosis import Phase
from flax_extra.diagnosis._non_finite import Blame, Cause

SMALLER_STEPS = "lower the learning rate, warm it up, or clip the gradients"
_OVERFLOWS = frozenset(
    {"add", "add_any", "sub", "mul", "square", "exp", "exp2", "expm1", "sinh", "cosh", "pow"}
    | {"convert_element_type", "reduce_sum", "reduce_prod", "cumsum", "cumprod", *PRODUCTS}
    | {"integer_pow"}
)
_POLES = frozenset({"0", "-0", "inf", "-inf"})


def place_of(jaxpr: Jaxpr, blame: Blame, phase: Phase, victim: str | None) -> str:
    """Names the array, or the module, the operation and the line."""
    cause = blame.cause
    if cause.argument is not None:
        return cause.argument
    equations = cause.equations
    operation = str(equations[-1].primitive.name)
    if phase == "backward":
        operation = _sources.forward_operation(jaxpr, equations[-1])
    if (function := _sources.jax_function(equations)) not in (None, operation):
        operation += f" (in {function})"
    if (frame := _sources.users_frame(equations)) is not None:
        operation += f" at {frame.code.co_filename}:{frame.line}, in {frame.code.co_qualname}"
    elif function := _sources.library_function(equations):
        operation += f" in {function}"
    if labels := _from_batch(cause):
        operation += f", for a value in {labels}"
    owner = victim if phase == "optimizer" else _sources.module_of(equations)
    return f"{owner}: {operation}" if owner else operation


def account_of(cause: Cause, phase: Phase) -> Iterator[str]:
    """Yields the line's text, what the operation did, and what may help."""
    if cause.argument is not None:
        yield f"{cause.argument} holds {cause.value} as {cause.dtype}, before the step begins."
        if cause.value == "NaN" and cause.argument.partition("/")[0] == "targets":
            yield (
                "If NaN marks a missing target, replace it before any arithmetic, as with "
                "jnp.nan_to_num(targets), and then mask the loss: a mask, a jnp.where or a "
                "jnp.nanmean on the result alone does not protect the gradient."
            )
        return
    frame = _sources.users_frame(cause.equations)
    if text := frame and linecache.getline(frame.code.co_filename, frame.line).strip():
        yield f"  line:  {text}"
    name = cause.equations[-1].primitive.name
    call = f"{name}({', '.join(cause.operands)})" if cause.operands else name
    loops = "".join(f", in iteration {index} of a loop" for index in cause.iterations)
    yield f"The first non-finite value that mattered: {call} gave {cause.value}{loops}."
    if name == "gather":
        yield "An index is out of range: check the labels and tokens against the model's sizes."
    elif phase == "optimizer":
        yield f"The loss and the gradients were finite: {SMALLER_STEPS}."
    elif name in _OVERFLOWS and "inf" in cause.value and not _POLES & set(cause.operands):
        advice = ", whose range ends at 65504: use bfloat16, or keep this part in float32"
        yield f"That is an overflow of {cause.dtype}{advice if cause.dtype == 'float16' else ''}."
    elif phase == "backward":
        yield (
            "The loss was finite, but not its gradient. Keep the operation's input away from "
            "such values: a jnp.where on its result alone does not protect the gradient."
        )


def _from_batch(cause: Cause) -> str:
    names = (name for name in cause.indices_from if name.partition("/")[0] in ("inputs", "targets"))
    return " or ".join(sorted(names))
