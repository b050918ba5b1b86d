"""The statistics that go from the backward pass to SINGD's update."""

import dataclasses

import jax
from flax import struct
from jax.typing import ArrayLike

from flax_extra.optimizer._singd._kernels import KernelLayout, Layer
from flax_extra.optimizer._singd._structures import Matrix


@struct.dataclass
class LayerCurvature:
    """One layer's curvature, as sums, so that the parts of a batch can be added.

    With `a` the layer's inputs and `g` the gradients of its outputs, one row each:

    Attributes:
        inputs: `P(K'a'aK)`, in the structure of `K`.
        outputs: `P(C'g'gC)`, in the structure of `C`.
        n_rows: The rows of `a`.
        n_terms: The terms that the loss is a mean of.
        layer: The kernel and its bias.
        layout: What the computation showed the kernel's axes to be for.
        input_squares: The sum of the squares of `a`, where the damping is relative.
        output_squares: The sum of the squares of `g`, where the damping is relative.
        is_sum: Whether the loss was declared a sum, so that `n_terms` does not count.
    """

    inputs: Matrix
    outputs: Matrix
    n_rows: jax.Array
    n_terms: jax.Array
    layer: Layer = struct.field(pytree_node=False)
    layout: KernelLayout = struct.field(pytree_node=False)
    input_squares: jax.Array | None = None
    output_squares: jax.Array | None = None
    is_sum: bool = struct.field(pytree_node=False, default=False)


# By the kernel's path. None stands for a layer that the backward pass could not see.
Curvature = dict[str, LayerCurvature | None]


def weigh(curvature: Curvature | None, factor: ArrayLike) -> Curvature | None:
    """The curvature of the loss times `factor`.

    For parts with weights `w`, `weigh(sum(weigh(part, w)), 1 / sum(w))` is the curvature of their
    weighted mean, and the plain sum is that of their sum.
    """

    def weighed(statistics: LayerCurvature) -> LayerCurvature:
        # The gradients enter squared. Two steps, because the factor's square may overflow.
        outputs, squares = jax.tree.map(
            lambda x: (x * factor * factor).astype(x.dtype),
            (statistics.outputs, statistics.output_squares),
        )
        return dataclasses.replace(statistics, outputs=outputs, output_squares=squares)

    if curvature is None:
        return None
    return {name: found and weighed(found) for name, found in curvature.items()}
