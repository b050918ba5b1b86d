"""A dense layer whose kernel can be updated in place on a CPU."""

from typing import Any

import jax

from flax_extra.model._tuned import all_float32, on_cpu, with_rules


def tuned_dot(x: jax.Array, kernel: jax.Array, numbers: Any, **options: Any) -> jax.Array:
    """Stands in for `lax.dot_general` in an `nn.Dense` on `[batch, features]`."""

    def plain(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.lax.dot_general(x, kernel, numbers, **options)

    if not (on_cpu() and all_float32((x, kernel))):
        return plain(x, kernel)
    return with_rules(plain, lambda *args: (plain(*args), args), _gradients)(x, kernel)


def _gradients(args: tuple[jax.Array, jax.Array], grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = args
    x_grad = grad @ kernel.T
    # Unless the update has to wait for this last use of the kernel, XLA copies the whole kernel.
    # Adding zeros makes it wait; an optimization barrier is removed too early to.
    return x_grad, x.T @ (grad + 0 * x_grad[:, :1])
