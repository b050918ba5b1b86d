"""Keeps one process that fails, ends or hangs from leaving the others waiting in silence.

Each process has a thread that reads the others' notes, since the main thread may be waiting for
the devices, where no Python runs. A note says that its process has failed, has ended, or is at
work on something that the others need.
"""

import atexit
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NoReturn

import jax

from flax_extra._runtime import key_value_store as store

_NOTES = "flax_extra/notes"
_FAILED = "failed"
_ENDED = "ended"
_AT_WORK = "at work"

_POLL_SECONDS = 0.5
# After a failure, this is left for `with` blocks to close. Process 0 holds the service, and so
# stays a little longer.
_UNWIND_SECONDS = 4.0
_SERVICE_SECONDS = 1.0
_REPORT_SECONDS = 60.0
_LONGEST_ERROR = 2000


@dataclass
class Wait:
    """Something that this process is doing, and that the others take part in.

    Attributes:
        place: Where, in the user's terms.
        missing: The processes that have yet to come, or `None` if that cannot be told.
        since: When it began.
        is_reported: Whether the user has been told that it takes long.
    """

    place: str
    missing: Collection[int] | None
    since: float
    is_reported: bool = False


class Watchdog:
    """The thread of one process.

    Attributes:
        on_wait: Called from the thread during a long wait, with the seconds so far and with
            whether an absent process is the cause. It may end the process.
    """

    def __init__(self) -> None:
        self.on_wait: Callable[[float, bool], None] = lambda seconds, is_in_vain: None
        self._own = jax.process_index()
        self._peers = [process for process in range(jax.process_count()) if process != self._own]
        self._wait: Wait | None = None
        self._notes: dict[str, dict[int, str]] = {}
        self._is_noted_at_work = False
        self._has_seen_failure = threading.Event()
        self._is_closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="flax_extra watchdog", daemon=True)
        self._thread.start()

    @contextmanager
    def watching(self, place: str, missing: Collection[int] | None) -> Iterator[Wait]:
        """Watches a wait for the `missing` processes, for any, or with `()` this one's own work."""
        outer = self._wait
        self._wait = Wait(place, missing, time.monotonic())
        try:
            yield self._wait
        finally:
            self._wait = outer

    def raise_if_failed(self) -> None:
        """Raises if another process has ended with an error."""
        if self._has_seen_failure.is_set():
            raise RuntimeError(self._failure())

    def ended(self) -> Collection[int]:
        """Returns the processes whose script is over."""
        return self._notes.get(_ENDED, {}).keys()

    def close(self, *, has_failed: bool) -> None:
        """Ends the thread at exit. After a failure it stays, to cut JAX's shutdown short."""
        if has_failed:
            self._has_seen_failure.wait(_UNWIND_SECONDS)
        self._is_closing.set()
        if not self._has_seen_failure.is_set():
            self._thread.join()

    def _run(self) -> None:
        while not self._is_closing.wait(_POLL_SECONDS):
            try:
                self._notes = _read_notes()
                self._note_own_work()
            except (jax.errors.JaxRuntimeError, ConnectionError):
                return  # The script has shut the service down.
            if _FAILED in self._notes:
                self._end_after_failure()
            if self._wait is not None:
                self._look_at(self._wait)

    def _note_own_work(self) -> None:
        """Tells the others that a long delay is a step or a save, and not a hang."""
        wait = self._wait
        is_long = wait is not None and time.monotonic() - wait.since > _POLL_SECONDS
        is_at_work = wait is not None and is_long and not wait.missing
        if is_at_work and not self._is_noted_at_work:
            store.put(_note_key(_AT_WORK), b"")
        elif self._is_noted_at_work and not is_at_work:
            store.delete(_note_key(_AT_WORK))
        self._is_noted_at_work = is_at_work

    def _look_at(self, wait: Wait) -> None:
        awaited = self._peers if wait.missing is None else wait.missing
        absent = [process for process in awaited if process not in self._notes.get(_AT_WORK, {})]
        named = wait.missing or absent
        seconds = time.monotonic() - wait.since
        if named and seconds > _REPORT_SECONDS and not wait.is_reported:
            wait.is_reported = True
            _say(
                f"Process {self._own} has waited {seconds:.0f} seconds for "
                f"{name_processes(named)} in {wait.place}, and goes on waiting."
            )
        if awaited:
            self.on_wait(seconds, bool(absent))

    def _failure(self) -> str:
        process, error = min(self._notes[_FAILED].items())
        return f"process {process} has ended with {error}"

    def _end_after_failure(self) -> NoReturn:
        if self._own not in self._notes[_FAILED]:
            _say(f"Process {self._own} is ending, because {self._failure()}")
        self._has_seen_failure.set()
        _exit_with_failure(self._own)


@functools.cache
def watchdog() -> Watchdog:
    """Returns this process's watchdog, which the first call starts."""
    return Watchdog()


def name_processes(processes: Collection[int]) -> str:
    """Names them in a message."""
    if len(processes) == 1:
        return f"process {min(processes)}"
    shown = ", ".join(map(str, sorted(processes)[:8]))
    return f"processes {shown}" + (", ..." if len(processes) > 8 else "")


def exit_now(status: int) -> NoReturn:
    """Ends the process from any thread, without waiting for anything."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


@atexit.register
def _leave() -> None:
    """Runs ahead of JAX's own handler, which would wait minutes for the other processes."""
    if not jax.distributed.is_initialized() or jax.process_count() == 1:
        return
    # Python keeps the exception that ended a script here. At a prompt, none ends anything.
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    with suppress(jax.errors.JaxRuntimeError):  # The service may have gone with process 0.
        if error is None:
            store.put(_note_key(_ENDED), b"")
        else:
            text = f"{type(error).__name__}: {error}"[:_LONGEST_ERROR]
            store.put(_note_key(_FAILED), text.encode(errors="backslashreplace"))
    if watchdog.cache_info().currsize:
        watchdog().close(has_failed=error is not None)
    elif error is not None:  # No thread can start any more.
        _exit_with_failure(jax.process_index())


def _exit_with_failure(process: int) -> NoReturn:
    time.sleep(_UNWIND_SECONDS + (_SERVICE_SECONDS if process == 0 else 0))
    exit_now(1)


def _note_key(kind: str) -> str:
    return f"{_NOTES}/{kind}/{jax.process_index()}"


def _read_notes() -> dict[str, dict[int, str]]:
    notes: dict[str, dict[int, str]] = {}
    for key, text in store.get_all(_NOTES).items():
        *_, kind, process = key.split("/")
        notes.setdefault(kind, {})[int(process)] = text.decode()
    return notes


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
