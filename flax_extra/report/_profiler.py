"""A profiler trace of one interval between checkpoints."""

import atexit
import os
import warnings

import jax

from flax_extra._internal.checks import whole_number
from flax_extra._internal.files import local_folder
from flax_extra.report._closing import Closing
from flax_extra.state import Checkpoint


class Profiler(Closing):
    """A stage that records a `jax.profiler` trace from one checkpoint to the next, once.

    Open the trace in XProf, in TensorBoard's profile tab or in Perfetto.

    Args:
        output_dir: The folder for the trace. With several processes, each gets a subfolder.
        after_step: The trace begins at the first checkpoint at or after this step. The default
            leaves out the first step, which compiles.
    """

    def __init__(self, output_dir: str | os.PathLike[str], *, after_step: int = 1) -> None:
        self.output_dir = local_folder("output_dir", output_dir)
        self._after_step = whole_number("after_step", after_step, minimum=0)
        self._has_started = False
        self._is_tracing = False

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        """Starts or ends the trace, and returns the checkpoint."""
        if self._has_started:
            self.close()
        elif not (checkpoint.is_last or checkpoint.is_preempted):
            if checkpoint.step >= self._after_step:
                self._start()
        elif not checkpoint.is_preempted:
            warnings.warn(
                f"nothing was profiled: the run ended at step {checkpoint.step}, with no earlier "
                f"checkpoint at or past after_step={self._after_step}. Lower after_step, or "
                "train for longer",
                stacklevel=2,
            )
        return checkpoint

    def close(self) -> None:
        """Writes a trace that is under way. The end of the program does this too."""
        if self._is_tracing:
            self._is_tracing = False
            atexit.unregister(self.close)
            jax.profiler.stop_trace()

    def __repr__(self) -> str:
        return f"Profiler({str(self.output_dir)!r}, after_step={self._after_step})"

    def _start(self) -> None:
        folder = self.output_dir
        if jax.process_count() > 1:  # JAX names a trace by its host, which processes may share.
            folder /= f"process_{jax.process_index()}"
        folder.mkdir(parents=True, exist_ok=True)
        jax.profiler.start_trace(folder)
        self._has_started = True
        self._is_tracing = True
        atexit.register(self.close)
