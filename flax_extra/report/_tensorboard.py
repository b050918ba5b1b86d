"""Writes metrics, text, images and histograms as TensorBoard events."""

import os
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from flax_extra._internal.files import local_folder
from flax_extra._internal.output import short_name
from flax_extra._internal.trees import leaves, path_name, to_host
from flax_extra._runtime.processes import on_first
from flax_extra.report._closing import Closing
from flax_extra.report._event_files import EventFiles, Record, new_record, restart_marks
from flax_extra.report._events import metrics_of
from flax_extra.report._summaries import (
    SummaryFields,
    histogram_summary,
    image_summary,
    text_summary,
)
from flax_extra.report._training import STEP_TIME_TAG, ArrivalOrder, Training, training_of
from flax_extra.state import Checkpoint
from flax_extra.typing import PyTree


class _LatestStep(NamedTuple):
    """The highest step that the folder shows, so that training on needs no reading."""

    run_id: str
    step: int
    training: Training | None
    records: list[Record]


class SummaryWriter(Closing):
    """A stage that writes every metric for TensorBoard, under the tag `group/name`.

    The events are on the disk when it returns. Where a resumed run repeats steps, TensorBoard
    shows only the new values, so give each run a folder of its own. A later evaluation of one of
    its checkpoints hides nothing. Every process calls it and its methods, and process 0 writes.

    Args:
        output_dir: The folder of the event files. It is created if need be.
    """

    def __init__(self, output_dir: str | os.PathLike[str]) -> None:
        self.output_dir = local_folder("output_dir", output_dir)
        self._files = EventFiles(self.output_dir)
        self._latest: _LatestStep | None = None
        self._order = ArrivalOrder()

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        """Writes the metrics of `checkpoint` and returns it."""
        scalars: dict[str, SummaryFields] = {
            f"{group}/{name}": {"simple_value": float(value)}
            for group, metrics in metrics_of(checkpoint).items()
            for name, value in metrics.items()
        }
        on_first(lambda: self._write_or_explain(scalars, checkpoint))
        return checkpoint

    def text(self, tag: str, text: str, checkpoint: Checkpoint | None = None) -> None:
        """Writes text, such as a generated sample or the run's settings.

        Args:
            tag: The name to show it under.
            text: What to write. TensorBoard shows it as Markdown.
            checkpoint: The checkpoint that it belongs to. Without one it is written at step 0.
        """
        self._add(tag, lambda: {tag: text_summary(text)}, checkpoint)

    def image(self, tag: str, image: ArrayLike, checkpoint: Checkpoint | None = None) -> None:
        """Writes an image, or a batch of images as a grid. It needs pillow.

        Args:
            tag: The name to show it under.
            image: `[height, width]`, `[height, width, channels]` or a batch of the latter. Floats
                run from 0 to 1 and integers from 0 to 255; values beyond that are clipped.
            checkpoint: The checkpoint that it belongs to. Without one it is written at step 0.
        """
        whole = to_host(image)
        self._add(tag, lambda: {tag: image_summary(whole)}, checkpoint)

    def histogram(self, tag: str, values: PyTree, checkpoint: Checkpoint | None = None) -> None:
        """Writes a histogram of the finite values in an array, or one for each array in a tree.

        Args:
            tag: The name to show it under. The arrays of a tree are named `tag/path`.
            values: An array, a list of numbers, or a tree such as `checkpoint.model_params`.
            checkpoint: The checkpoint that it belongs to. Without one it is written at step 0.
        """
        is_numbers = isinstance(values, list | tuple) and all(map(jnp.isscalar, values))
        found = leaves(np.asarray(values) if is_numbers else values, (tag,))
        arrays = {path_name(path): to_host(array) for path, array in found}

        def summarise() -> dict[str, SummaryFields]:
            return {name: histogram_summary(array) for name, array in arrays.items()}

        self._add(tag, summarise, checkpoint)

    def close(self) -> None:
        """Ends the event file. A later call begins a new one."""
        self._files = EventFiles(self.output_dir)

    def __repr__(self) -> str:
        return f"SummaryWriter({str(self.output_dir)!r})"

    def _add(
        self,
        tag: str,
        summarise: Callable[[], dict[str, SummaryFields]],
        checkpoint: Checkpoint | None,
    ) -> None:
        if not isinstance(tag, str) or not tag:
            raise ValueError(f"tag must be a name such as 'samples', but got {short_name(tag)}")
        if not isinstance(checkpoint, Checkpoint | None):
            raise ValueError(
                f"checkpoint must be a Checkpoint, but got {short_name(checkpoint)}: pass the "
                "checkpoint itself, which tells the writer which steps a resumed run repeats"
            )
        on_first(lambda: self._write_or_explain(summarise(), checkpoint))

    def _write_or_explain(
        self, summaries: dict[str, SummaryFields], checkpoint: Checkpoint | None
    ) -> None:
        step = 0 if checkpoint is None else checkpoint.step
        values = [{"tag": tag, **summary} for tag, summary in summaries.items()]
        record = new_record(step, summary={"value": values})
        try:
            if not self._files.wrote_last:
                self._latest = None
            records = [record] if checkpoint is None else self._records_for(checkpoint, record)
            if records:
                self._files.add(records)
        except OSError as error:
            self.close()
            raise OSError(
                f"could not write the events of step {step} in {self.output_dir}: "
                f"{error}. Check that the folder is writable and that the disk has space"
            ) from error

    def _records_for(self, checkpoint: Checkpoint, record: Record) -> list[Record]:
        """Returns what to write, so that `record` shows once and hides only what it outdates."""
        step = checkpoint.step
        training = None if self._order.is_late(checkpoint) else training_of(checkpoint)
        latest = self._latest
        self._latest = _LatestStep(checkpoint.run_id, step, training, [record])
        if latest is not None and latest.run_id == checkpoint.run_id:
            if (step if training is None else training.first_step) > latest.step:
                return [record]
            if step == latest.step and training in (None, latest.training):
                records, shown = _revisit(record, latest.records)
                self._latest = latest._replace(records=shown)
                return records

        shown = self._files.shown_from(step)
        if training is not None and not training.took(_step_time(shown, step)):
            return [*restart_marks(training.first_step), record]
        records, shown = _revisit(record, shown)
        is_latest = all(other.step == step for other in shown)
        self._latest = self._latest._replace(records=shown) if is_latest else None
        return records


def _step_time(shown: list[Record], step: int) -> float | None:
    for record in shown:
        for value in record.summary.value:
            if record.step == step and value.tag == STEP_TIME_TAG:
                return float(value.simple_value)
    return None


def _revisit(record: Record, shown: list[Record]) -> tuple[list[Record], list[Record]]:
    """Returns the records that add `record` to those shown from its step on, and all then shown."""
    same_step = [other for other in shown if other.step == record.step]
    there = {value.tag: value for other in same_step for value in other.summary.value}
    news = [value for value in record.summary.value if there.get(value.tag) != value]
    if not news:
        return [], shown
    added = new_record(record.step, summary={"value": news})
    tags = {value.tag for value in news}
    if not any(value.tag in tags for other in shown for value in other.summary.value):
        return [added], [*shown, added]

    # A curve can only grow at its end, so all from this step on is hidden, and written again.
    rewritten = [added]
    for other in shown:
        if other.step == record.step:
            kept = [value for value in other.summary.value if value.tag not in tags]
            rewritten.append(new_record(other.step, summary={"value": kept}))
        else:
            rewritten.append(other)
    return [*restart_marks(record.step), *rewritten], rewritten
