"""A progress bar for the terminal and the notebook."""

import importlib.util
from collections.abc import Mapping
from typing import Any, TextIO

import tqdm

from flax_extra._internal.output import in_notebook, is_main_process, printable
from flax_extra.report._closing import Closing
from flax_extra.report._events import (
    DIAGNOSTICS,
    Event,
    EventT,
    fold_of,
    is_last,
    is_preempted,
    metrics_of,
)


class ProgressBar(Closing):
    """Shows the step, the rate, the time left and the latest metrics.

    Use it as a stage, as `on_step`, or as both. In cross-validation each fold gets a bar. It is
    silent when its output is a pipe or a file.

    Args:
        file: Where to draw. By default a widget in a notebook, and standard error elsewhere.
    """

    def __init__(self, *, file: TextIO | None = None) -> None:
        self._file = file
        self._bar: Any = None
        self._fold: str | None = None
        self._step = -1
        self._latest: dict[str, float] = {}

    def __call__(self, event: EventT) -> EventT:
        """Moves the bar to the event's step, and returns its argument."""
        groups = metrics_of(event)
        if fold_of(event) != self._fold or event.step < self._step:
            self.close()
        # As both `on_step` and a stage, it gets the last step twice.
        if self._bar is None and event.step != self._step and is_main_process():
            self._bar = self._open(event)
        self._fold = fold_of(event)
        self._step = event.step
        if self._bar is not None:
            self._advance(event, groups)
        return event

    def close(self) -> None:
        """Leaves the bar as it stands. The loop's last step does this too."""
        self._finish()
        self._step = -1

    def __repr__(self) -> str:
        return "ProgressBar()" if self._step < 0 else f"<ProgressBar at step {self._step}>"

    def _open(self, event: Event) -> Any:
        # Counting from this step keeps compilation, and the steps before a resume, out of the rate.
        options = {"initial": event.step, "total": event.n_steps, "desc": fold_of(event)}
        if self._file is not None or not in_notebook():
            return tqdm.tqdm(
                unit="step", file=self._file, disable=None, dynamic_ncols=True, **options
            )
        if importlib.util.find_spec("ipywidgets") is None:
            return tqdm.tqdm(unit="step", **options)
        return importlib.import_module("tqdm.notebook").tqdm(unit="step", **options)

    def _advance(self, event: Event, groups: Mapping[str, Mapping[str, float]]) -> None:
        if not self._bar.disable:
            self._latest |= _headline(groups)
            text = ", ".join(f"{name}={value:.4g}" for name, value in self._latest.items())
            self._bar.set_postfix_str(printable(text), refresh=False)
            is_complete = is_last(event) and not is_preempted(event)
            self._bar.total = event.step if is_complete else event.n_steps
            self._bar.update(event.step - self._bar.n)
        if is_last(event):
            self._finish()

    def _finish(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
        self._latest = {}


def _headline(groups: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    return {
        name if group == "train" else f"{group}/{name}": value
        for group, values in groups.items()
        for name, value in values.items()
        if name not in DIAGNOSTICS and group != "layers"
    }
