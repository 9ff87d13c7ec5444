"""The sides of a comparison at work, each with its provider, its session and a thread that waits on it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any, TypeVar

from onnxval.errors import ProviderError
from onnxval.runtimes import Arrays, Provider, Run, Runtime, Session, Side
from onnxval.workers import open_provider

if TYPE_CHECKING:
    from onnxval.load.model import Model

_Result = TypeVar("_Result")


class Runner:
    """Its tasks run in order, so its worker never gets two calls at once. After a `failure` it runs nothing more."""

    def __init__(self, provider: Provider):
        self.provider = provider
        self.failure: ProviderError | None = None
        self.info: dict[str, str] = {}
        self.side: Side
        self.session: Session | None = None
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._latest: Future[Any] | None = None
        self._started = self.submit(self._start)

    def _start(self) -> None:
        try:
            self.provider.expect_audits()
            self.info = self.provider.info()
        except ProviderError as error:
            self.failure = error

    @property
    def label(self) -> str:
        return self.provider.label

    @property
    def is_unavailable(self) -> bool:
        return self.failure is not None and self.failure.kind == "unavailable"

    def submit(self, task: Callable[..., _Result], *arguments: Any) -> Future[_Result]:
        self._latest = future = self._thread.submit(task, *arguments)
        return future

    def wait(self) -> None:
        """Afterwards the caller's own thread may use the session."""
        wait([self._latest] if self._latest else [])

    def load(self, model: Model) -> None:
        self.side = Side(model, self.provider.runtime)
        self.provider.runtime.check(model)
        self._started.result()
        try:
            if self.failure is None:
                self.session = self.provider.load(model)
                # A recording tells where it was made only once it is open.
                self.info |= self.provider.info()
        except ProviderError as error:
            self.failure = error

    def run(self, inputs: Arrays) -> Run | None:
        """None if it had failed before. If it fails now, the run has no outputs."""
        if self.session is None or self.failure is not None:
            return None
        outputs = None
        try:
            outputs = self.session.run(inputs)
        except ProviderError as error:
            self.failure = error
        return Run(self.side, self.provider, self.session, inputs, outputs)

    def stop(self, interrupted: bool) -> None:
        if interrupted and self._latest is not None and not self._latest.done():
            self.provider.abort()
        self._thread.shutdown(cancel_futures=True)


@contextlib.contextmanager
def open_runners(runtimes: Iterable[Runtime], timeout: float | None) -> Iterator[list[Runner]]:
    with contextlib.ExitStack() as providers:
        runners = [Runner(providers.enter_context(open_provider(each, timeout=timeout))) for each in runtimes]
        interrupted = True
        try:
            yield runners
            interrupted = False
        finally:
            for runner in runners:
                runner.stop(interrupted)
