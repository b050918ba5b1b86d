"""Mixed precision: matrix products in half precision, and everything else in float32."""

from flax_extra.precision._policy import Policy, cast
from flax_extra.precision._policy import allowing_fused_attention as allowing_fused_attention
from flax_extra.precision._policy import as_policy as as_policy

__all__ = ["Policy", "cast"]
