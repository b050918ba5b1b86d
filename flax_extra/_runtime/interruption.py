"""Lets SIGTERM end a wait for a data loader, whose workers may have died of the same signal."""

import signal
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

from flax_extra._runtime.processes import StopRequest

T = TypeVar("T")

TERMINATED = 128 + signal.SIGTERM
"""The exit status of a process that SIGTERM ended."""

_SIGNAL_DELAY_SECONDS = 0.3


class Interrupted(BaseException):
    """Ends an `interruptibly` call. It is no `Exception`, which a loader might catch and retry."""


def interruptibly(function: Callable[..., T], *arguments: object) -> T:
    """Calls `function`. If it still blocks a moment after SIGTERM, it raises `Interrupted`."""
    return function(*arguments)


def interruptible_call(frame: FrameType | None) -> FrameType | None:
    """Returns the frame of the `interruptibly` call that `frame` runs in, if there is one."""
    frames = traceback.walk_stack(frame) if frame else ()
    return next((outer for outer, _ in frames if outer.f_code is interruptibly.__code__), None)


def is_stop_coming(stop: StopRequest) -> bool:
    """Waits briefly for a request, as a scheduler may signal the workers before their parent."""
    deadline = time.monotonic() + _SIGNAL_DELAY_SECONDS
    while not stop.requested and time.monotonic() < deadline:
        time.sleep(0.01)
    return stop.requested
