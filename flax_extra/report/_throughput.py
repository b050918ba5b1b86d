"""How fast a run consumes its data."""

from flax_extra.state import Checkpoint


class Throughput:
    """A stage that adds the speed since the previous checkpoint to the group `train`.

    Each figure is divided by the checkpoint's `elapsed_time`, which leaves out the stages but
    includes any compilation. A checkpoint that was read from a file passes unchanged.

    - `examples_per_second` counts the examples of all processes.
    - `terms_per_second` is added if the loss returns `(mean, weight)`. It sums the weights, which
      makes it tokens per second for a language model.
    - `data_wait_fraction` is the share of the time in which training waited for the data.
    """

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        """Returns the checkpoint with the figures added. A metric of the same name is kept."""
        interval = checkpoint.interval
        seconds = checkpoint.elapsed_time
        if interval is None or seconds <= 0:
            return checkpoint
        amounts = {
            "examples_per_second": interval.n_examples,
            "terms_per_second": interval.n_terms,
            "data_wait_fraction": interval.data_wait_time,
        }
        taken = checkpoint.metrics.get("train", {})
        rates = {
            name: amount / seconds
            for name, amount in amounts.items()
            if amount is not None and name not in taken
        }
        return checkpoint.with_metrics("train", rates)

    def __repr__(self) -> str:
        return "Throughput()"
