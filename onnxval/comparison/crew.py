"""The providers of one comparison, and the threads that wait on them."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from types import TracebackType
from typing import Any, Self, TypeVar

from onnxval.providers import Provider

_Result = TypeVar("_Result")


class Crew(ExitStack):
    """Each provider has one thread, so its tasks run in order and its worker never gets two calls at once."""

    def __init__(self) -> None:
        super().__init__()
        self._threads: dict[Provider, ThreadPoolExecutor] = {}
        self._started: list[Future[Any]] = []

    @property
    def providers(self) -> list[Provider]:
        return list(self._threads)

    def hire(self, provider: Provider) -> None:
        self._threads[self.enter_context(provider)] = ThreadPoolExecutor(max_workers=1)

    def start(self, provider: Provider, task: Callable[..., _Result], *arguments: Any) -> Future[_Result]:
        future = self._threads[provider].submit(task, *arguments)
        self._started = [each for each in self._started if not each.done()] + [future]
        return future

    def wait(self) -> None:
        wait(self._started)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        if error is not None and not all(future.done() for future in self._started):
            for provider in self._threads:
                provider.abort()
        for thread in self._threads.values():
            thread.shutdown(cancel_futures=True)
        return super().__exit__(kind, error, traceback)
