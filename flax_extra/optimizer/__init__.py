"""SINGD, loss scaling and weight averaging: optax transformations that work in any loop."""

from flax_extra.optimizer._average import average_weights
from flax_extra.optimizer._average import check_average_is_outermost as check_average_is_outermost
from flax_extra.optimizer._gradients import needs_term_count as needs_term_count
from flax_extra.optimizer._gradients import pooled_value_and_grad as pooled_value_and_grad
from flax_extra.optimizer._gradients import preconditioned as preconditioned
from flax_extra.optimizer._gradients import value_and_grad
from flax_extra.optimizer._gradients import with_term_count as with_term_count
from flax_extra.optimizer._loss_scale import (
    LossScaleState,
    did_update,
    dynamic_loss_scale,
    raise_if_stuck,
    scale_loss,
    static_loss_scale,
)
from flax_extra.optimizer._loss_scale import find_loss_scale as find_loss_scale
from flax_extra.optimizer._loss_scale import is_loss_scaled as is_loss_scaled
from flax_extra.optimizer._loss_scale import is_static_loss_scale as is_static_loss_scale
from flax_extra.optimizer._singd._auto import auto_singd
from flax_extra.optimizer._singd._curvature import Curvature as Curvature
from flax_extra.optimizer._singd._curvature import weigh as weigh
from flax_extra.optimizer._singd._layers import label_by_layer
from flax_extra.optimizer._singd._structures import Structure
from flax_extra.optimizer._singd._transform import SINGDState, scale_by_singd, singd
from flax_extra.optimizer._singd._upgrade import as_current as as_current
from flax_extra.optimizer._singd._upgrade import as_stored as as_stored

__all__ = [
    "LossScaleState",
    "SINGDState",
    "Structure",
    "auto_singd",
    "average_weights",
    "did_update",
    "dynamic_loss_scale",
    "label_by_layer",
    "raise_if_stuck",
    "scale_by_singd",
    "scale_loss",
    "singd",
    "static_loss_scale",
    "value_and_grad",
]
