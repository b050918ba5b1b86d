"""The two things that autocast must learn or do while a model is traced, ahead of its jaxpr.

- `jnp.dot(a, b)` and `jnp.dot(a, b, preferred_element_type="float32")` give the same equation.
- cuDNN's fused attention refuses float32 operands before it gives any equation.

So a few JAX functions are wrapped for as long as a trace lasts. A wrapper does nothing in another
thread. A product that bypasses the wrappers keeps a float32 result, which is the safe side.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import ParamSpec

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util

from flax_extra.typing import PyTree

_P = ParamSpec("_P")

INFERRED = "inferred_type"
"""In an equation's name stack, says that its caller gave no `preferred_element_type`."""

# Unlike context variables, these are part of the key of JAX's tracing caches.
_compute_dtype = jax.make_user_context(None)
_hidden_precision = jax.make_user_context(None)

# An equation's source line must be the model's, and not a wrapper's.
source_info_util.register_exclusion(__file__)


def _marking_inferred(product: Callable[_P, jax.Array]) -> Callable[_P, jax.Array]:
    @functools.wraps(product)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> jax.Array:
        if _compute_dtype.value is None or kwargs.get("preferred_element_type") is not None:
            return product(*args, **kwargs)
        with source_info_util.transform_name_stack(INFERRED):
            return product(*args, **kwargs)

    return call


def _in_half_precision(attention: Callable[..., PyTree]) -> Callable[..., PyTree]:
    @functools.wraps(attention)
    def call(
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        bias: jax.Array | None = None,
        *args: object,
        **kwargs: object,
    ) -> PyTree:
        dtype = _compute_dtype.value
        if dtype not in (jnp.bfloat16, jnp.float16):
            return attention(query, key, value, bias, *args, **kwargs)
        if bias is not None:  # A bias that masks with -1e9 must not become infinite.
            bias = jnp.nan_to_num(bias.astype(dtype), nan=jnp.nan)
        results = attention(*(x.astype(dtype) for x in (query, key, value)), bias, *args, **kwargs)
        return jax.tree.map(lambda x: x.astype(query.dtype) if x.dtype == dtype else x, results)

    return call


_WRAPPERS: dict[tuple[str, str], Callable[..., object]] = {
    ("jax.numpy", "dot"): _marking_inferred,
    ("jax.numpy", "einsum"): _marking_inferred,
    ("jax.numpy", "matmul"): _marking_inferred,
    ("jax.numpy", "tensordot"): _marking_inferred,
    ("jax._src.numpy.tensor_contractions", "dot"): _marking_inferred,  # The method `a.dot(b)`.
    ("jax._src.numpy.tensor_contractions", "matmul"): _marking_inferred,  # The operator `a @ b`.
    ("jax._src.nn.functions", "cudnn_dot_product_attention"): _in_half_precision,
}


class _Wrappers:
    """Keeps the wrappers in place while any thread is inside the context."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._n_traces = 0
        self._restore = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._n_traces += 1
            if self._n_traces > 1:
                return
            for (module_name, name), wrap in _WRAPPERS.items():
                module = sys.modules.get(module_name)
                if original := getattr(module, name, None):
                    self._restore.callback(setattr, module, name, original)
                    setattr(module, name, wrap(original))

    def __exit__(self, *_error: object) -> None:
        with self._lock:
            self._n_traces -= 1
            if not self._n_traces:
                self._restore.close()


_wrappers = _Wrappers()


@contextlib.contextmanager
def wrapped_for(dtype: np.dtype[np.generic]) -> Iterator[None]:
    """Puts the wrappers in place. Only fused attention then computes anything differently."""
    with _wrappers, _compute_dtype(dtype):
        yield


@contextlib.contextmanager
def tracing_for(dtype: np.dtype[np.generic]) -> Iterator[None]:
    """The context in which to trace a function whose products will be cast to `dtype`."""
    # A global default would make every product look as if it had been given a `precision`.
    with (
        wrapped_for(dtype),
        _hidden_precision(default_precision()),
        jax.default_matmul_precision(None),
    ):
        yield


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Undoes an enclosing `tracing_for`."""
    with _compute_dtype(None), jax.default_matmul_precision(default_precision()):
        yield


def default_precision() -> str | None:
    """The value of `jax_default_matmul_precision`, also where `tracing_for` hides it."""
    precision: str | None = jax.default_matmul_precision.value or _hidden_precision.value
    return precision
