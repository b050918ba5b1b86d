"""Sums a function over blocks, and takes its gradients in the same pass."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from flax_extra.typing import PyTree

OfBlock = Callable[[PyTree, PyTree], list[jax.Array]]
"""`(block, shared) -> scalars`. It closes over no array."""


def summed_over_blocks(of_block: OfBlock, blocks: PyTree, shared: PyTree) -> list[jax.Array]:
    """Returns each scalar's sum over the first axis of `blocks`, and keeps no block's activations.

    A sum is a scalar, so its gradient is known up to a factor before any backward pass starts.
    Taking it at once spares computing each block twice.
    """
    dtypes = jax.tree.map(jnp.result_type, (blocks, shared))
    if any(map(_has_narrow_range, jax.tree.leaves(dtypes))):
        # That factor holds the loss scale, without which these gradients overflow or vanish.
        return _sums(of_block, blocks, shared)
    sums = jax.custom_vjp(functools.partial(_sums, of_block))
    forward = functools.partial(_sums_and_gradients, of_block)
    sums.defvjp(forward, functools.partial(_backward, dtypes), symbolic_zeros=True)
    totals: list[jax.Array] = sums(blocks, shared)
    return totals


def _has_narrow_range(dtype: jax.typing.DTypeLike) -> bool:
    is_float8 = jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize == 1
    return is_float8 or dtype == jnp.float16


def _sums(of_block: OfBlock, blocks: PyTree, shared: PyTree) -> list[jax.Array]:
    recomputed = jax.checkpoint(lambda block: of_block(block, shared), prevent_cse=False)
    return [scalars.sum() for scalars in lax.map(recomputed, blocks)]


def _sums_and_gradients(of_block: OfBlock, *primals: PyTree) -> tuple[list[jax.Array], PyTree]:
    """Each sum gets gradients of its own. Those that nothing reads, a metric's, are dead code."""
    blocks, shared = jax.tree.map(lambda primal: primal.value, primals)

    def varying(block: PyTree) -> PyTree:
        """`None` stands for what is not differentiated, such as labels or a frozen kernel."""
        return jax.tree.map(_if_perturbed, primals, (block, shared))

    def add_block(of_shared: PyTree, block: PyTree) -> PyTree:
        def of_varied(varied: PyTree) -> list[jax.Array]:
            return of_block(*jax.tree.map(_or_else, (block, shared), varied))

        varied = varying(block)
        scalars, linear = jax.linearize(of_varied, varied)
        gradients = [_gradient(linear, index, varied) for index in range(len(scalars))]
        of_shared = jax.tree.map(jnp.add, of_shared, [gradient[1] for gradient in gradients])
        return of_shared, (scalars, [gradient[0] for gradient in gradients])

    n_sums = len(jax.eval_shape(functools.partial(_sums, of_block), blocks, shared))
    zeros = jax.tree.map(_wide_zeros, varying(blocks)[1])
    of_shared, (scalars, of_blocks) = lax.scan(add_block, [zeros] * n_sums, blocks)
    return [stacked.sum() for stacked in scalars], list(zip(of_blocks, of_shared, strict=True))


def _gradient(linear: Callable[[PyTree], list[jax.Array]], index: int, like: PyTree) -> PyTree:
    transposed = jax.linear_transpose(lambda tangents: linear(tangents)[index], like)
    return transposed(1.0)[0]


def _backward(dtypes: PyTree, gradients: PyTree, factors: Sequence[jax.Array]) -> PyTree:
    def combined(dtype: jax.typing.DTypeLike, *of_each_sum: PyTree) -> jax.Array | None:
        terms = [
            factor * gradient
            for factor, gradient in zip(factors, of_each_sum, strict=True)
            if gradient is not None and not isinstance(factor, SymbolicZero)
        ]
        return functools.reduce(jnp.add, terms).astype(dtype) if terms else None

    return jax.tree.map(combined, dtypes, *gradients)


def _if_perturbed(primal: PyTree, array: jax.Array) -> jax.Array | None:
    return array if primal.perturbed else None


def _wide_zeros(like: jax.Array) -> jax.Array:
    return jnp.zeros_like(like, jnp.promote_types(like.dtype, jnp.float32))


def _or_else(fallback: jax.Array, leaf: jax.Array | None) -> jax.Array:
    return fallback if leaf is None else leaf
