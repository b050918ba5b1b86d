"""Where each array lives on the devices. The loops use this package, and users need none of it."""

from flax_extra.sharding._placement import STRATEGIES, Peers, Placement

__all__ = ["STRATEGIES", "Peers", "Placement"]
