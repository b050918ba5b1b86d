"""Prints a checkpoint's metrics."""

from flax_extra._internal.output import is_main_process, printable
from flax_extra.report._events import metrics_of
from flax_extra.state import Checkpoint


class SummaryLogger:
    """A stage that prints every metric of a checkpoint. Only process 0 prints.

    Examples:
        >>> checkpoint = Checkpoint(step=6, n_completed_steps=5, elapsed_time=7.25)
        >>> checkpoint = checkpoint.with_metrics("train", {"loss": 0.5})
        >>> _ = SummaryLogger()(checkpoint.with_metrics("eval", {"accuracy": 0.875}))
        Step      6: Ran 5 train steps in 7.25 seconds
        Step      6: train    loss | 0.50000000
        Step      6: eval accuracy | 0.87500000
        <BLANKLINE>
    """

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        """Prints the summary of `checkpoint` and returns it."""
        if is_main_process():
            n_steps = checkpoint.n_completed_steps
            timing = f"Ran {n_steps} train steps in {checkpoint.elapsed_time:.2f} seconds"
            lines = [timing, *_metric_lines(checkpoint)]
            print("".join(f"Step {checkpoint.step:6d}: {line}\n" for line in lines), flush=True)
        return checkpoint

    def __repr__(self) -> str:
        return "SummaryLogger()"


def _metric_lines(checkpoint: Checkpoint) -> list[str]:
    rows = [
        (printable(group), printable(name), value)
        for group, values in metrics_of(checkpoint).items()
        for name, value in values.items()
    ]
    width = max((len(group) + len(name) for group, name, _ in rows), default=0)
    return [
        f"{group} {name.rjust(width - len(group))} | {value:.8f}" for group, name, value in rows
    ]
