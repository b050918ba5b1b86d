"""Writes a checkpoint's metrics as TensorBoard events."""

import contextlib
import os
import re
import time
import weakref
from pathlib import Path
from typing import Any, Self

from flax_extra._internal.files import local_folder
from flax_extra._internal.processes import on_first
from flax_extra.state import Checkpoint

_PREFIX = "events.out.tfevents."


class SummaryWriter:
    """A stage that writes every metric for TensorBoard, under the tag `group/name`.

    The events are on the disk when it returns. Where a resumed run repeats steps, TensorBoard
    shows only the new values, so give each run a folder of its own and one writer. Every process
    calls it, and process 0 writes.

    Args:
        output_dir: The folder of the event files. It is created if need be.
    """

    def __init__(self, output_dir: str | os.PathLike[str]) -> None:
        self.output_dir = local_folder("output_dir", output_dir)
        self._file: _EventFile | None = None
        self._run_id = ""
        self._step = 0

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        """Writes the metrics of `checkpoint` and returns it."""
        on_first(lambda: self._write_or_explain(checkpoint))
        return checkpoint

    def close(self) -> None:
        """Closes the event file. A later call opens a new one."""
        self._file = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _write_or_explain(self, checkpoint: Checkpoint) -> None:
        try:
            self._write(checkpoint)
        except OSError as error:
            self.close()  # Readers stop at half a record, so nothing may follow it.
            raise OSError(
                f"could not write the events of step {checkpoint.step} in {self.output_dir}: "
                f"{error}. Check that the folder is writable and that the disk has space"
            ) from error

    def _write(self, checkpoint: Checkpoint) -> None:
        continues = checkpoint.run_id == self._run_id and checkpoint.step > self._step
        if not (self._file and continues and self._file.path.exists()):
            self._file = _EventFile(self.output_dir)
            first = checkpoint.step - max(checkpoint.n_completed_steps - 1, 0)
            # TensorBoard drops what it has from this step on. It ignores a folder's first such
            # mark, so a fresh run leaves one too.
            self._file.add(step=first, session_log={"status": "START"})
        values = [
            {"tag": f"{group}/{name}", "simple_value": float(value)}
            for group, metrics in checkpoint.metrics.items()
            for name, value in metrics.items()
        ]
        self._file.add(step=checkpoint.step, summary={"value": values})
        self._run_id, self._step = checkpoint.run_id, checkpoint.step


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
        weakref.finalize(self, _close, self._records)
        self.add(file_version="brain.Event:2")

    def add(self, **fields: Any) -> None:
        from tensorboardX.proto import event_pb2

        self._records.write(event_pb2.Event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()


def _close(records: Any) -> None:
    # Every event was flushed, so this can only repeat a failure that has been raised.
    with contextlib.suppress(OSError):
        records.close()


def _next_name(folder: Path) -> str:
    """Returns a name that sorts last whatever the clock: TensorBoard reads in that order."""
    stamps = (
        re.match(r"\d{10}\b", file.name[len(_PREFIX) :]) for file in folder.glob(f"{_PREFIX}*")
    )
    seconds = max([int(time.time()), *(int(stamp[0]) + 1 for stamp in stamps if stamp)])
    return f"{_PREFIX}{seconds:010d}.{os.getpid()}"
