"""Writes metrics, text, images and histograms as TensorBoard events."""

import contextlib
import os
import re
import time
import weakref
from collections.abc import Callable
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from flax_extra._internal.files import local_folder
from flax_extra._internal.output import short_name
from flax_extra._internal.trees import leaves, path_name
from flax_extra._runtime.processes import on_first, to_host
from flax_extra.report._closing import Closing
from flax_extra.report._events import metrics_of
from flax_extra.report._summaries import Summary, histogram_summary, image_summary, text_summary
from flax_extra.state import Checkpoint
from flax_extra.typing import PyTree

_PREFIX = "events.out.tfevents."


class SummaryWriter(Closing):
    """A stage that writes every metric for TensorBoard, under the tag `group/name`.

    The events are on the disk when it returns. Where a resumed run repeats steps, TensorBoard
    shows only the new values, so give each run a folder of its own and one writer. Every process
    calls it and its methods, and process 0 writes.

    Args:
        output_dir: The folder of the event files. It is created if need be.
    """

    def __init__(self, output_dir: str | os.PathLike[str]) -> None:
        self.output_dir = local_folder("output_dir", output_dir)
        self._file: _EventFile | None = None
        self._is_marked = False  # Whether the file says at which step it takes over.
        self._run_id: str | None = None
        self._step = 0
        self._written: dict[str, Summary] = {}  # What the file has for that step, by tag.

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        """Writes the metrics of `checkpoint` and returns it."""
        scalars: dict[str, Summary] = {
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
        self._add(tag, lambda: {n: histogram_summary(a) for n, a in arrays.items()}, checkpoint)

    def close(self) -> None:
        """Closes the event file. A later call opens a new one."""
        self._file = None

    def __repr__(self) -> str:
        return f"SummaryWriter({str(self.output_dir)!r})"

    def _add(
        self, tag: str, summarise: Callable[[], dict[str, Summary]], checkpoint: Checkpoint | None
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
        self, summaries: dict[str, Summary], checkpoint: Checkpoint | None
    ) -> None:
        step = 0 if checkpoint is None else checkpoint.step
        try:
            if self._file is None or not self._file.path.exists():
                self._file, self._is_marked = _EventFile(self.output_dir), False
            if checkpoint is not None:
                summaries = self._move_to(checkpoint, summaries, self._file)
            values = [{"tag": tag, **summary} for tag, summary in summaries.items()]
            self._file.add(step=step, summary={"value": values})
        except OSError as error:
            self.close()  # Readers stop at half a record, so nothing may follow it.
            raise OSError(
                f"could not write the events of step {step} in {self.output_dir}: "
                f"{error}. Check that the folder is writable and that the disk has space"
            ) from error

    def _move_to(
        self, checkpoint: Checkpoint, summaries: dict[str, Summary], file: "_EventFile"
    ) -> dict[str, Summary]:
        """Hides the steps that the run repeats, and returns what has to be written for this one."""
        is_same_run = checkpoint.run_id == self._run_id
        if not is_same_run or checkpoint.step != self._step:
            self._written = {}
        continues = is_same_run and checkpoint.step >= self._step and self._is_marked
        is_repeated = not self._written.keys().isdisjoint(summaries)
        self._written |= summaries
        self._run_id, self._step = checkpoint.run_id, checkpoint.step
        if continues and not is_repeated:
            return summaries
        # TensorBoard drops what it has from this step on. It ignores a folder's first such
        # mark, so a fresh run leaves one too.
        first = checkpoint.step - max(checkpoint.n_completed_steps - 1, 0)
        file.add(step=first, session_log={"status": "START"})
        self._is_marked = True
        return self._written


class _EventFile:
    """A new event file, open for as long as it is referred to.

    tensorboardX's own writer queues events where `flush` does not reach them, and rewrites tags so
    that `a b` merges with `a_b`. This uses the layer below it.
    """

    def __init__(self, folder: Path) -> None:
        from tensorboardX.record_writer import RecordWriter

        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / _next_name(folder)
        self._records = RecordWriter(str(self.path))
        weakref.finalize(self, _close, self._records.close)
        self.add(file_version="brain.Event:2")

    def add(self, **fields: object) -> None:
        from tensorboardX.proto import event_pb2

        self._records.write(event_pb2.Event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()


def _close(close: Callable[[], None]) -> None:
    # Every event was flushed, so this can only repeat a failure that has been raised.
    with contextlib.suppress(OSError):
        close()


def _next_name(folder: Path) -> str:
    """Returns a name that sorts last whatever the clock: TensorBoard reads in that order."""
    stamps = (
        re.match(r"\d{10}\b", file.name[len(_PREFIX) :]) for file in folder.glob(f"{_PREFIX}*")
    )
    seconds = max([int(time.time()), *(int(stamp[0]) + 1 for stamp in stamps if stamp)])
    return f"{_PREFIX}{seconds:010d}.{os.getpid()}"
