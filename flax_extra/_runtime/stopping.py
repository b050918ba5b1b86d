"""Makes SIGTERM and Ctrl-C wait for a moment at which the run is whole.

This is the one module that handles those signals. A loop has a `Stopper`, which decides when to
stop and when to exit. Stages learn of it through `ask` alone.
"""

import functools
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import NoReturn

import jax

from flax_extra._runtime import key_value_store
from flax_extra._runtime.interruption import (
    Interrupted,
    interruptible_call,
    is_stop_coming,
)
from flax_extra._runtime.processes import gather_json
from flax_extra._runtime.watchdog import exit_now, watchdog

# The exit status of a process that SIGTERM ended.
_TERMINATED = 128 + signal.SIGTERM
_GRACE_SECONDS = 10.0
# After SIGTERM, a fetch that is seen waiting twice, this far apart, is interrupted.
_FETCH_SECONDS = 0.5
# JAX looks at the flag that its own SIGTERM handler sets once a second.
_NOTICE_SECONDS = 1.5
_NOTICE_KEY = "RECEIVED_PREEMPTION_NOTICE"
# After SIGTERM, this long is waited for a process that is busy with something else, and this long
# for one that is taking a step or saving. Schedulers commonly allow 30 seconds.
_ABSENT_PEER_SECONDS = 20.0
_WORKING_PEER_SECONDS = 300.0

# A process has one SIGTERM handler. This is the stopper that installed it last.
_active: "weakref.ref[Stopper] | None" = None


def active_stopper() -> "Stopper | None":
    """Returns the stopper of the loop that SIGTERM goes to, if there is one."""
    return None if _active is None else _active()


def ask() -> bool:
    """Tells a stage whether any process has been asked to stop. All processes must call it."""
    stopper = active_stopper()
    is_requested = stopper is not None and (stopper.requested or stopper.agreed)
    is_agreed = any(gather_json(is_requested))
    if is_agreed and stopper is not None:
        stopper.agree()
        stopper.has_told_a_stage = True
    return is_agreed


class Stopper:
    """Decides whether the loop should stop, from the signals that have not yet had their effect.

    Attributes:
        requested: Whether this process has received SIGTERM.
        held_interrupt: Raises the Ctrl-C that is being held back, if there is one.
        has_told_a_stage: Whether a stage has learned of the stop, and so may have left its work
            on the latest checkpoint undone.
    """

    def __init__(self) -> None:
        self._forget_request()
        self._is_alone = jax.process_count() == 1
        self.held_interrupt: Callable[[], object] | None = None
        self._stuck_fetch: FrameType | None = None
        self._has_looked_for_notice = False
        self._was_terminated = False
        if not self._is_alone:
            _impatience().forget()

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
        global _active
        owner: int | None = os.getpid()

        def note(number: int, frame: FrameType | None) -> None:
            if os.getpid() == owner:
                self._on_termination(frame)
                return
            # A forked worker inherited this handler, and must still end when it is told to.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

        is_ours = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and _on_main_thread()
        try:
            with _handler(signal.SIGTERM, note, is_ours), self._excusing_workers(is_ours):
                if is_ours:
                    _active = weakref.ref(self)
                    if not self._is_alone:
                        _impatience().listen()
                    self._look_for_earlier_signal()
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
            is_second = self.held_interrupt is not None
            self.held_interrupt = lambda: previous(number, frame)
            if is_second:  # Whatever hangs, the user gets out.
                self.allow_interrupt()

        try:
            with _handler(signal.SIGINT, hold, callable(previous)):
                yield
        finally:
            self.allow_interrupt()

    def allow_interrupt(self) -> None:
        """Raises the `KeyboardInterrupt` that was held back, if there is one."""
        if self.held_interrupt is not None:
            interrupt = self.held_interrupt
            self.held_interrupt = None
            interrupt()

    def exit(self) -> NoReturn:
        """Ends the process as SIGTERM asked, unwinding the user's code on the way."""
        self._forget_request()
        raise SystemExit(_TERMINATED)

    def exit_soon(self) -> None:
        """As `exit`, where no exception can be raised: the user has left the loop.

        The script gets a few seconds to close its stages and finish.
        """
        self._forget_request()
        if sys.is_finalizing():  # The script has already finished, and no thread can start.
            exit_now(_TERMINATED)
        threading.Thread(target=_exit_after_main_thread, name="flax_extra SIGTERM").start()

    def _forget_request(self) -> None:
        """A script may catch the exit, and train on."""
        self.requested = False
        self._agreed = False
        self.has_told_a_stage = False

    def _on_termination(self, frame: FrameType | None) -> None:
        earlier = self._stuck_fetch
        self._stuck_fetch = interruptible_call(frame)
        if earlier is not None and earlier is self._stuck_fetch:
            self._stuck_fetch = None
            raise Interrupted
        if not self.requested:
            self._request()
            self._wrap_child_handler()  # A loader may have installed one since the loop began.
        elif self._stuck_fetch is not None:
            self._look_again_soon()

    def _request(self) -> None:
        if not self.requested:
            self.requested = True
            self._was_terminated = True
            self._look_again_soon()

    def _look_again_soon(self) -> None:
        """Has the handler run once more, so that it can raise if a fetch is still waiting.

        Only the main thread looks at its own frames: walking them from another one is not safe.
        """

        def signal_again() -> None:
            if self.requested and callable(signal.getsignal(signal.SIGTERM)):
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

        timer = threading.Timer(_FETCH_SECONDS, signal_again)
        timer.daemon = True
        timer.start()

    def _look_for_earlier_signal(self) -> None:
        """Takes over a SIGTERM that the handler of `jax.distributed` noted, and then ignored."""
        if self._has_looked_for_notice or not jax.distributed.is_initialized():
            return
        self._has_looked_for_notice = True

        def look(wait_seconds: float) -> None:
            if _has_notice(wait_seconds):
                self._request()

        look(0.05)
        if not self.requested:
            threading.Thread(target=look, args=[_NOTICE_SECONDS], name="flax_extra notice").start()

    @contextmanager
    def _excusing_workers(self, wanted: bool) -> Iterator[None]:
        """Keeps the death of a loader's worker from raising, if SIGTERM is what killed it.

        PyTorch's SIGCHLD handler raises wherever the main thread is, even in a save. After
        SIGTERM the wrapper stays, since a background save outlasts the loop.
        """
        wrapper = self._wrap_child_handler() if wanted else None
        try:
            yield
        finally:
            if wrapper is not None and not self._was_terminated:
                _restore(signal.SIGCHLD, wrapper, wrapper.handler)

    def _wrap_child_handler(self) -> "_ChildHandler | None":
        handler = signal.getsignal(signal.SIGCHLD) if hasattr(signal, "SIGCHLD") else None
        if not callable(handler):
            return None
        wrapper = _ChildHandler(handler, lambda: self._was_terminated or is_stop_coming(self))
        signal.signal(signal.SIGCHLD, wrapper)
        return wrapper


@dataclass(frozen=True, eq=False)
class _ChildHandler:
    """Runs a SIGCHLD handler, and drops its error if that is excused."""

    handler: Callable[[int, FrameType | None], object]
    is_excused: Callable[[], bool]

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.handler(number, frame)
        except RuntimeError:
            if not self.is_excused():
                raise


class _Impatience:
    """Ends a process that keeps waiting for another after SIGTERM, from the watchdog's thread."""

    def __init__(self) -> None:
        self._signalled_at: float | None = None
        # Python runs no handler while it waits for the devices, but does write to this pipe.
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._reader, False)
        os.set_blocking(self._writer, False)
        # A forked worker's signals are not this process's.
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
        watchdog().on_wait = self._on_wait

    def forget(self) -> None:
        """A script may catch the exit, and start another loop."""
        self._signals()
        self._signalled_at = None

    def listen(self) -> None:
        """Asks Python for word of each signal, unless an event loop has done so."""
        previous = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        if previous not in (-1, self._writer):
            signal.set_wakeup_fd(previous)

    def _on_wait(self, seconds: float, is_peer_absent: bool) -> None:
        now = time.monotonic()
        if self._signalled_at is None:
            self._signalled_at = now if self._has_signal() else None
            return
        limit = _ABSENT_PEER_SECONDS if is_peer_absent else _WORKING_PEER_SECONDS
        if min(seconds, now - self._signalled_at) > limit:
            print(
                f"Process {jax.process_index()} has waited {limit:.0f} seconds for the others "
                "since SIGTERM, and exits. The run resumes from its last saved checkpoint.",
                file=sys.stderr,
            )
            exit_now(_TERMINATED)

    def _has_signal(self) -> bool:
        stopper = active_stopper()
        if stopper is not None and (stopper.requested or stopper.agreed):
            return True
        return signal.SIGTERM in self._signals() or _has_notice(0.05)

    def _signals(self) -> bytes:
        """Returns the numbers of the signals that have come since the previous call."""
        try:
            return os.read(self._reader, 2**16)
        except BlockingIOError:
            return b""


@functools.cache
def _impatience() -> _Impatience:
    return _Impatience()


def _has_notice(wait_seconds: float) -> bool:
    """Whether the SIGTERM handler that `jax.distributed.initialize` installs has run anywhere."""
    try:
        return key_value_store.has(_NOTICE_KEY, wait_seconds)
    except (jax.errors.JaxRuntimeError, ConnectionError):  # The script has shut the service down.
        return False


def _exit_after_main_thread() -> None:
    threading.main_thread().join(_GRACE_SECONDS)
    exit_now(_TERMINATED)


@contextmanager
def _handler(number: int, handler: Callable[..., None], wanted: bool) -> Iterator[None]:
    if not wanted or not _on_main_thread():
        yield
        return
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        _restore(number, handler, previous)


def _restore(number: int, ours: object, previous: Callable[..., object] | int | None) -> None:
    # A generator may be finalised on any thread, or at exit, when `signal` no longer works. The
    # user may also have installed a handler meanwhile.
    if not sys.is_finalizing() and _on_main_thread() and signal.getsignal(number) is ours:
        signal.signal(number, previous)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
