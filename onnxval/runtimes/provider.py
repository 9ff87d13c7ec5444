"""A runtime that has been started, and one run on it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from onnxval.errors import ProviderError
from onnxval.runtimes.base import Edit, Runtime, Side
from onnxval.runtimes.session import Arrays, Closing, Session

if TYPE_CHECKING:
    from onnxval.load.model import Model

# Experiments come back to the same edit for sample after sample, but each session holds a copy of the weights.
_MOST_EDITED_SESSIONS = 3


class Provider(Closing):
    """Runs in this process. `workers.remote` has the kind that runs in a process of its own."""

    def __init__(self, runtime: Runtime):
        self.runtime = runtime
        # Hears how many nodes of how many have been judged.
        self.on_step: Callable[[int, int | None], None] = lambda done, total: None
        self._edited: dict[Side, Session] = {}
        self._ended = False
        self._start()

    def _start(self) -> None:
        self.runtime.start()

    @property
    def label(self) -> str:
        return str(self.runtime)

    def info(self) -> dict[str, str]:
        return self.runtime.info()

    def expect_audits(self) -> None:
        """A chance to get ready for them while the caller reads the model."""

    def passes(self) -> list[str]:
        return self.runtime.passes()

    def load(self, model: Model, runtime: Runtime | None = None) -> Session:
        """`runtime` is an edit of this provider's own."""
        return (runtime or self.runtime).load(model)

    def edited_session(self, side: Side) -> Session:
        """The provider keeps the session, and closes it once a few others have been asked for."""
        session = self._edited.pop(side, None)
        if session is None and len(self._edited) >= _MOST_EDITED_SESSIONS:
            self._edited.pop(next(iter(self._edited))).close()
        self._edited[side] = session or self.load(side.model, side.runtime)
        return self._edited[side]

    def require_open(self) -> None:
        if self._ended:
            raise ProviderError(f"{self.label} has been closed", provider=self.label)

    def abort(self) -> None:
        """Stop soon, even in the middle of work that another thread began."""
        self._ended = True

    def close(self) -> None:
        while self._edited:
            self._edited.popitem()[1].close()


@dataclass(frozen=True)
class Run:
    """One side on one sample. `outputs` are those of the untouched run, or None if that failed or was not made."""

    side: Side
    provider: Provider
    session: Session
    inputs: Arrays
    outputs: Arrays | None = None

    @property
    def runtime(self) -> Runtime:
        return self.side.runtime

    @property
    def model(self) -> Model:
        return self.side.model

    def edited(self, edit: Edit, more_inputs: Arrays | None = None) -> Run:
        """The same sample, run again on the edited side. Raises ProviderError if the runtime refuses that."""
        side, inputs = edit(self.side), {**self.inputs, **(more_inputs or {})}
        session = self.provider.edited_session(side)
        return Run(side, self.provider, session, inputs, session.run(inputs))
