"""Ending the command on a signal, as Ctrl-C does, so that it cleans up."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_CAUGHT = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM")]


@contextmanager
def interruptible() -> Iterator[None]:
    """A signal that the caller has turned off, as nohup does, stays off."""
    usual = (signal.SIG_DFL, signal.default_int_handler)
    before = {each: signal.signal(each, _interrupt) for each in _CAUGHT if signal.getsignal(each) in usual}
    try:
        yield
    finally:
        _set_alarm(0)
        for each, handler in before.items():
            signal.signal(each, handler)


def _interrupt(number: int, frame: FrameType | None) -> None:
    """An extension module swallows the exception if it is being imported, so an alarm raises it again."""
    if signal.Signals(number).name == "SIGALRM" and _is_cleaning_up():
        return
    _set_alarm(1)
    raise KeyboardInterrupt


def _set_alarm(seconds: int) -> None:
    if sys.platform != "win32" and signal.getsignal(signal.SIGALRM) is _interrupt:
        signal.alarm(seconds)


def _is_cleaning_up() -> bool:
    error = sys.exception()
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None
