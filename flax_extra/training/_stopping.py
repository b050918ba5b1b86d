"""Makes SIGTERM and Ctrl-C wait for a moment at which the run is whole."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

import jax

_TERMINATED = 128 + signal.SIGTERM
_GRACE_SECONDS = 10.0


class Stopper:
    """Decides whether the loop should stop, from the signals that have not yet had their effect."""

    def __init__(self) -> None:
        self.requested = self._agreed = False
        self._is_alone = jax.process_count() == 1
        self._interrupt: Callable[[], object] | None = None

    @property
    def agreed(self) -> bool:
        """Whether to stop now. All processes get the same answer at the same point."""
        return self.requested if self._is_alone else self._agreed

    def agree(self) -> None:
        """Records that an exchange showed some process to have received SIGTERM."""
        self._agreed = True

    @contextmanager
    def catching_termination(self) -> Iterator[None]:
        """Turns SIGTERM into `requested`, unless the user handles it."""
        owner: int | None = os.getpid()

        def note(number: int, _: FrameType | None) -> None:
            if os.getpid() == owner:
                self.requested = True
                return
            # A forked worker inherited this handler, and must still end when it is told to.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

        try:
            with _handler(signal.SIGTERM, note, signal.getsignal(signal.SIGTERM) is signal.SIG_DFL):
                yield
        finally:
            owner = None

    @contextmanager
    def holding_interrupts(self) -> Iterator[None]:
        """Holds a first Ctrl-C back until `allow_interrupt`.

        A step consumes the old state, so an exception before the new one is stored loses the run.
        """
        previous = signal.getsignal(signal.SIGINT)

        def hold(number: int, frame: FrameType | None) -> None:
            assert callable(previous)
            is_second = self._interrupt is not None
            self._interrupt = lambda: previous(number, frame)
            if is_second:  # Whatever hangs, the user gets out.
                self.allow_interrupt()

        try:
            with _handler(signal.SIGINT, hold, callable(previous)):
                yield
        finally:
            self.allow_interrupt()

    def allow_interrupt(self) -> None:
        if self._interrupt is not None:
            interrupt, self._interrupt = self._interrupt, None
            interrupt()

    def exit(self) -> None:
        """Ends the process as SIGTERM asked, unwinding the user's code on the way."""
        self.requested = self._agreed = False
        raise SystemExit(_TERMINATED)

    def exit_soon(self) -> None:
        """As `exit`, where no exception can be raised: the user has left the loop.

        The script gets a few seconds to close its stages and finish.
        """
        self.requested = self._agreed = False
        threading.Thread(target=_exit_after_main_thread, name="flax_extra SIGTERM").start()


def _exit_after_main_thread() -> None:
    threading.main_thread().join(_GRACE_SECONDS)
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(_TERMINATED)


@contextmanager
def _handler(number: int, handler: Callable[..., None], wanted: bool) -> Iterator[None]:
    if not wanted or not _on_main_thread():
        yield
        return
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        # The user may have installed a handler meanwhile, and any thread may finalise a generator.
        if signal.getsignal(number) is handler and _on_main_thread():
            signal.signal(number, previous)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
