"""Lets a request to stop end a wait for a data loader, whose workers may have died with it."""

import time
from collections.abc import Callable
from types import FrameType
from typing import Protocol, TypeVar

T = TypeVar("T")

_SIGNAL_DELAY_SECONDS = 0.3


class StopRequest(Protocol):
    """What a reader of data knows of stopping. A request takes effect once all have heard it."""

    @property
    def requested(self) -> bool:
        """Whether this process has been asked to stop."""

    @property
    def agreed(self) -> bool:
        """Whether to stop now. All processes get the same answer at the same point."""

    def agree(self) -> None:
        """Records that an exchange showed some process to have been asked."""


class Interrupted(BaseException):
    """Ends an `interruptibly` call. It is no `Exception`, which a loader might catch and retry."""


def interruptibly(function: Callable[..., T], *arguments: object) -> T:
    """Calls `function`. If it still blocks a moment after a request, it raises `Interrupted`."""
    return function(*arguments)


def interruptible_call(frame: FrameType | None) -> FrameType | None:
    """Returns the frame of the `interruptibly` call that `frame` runs in, if there is one."""
    while frame is not None and frame.f_code is not interruptibly.__code__:
        frame = frame.f_back
    return frame


def is_stop_coming(stop: StopRequest) -> bool:
    """Waits briefly for a request, as a scheduler may signal the workers before their parent."""
    deadline = time.monotonic() + _SIGNAL_DELAY_SECONDS
    while not stop.requested and time.monotonic() < deadline:
        time.sleep(0.01)
    return stop.requested
