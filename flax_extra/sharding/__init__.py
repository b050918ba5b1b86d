"""Where each array lives on the devices. The loops use this package, and users need none of it."""

from flax_extra.sharding._mesh import STRATEGIES
from flax_extra.sharding._peers import Peers
from flax_extra.sharding._placement import Placement
from flax_extra.sharding._rules import Splits, recorded_splits

__all__ = ["STRATEGIES", "Peers", "Placement", "Splits", "recorded_splits"]
