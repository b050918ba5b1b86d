"""Says where a loss's computation is not what SINGD's options and state assume."""

import warnings
from collections.abc import Sequence

from flax_extra.optimizer._singd import _taps as taps
from flax_extra.optimizer._singd._transform import Plan
from flax_extra.optimizer._singd._uses import Survey, Use


def require_layers(plans: Sequence[Plan], uses: Sequence[Use]) -> None:
    """Raises if `auto_singd` would be AdamW under another name."""
    if uses or not all(plan.is_scale_free for plan in plans):
        return
    names = sorted(name for plan in plans for name in plan.arrays)
    listed = ", ".join(names[:6]) + (f" and {len(names) - 6} more" if names[6:] else "")
    raise ValueError(
        f"auto_singd finds no layer to precondition among the parameters ({listed}): none is an "
        "array that multiplies or convolves inputs as it is stored, or transposed. One that is "
        "looked up, altered first or inside a custom_vjp, custom_jvp or shard_map does not "
        "count. Use optax.adamw for this model"
    )


def check_uses(plan: Plan, found: Survey, *, counts_examples: bool) -> None:
    """Raises where a step would be wrong, and warns where it would be less than SINGD."""
    uses = [use for use in found.uses if use.layer.name in plan.arrays]
    seen = {use.layer: use.layout for use in uses}
    declared = dict(plan.layouts)
    for layer, layout in seen.items():
        is_reordered = layer.order and list(layer.order) != sorted(layer.order)
        if not is_reordered and declared.get(layer.name, layout)[:2] != layout[:2]:
            raise ValueError(
                f"kernel_axes gives {declared[layer.name][:2]} for {layer.name}, but the model "
                f"uses it as {layout[:2]}: pass that"
            )
    if plan.is_scale_free:  # It needs no batch axis, and has AdamW for what it cannot see.
        return
    if unseen := [layer.name for layer in plan.layers if layer not in seen]:
        warnings.warn(
            f"SINGD finds no matrix product, convolution or look-up that uses {', '.join(unseen)} "
            "as a layer does, and trains them with plain momentum. Such a kernel is unused, "
            "altered before its use, or inside a custom_vjp, custom_jvp or shard_map",
            stacklevel=2,
        )
    if tied := [layer.name for layer in seen if layer.name in found.hidden]:
        warnings.warn(
            f"SINGD sees only part of the curvature of {', '.join(tied)}: the weight is tied to a "
            "second use, such as a transposed one. Its gradient is complete. Untie it, or give "
            "it another optimizer with optax.partition",
            stacklevel=2,
        )
    if counts_examples or plan.kfac_approx == "reduce":
        _check_batch_axes(uses)


def _check_batch_axes(uses: Sequence[Use]) -> None:
    # A table of positions is looked up without a batch axis, and rightly so.
    largest: dict[str, int] = {}
    for use in (use for use in uses if not use.is_lookup):
        # An objective may also call the model on a smaller batch, such as boundary points.
        largest[use.layer.name] = max(largest.get(use.layer.name, 0), taps.n_examples(use))
    sizes = {size: name for name, size in largest.items()}
    if len(sizes) > 1:
        listed = ", ".join(f"{size} at {name}" for size, name in sizes.items())
        raise ValueError(
            f"SINGD takes axis 0 of each layer's input for the batch, but its size is {listed}. "
            "Keep the batch on axis 0, or use kfac_approx='expand' and say what the loss is a "
            "mean of, which a TrainTask does by itself: return (mean, weight) with the number of "
            "terms, or pass loss_average='batch+sequence' for a mean over tokens"
        )
