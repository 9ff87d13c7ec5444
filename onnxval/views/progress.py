"""Progress on standard error: a bar on a terminal, and in a log a line now and then."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from onnxval.views.text import plain

_SECONDS_BETWEEN_LINES = 15
# An estimate is shown once an activity has gone on for this long and this many steps. The first is often slow.
_SECONDS_TO_ESTIMATE, _STEPS_TO_ESTIMATE = 3, 3


class _Notices(logging.Handler):
    def __init__(self, console: Console):
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console.print(f"onnxval: {plain(record.getMessage())}", markup=False, soft_wrap=True)


class _Meter:
    """Says how far an activity is, and how long the rest of it should take."""

    def __init__(self) -> None:
        self._activity, self._since, self._done_then = "", 0.0, 0

    def describe(self, activity: str, done: int, total: int | None) -> str:
        now = time.monotonic()
        if activity != self._activity or done < self._done_then:
            self._activity, self._since, self._done_then = activity, now, done
        text = activity + (f": {done:,} of {total:,}" if total else f": {done:,}" if done else "")
        if total and done - self._done_then >= _STEPS_TO_ESTIMATE and now - self._since > _SECONDS_TO_ESTIMATE:
            left = (total - done) * (now - self._since) / (done - self._done_then)
            text += f", about {timedelta(seconds=round(left))} left"
        return text


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int | None], None]]:
    console, meter, last_line = Console(stderr=True, highlight=False), _Meter(), time.monotonic()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    logger, notices = logging.getLogger("onnxval"), _Notices(console)
    logger.setLevel(logging.INFO)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("starting", total=None)

        def update(activity: str, done: int, total: int | None) -> None:
            nonlocal last_line
            text = meter.describe(activity, done, total)
            # One more than the total, so that the clock runs on into the next activity.
            bar.update(task, description=plain(text), completed=done, total=(total or done * 2) + 1)
            if not console.is_terminal and time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                logger.info(text)

        logger.addHandler(notices)
        try:
            yield update
        finally:
            logger.removeHandler(notices)
