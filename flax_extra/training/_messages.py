"""What the loop prints."""

import sys

import jax

from flax_extra.typing import Params


def model_summary(params: Params, seconds: float) -> str:
    """The size is in units of 1024, cut off after one decimal."""
    leaves = jax.tree.leaves(params)
    size = float(sum(leaf.size * leaf.dtype.itemsize for leaf in leaves))
    unit = 0
    while size >= 1024:
        size = size / 1024
        unit = unit + 1
    return (
        f"Total model initialization time is {seconds:.2f} seconds.\n"
        f"Total number of trainable weights: {sum(leaf.size for leaf in leaves)} "
        f"~ {size * 10 // 1 / 10} {('B', 'KB', 'MB', 'GB', 'TB')[unit]}.\n"
    )


def announce(message: str, *, to_stdout: bool) -> None:
    if jax.process_index() == 0:
        print(message, file=sys.stdout if to_stdout else sys.stderr, flush=True)


def no_room(donates: bool) -> str:
    """Advises on running out of device memory, at a checkpoint or in the steps beside one."""
    others = 'split the state with strategy="fsdp", or the batch with n_micro_batches'
    if donates:
        return f"the devices have run out of memory: {others}"
    return (
        "the devices have run out of memory, and each checkpoint is a copy of the state: pass "
        f"donate_checkpoints=True to TrainLoop, so that they hold the state only once, or {others}"
    )
