"""What a resume says about the data."""

from collections.abc import Mapping

from flax_extra.typing import PyTree


def advancing(n_batches: int) -> str:
    return (
        f"The data has no get_state, so it is advanced past the {n_batches} batches already used "
        "(skip_on_resume=False turns this off). That is exact for a sequence or a fresh "
        "deterministic generator, and cannot be for a loader that reshuffles from global "
        "random state. ArrayData and Grain are restored exactly, with nothing to skip."
    )


def new_batch_size(old: int, new: int, consequence: str) -> str:
    return f"The batch size has changed from {old} to {new}. {consequence}"


NO_ROW_IS_LOST = "The data goes on at the next unused row."
ADVANCED_BY_ROWS = "The data is read again from its beginning, up to the first unused row."
OWN_STATE_DECIDES = (
    "The data goes on from its own state, which skips or repeats rows if it counts batches."
)
STARTS_OVER = "The data starts from its beginning, as skip_on_resume=False asks."


def new_order(
    old: Mapping[str, PyTree], new: Mapping[str, PyTree], *, finishes_epoch: bool
) -> str | None:
    """Returns a notice if two runs' settings show that the data comes in another order."""
    if "seed" in old and "seed" in new and old["seed"] != new["seed"]:
        before, now = ("no shuffle" if s["seed"] is None else s["seed"] for s in (old, new))
        change = f"The data's seed has changed from {before} to {now}."
        if finishes_epoch:
            return f"{change} This epoch ends in its old order, and the next takes the new one."
        return (
            f"{change} Unless the data's own state holds its order, the rest of this epoch may "
            "skip or repeat rows."
        )
    is_comparable = "first_batch" in old and "first_batch" in new
    if not is_comparable or old["batch_size"] != new["batch_size"]:
        return None
    if old["first_batch"] == new["first_batch"]:
        return None
    return (
        "The data's first batch is not the one that the run began with: its seed or its contents "
        "have changed, or it draws from global random state. The rest of this epoch may skip or "
        "repeat rows."
    )
