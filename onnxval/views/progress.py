"""A progress bar, on a terminal only."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from onnxval.views.text import plain


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int | None], None]]:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("starting", total=None)

        def update(activity: str, done: int, total: int | None) -> None:
            # One more than the total, so that the clock runs on into the next activity.
            bar.update(task, description=plain(activity), completed=done, total=(total or done * 2) + 1)

        yield update
