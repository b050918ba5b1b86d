"""Live curves in Visdom, sent so that training never waits for the server."""

import atexit
import threading
import warnings
from collections.abc import Iterable

from flax_extra._internal.output import is_main_process
from flax_extra.report._closing import Closing
from flax_extra.report._curves import Curves
from flax_extra.report._events import EventT, is_last
from flax_extra.report._training import STEP_TIME
from flax_extra.report._visdom_client import VisdomClient

_SECONDS_BETWEEN_BATCHES = 0.5
_SECONDS_FOR_LAST_TRY = 0.1


class VisdomPlotter(Closing):
    """Draws one Visdom window a metric, with one line for each group, or each fold and repeat.

    Use it as a stage, as `on_step`, or as both. A background thread sends the curves twice a
    second. If the server is absent, frozen or killed, training goes on, with one warning, and
    the curves return when the server does. A new run replaces the windows in `env`, and a resumed
    run continues them. The visdom package is needed only to run the server.

    Args:
        server: The server's URL, such as `"http://localhost:8097"`.
        env: The Visdom environment to draw in.
        metrics: The names of the metrics to draw. By default, all.
        max_points: The most points that a window holds. Longer curves are thinned evenly.
        timeout: The seconds to wait for an answer.
    """

    def __init__(
        self,
        server: str,
        env: str = "main",
        *,
        metrics: Iterable[str] | None = None,
        max_points: int = 4000,
        timeout: float = 2.0,
    ) -> None:
        self._client = VisdomClient(server, env, timeout)
        self._curves = Curves(metrics, max_points)
        self._has_warned = False
        self._hurry = threading.Event()
        # Guards the curves and all that follows. It is never held during a request.
        self._changed = threading.Condition()
        self._is_sending = False
        self._is_closed = False
        self._has_unsent = False
        self._is_frozen = False
        self._failure: str | None = None
        self._earlier_step_times: dict[int, float] | None = None
        self._continued: set[str] = set()

    def __call__(self, event: EventT) -> EventT:
        """Queues the event's points, and returns its argument."""
        if not is_main_process():
            return event
        with self._changed:
            self._curves.add(event)
            self._has_unsent = True
            self._is_closed = False
            if not self._is_sending:
                self._start()
        if is_last(event):
            self._hurry.set()
        self._warn_once()
        return event

    def close(self) -> None:
        """Sends what is left, unless the server is frozen. The end of the program does this too."""
        with self._changed:
            self._is_closed = True
            self._hurry.set()
            self._changed.wait_for(lambda: not self._is_sending, _SECONDS_FOR_LAST_TRY)
            # Only a frozen server is slow to fail: an absent one refuses at once.
            limit = self._client.timeout * (3 * len(self._curves.metrics()) + 3)
            if not self._changed.wait_for(lambda: self._is_frozen or not self._is_sending, limit):
                self._failure = "timed out"
        atexit.unregister(self.close)
        self._warn_once()

    def __repr__(self) -> str:
        return f"VisdomPlotter({self._client.address!r}, env={self._client.env!r})"

    def _start(self) -> None:
        threading.Thread(target=self._send_while_needed, name="visdom", daemon=True).start()
        self._is_sending = True
        atexit.unregister(self.close)
        atexit.register(self.close)

    def _warn_once(self) -> None:
        # Warns in the caller's thread, where the caller's filters and handlers apply.
        if self._failure is not None and not self._has_warned:
            self._has_warned = True
            message = (
                f"cannot reach Visdom at {self._client.address} ({self._failure}): "
                "training goes on, and the curves return when the server does"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def _send_while_needed(self) -> None:
        while (metrics := self._next_batch()) is not None:
            is_last_try = self._is_closed
            try:
                for metric in metrics:
                    self._send(metric)
            except OSError as error:
                self._note_failure(error, retry=not is_last_try)
            self._hurry.wait(0 if self._is_closed else _SECONDS_BETWEEN_BATCHES)
            self._hurry.clear()

    def _next_batch(self) -> list[str] | None:
        """Returns the windows to send, or `None` when the thread should end."""
        with self._changed:
            self._is_sending = self._has_unsent
            self._has_unsent = False
            self._changed.notify_all()
            return self._curves.metrics() if self._is_sending else None

    def _send(self, metric: str) -> None:
        if metric not in self._continued:
            self._continue(metric)
        with self._changed:
            lines = self._curves.lines(metric)
        if lines:
            self._client.draw(metric, lines)
        with self._changed:
            self._is_frozen = False

    def _continue(self, metric: str) -> None:
        """Takes over what the metric's window holds, unless this run began at step 1."""
        step_times = self._step_times()
        with self._changed:
            is_new_run = self._curves.trained_from(step_times) <= 1
        earlier = [] if is_new_run else self._client.read(metric)
        with self._changed:
            self._curves.add_earlier(metric, earlier, self._curves.trained_from(step_times))
        self._continued.add(metric)

    def _step_times(self) -> dict[int, float]:
        """Returns the step times that the server had before this plotter drew anything."""
        if self._earlier_step_times is None:
            self._earlier_step_times = {
                step: seconds
                for line in self._client.read(STEP_TIME)
                for step, seconds in zip(line.steps, line.values, strict=True)
            }
        return self._earlier_step_times

    def _note_failure(self, error: OSError, *, retry: bool) -> None:
        with self._changed:
            self._failure = error.strerror or str(error)
            self._is_frozen = isinstance(error, TimeoutError)
            self._has_unsent |= retry
            self._changed.notify_all()
