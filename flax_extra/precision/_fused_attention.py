"""Gives cuDNN's fused attention half-precision operands.

It refuses float32 before there is an equation to rewrite, so it is wrapped for as long as a trace
lasts. The wrapper does nothing in another thread.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from flax_extra.typing import PyTree

# What `jax.nn.dot_product_attention` calls, however that was imported. If JAX moves this private
# name, nothing is wrapped, and cuDNN's attention itself says which types it takes.
_MODULE = "jax._src.nn.functions"
_FUNCTION = "cudnn_dot_product_attention"

# Unlike a context variable, this is part of the key of JAX's tracing caches.
_compute_dtype = jax.make_user_context(None)


@contextlib.contextmanager
def fused_attention_in(dtype: np.dtype[np.generic]) -> Iterator[None]:
    """The context in which cuDNN's attention computes in `dtype`, if that is a half precision."""
    with _patch, _compute_dtype(dtype):
        yield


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


class _Patch:
    """Keeps the wrapper in place while any thread is inside the context."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._n_traces = 0
        self._restore = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._n_traces += 1
            module = sys.modules.get(_MODULE)
            original = getattr(module, _FUNCTION, None)
            if self._n_traces == 1 and original is not None:
                self._restore.callback(setattr, module, _FUNCTION, original)
                setattr(module, _FUNCTION, _in_half_precision(original))

    def __exit__(self, *_error: object) -> None:
        with self._lock:
            self._n_traces -= 1
            if not self._n_traces:
                self._restore.close()


_patch = _Patch()
