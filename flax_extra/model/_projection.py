"""The transformers' matrices: annotated for tensor parallelism, and perhaps quantized."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from flax_extra._internal.annotations import OptionalPartitioned
from flax_extra._internal.jaxpr import transparent
from flax_extra._internal.products import prefers_flat_rows
from flax_extra.model._quantization import SCALE_SUFFIX, Quantization, dequantized, stored_shapes
from flax_extra.model._tuned import on_cpu

# The mesh axis that a matrix's rows are split along, and the one for its columns.
Split: TypeAlias = tuple[str | None, str | None]

WHOLE: Split = (None, None)
BY_ROWS: Split = ("model", None)
BY_COLUMNS: Split = (None, "model")
INIT_STDDEV = 0.02


class Projection(nn.Module):
    """`nn.Dense` over a kernel of any stored type, with a LoRA adapter if it has a rank."""

    features: int
    split: Split
    use_bias: bool = True
    quantize: Quantization | None = None
    stddev: float = INIT_STDDEV
    lora_rank: int = 0
    lora_alpha: float | None = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (x.shape[-1], self.features)
        kernel = _matrix(self, "kernel", shape, self.split, self.stddev, self.quantize, axis=0)
        x, kernel = nn.dtypes.promote_dtype(x, kernel)
        y = _dot(x, kernel)
        if self.use_bias:
            y += self.param("bias", _annotated(nn.initializers.zeros, self.split[1]), shape[1:])
        if self.lora_rank:
            y += adapter(x, self.features, self.split, self.lora_rank, self.lora_alpha)
        return y


class Embedding(nn.Module):
    """A table with a row for each token. Quantized, it is int8: four bits would cost too much."""

    n_rows: int
    features: int
    split: Split = WHOLE
    is_quantized: bool = False

    @nn.compact
    def __call__(self) -> jax.Array:
        shape = (self.n_rows, self.features)
        quantize: Quantization | None = "int8" if self.is_quantized else None
        return _matrix(self, "embedding", shape, self.split, INIT_STDDEV, quantize, axis=1)


def adapter(x: jax.Array, features: int, split: Split, rank: int, alpha: float | None) -> jax.Array:
    """Gives the calling module `lora_a` and `lora_b`, and returns what they add to a projection."""
    down_init = _annotated(nn.initializers.lecun_normal(), split[0], None)
    up_init = _annotated(nn.initializers.zeros, None, split[1])
    down = nn.Dense(rank, use_bias=False, kernel_init=down_init, name="lora_a")
    up = nn.Dense(features, use_bias=False, kernel_init=up_init, dot_general=_dot, name="lora_b")
    return up(down(x) * lora_scale(rank, alpha))


def lora_scale(rank: int, alpha: float | None) -> float:
    return 1.0 if alpha is None else alpha / rank


def _dot(x: jax.Array, kernel: jax.Array, *_: object, **__: object) -> jax.Array:
    """Stands in for `lax.dot_general` in an `nn.Dense`."""
    if on_cpu() and prefers_flat_rows(x, kernel):
        return _widening_dot(x, kernel)
    return _plain_dot(x, kernel)


def _plain_dot(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return jax.lax.dot_general(x, kernel, (((x.ndim - 1,), (0,)), ((), ())))


_widening_dot = jax.custom_jvp(transparent(_plain_dot))


@functools.partial(_widening_dot.defjvp, symbolic_zeros=True)
def _widening_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    x, kernel = primals
    x_dot, kernel_dot = tangents
    y = _plain_dot(x, kernel)
    terms = []
    if not isinstance(x_dot, SymbolicZero):
        terms.append(_plain_dot(x_dot, kernel))
    if not isinstance(kernel_dot, SymbolicZero):
        terms.append(_plain_dot(x.reshape(-1, len(kernel)), kernel_dot).reshape(y.shape))
    return y, functools.reduce(jnp.add, terms)


def _matrix(
    module: nn.Module,
    name: str,
    shape: tuple[int, int],
    split: Split,
    stddev: float,
    quantize: Quantization | None,
    axis: int,
) -> jax.Array:
    """Declares a matrix of `module`, of which a product sums over `axis`."""
    if quantize is None:
        init = _annotated(nn.initializers.normal(stddev), *split)
        return jnp.asarray(module.param(name, init, shape))

    def random_codes(key: jax.Array, shape: tuple[int, int]) -> jax.Array:
        return jax.random.bits(key, shape, jnp.uint8).astype(stored.dtype)

    stored, scale_shape = stored_shapes(shape, quantize, axis)
    codes = module.param(name, _annotated(random_codes, *split), stored.shape)
    # Along the summed axis the scales are too few to split.
    scale_split = (split[0], None) if axis else (None, split[1])
    scale_init = _annotated(nn.initializers.constant(2 * stddev), *scale_split)
    scales = module.param(name + SCALE_SUFFIX, scale_init, scale_shape)
    return dequantized(jnp.asarray(codes), jnp.asarray(scales))


def _annotated(init: Callable[..., Any], *names: str | None) -> Callable[..., Any]:
    if not any(names):
        return init
    return lambda *args: OptionalPartitioned(init(*args), names)
