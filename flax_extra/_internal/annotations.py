"""A partitioning annotation for models that must also run without the axis that it names."""

import flax.linen as nn
import jax


class OptionalPartitioned(nn.Partitioned[jax.Array]):
    """Says how to split a parameter where the mesh has the axis, and means nothing elsewhere.

    Flax's own box constrains its value at each use, which raises under a mesh without the axis.
    The loop places parameters by their annotations, so no constraint is needed.
    """

    def unbox(self, apply_constraint: bool = True) -> jax.Array:
        value: jax.Array = self.value
        return value
