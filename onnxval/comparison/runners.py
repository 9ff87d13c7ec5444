"""One provider of a comparison, with its model and its session."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field

import numpy as np

from onnxval.errors import InputError, ProviderError
from onnxval.load.model import Model, Value
from onnxval.load.names import match_names
from onnxval.providers import Provider, Session
from onnxval.providers.base import Arrays


@dataclass(eq=False)
class Runner:
    """`model` is the reference's own or a twin of it. After a `failure` the runner gets no more samples."""

    provider: Provider
    model: Model
    original: Model
    session: Session | None = None
    failure: ProviderError | None = None
    info: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._early: tuple[Arrays, dict[str, Value] | None] | None = None
        self._inputs = _match(
            "input", self.model, [spec.name for spec in self.model.inputs], [spec.name for spec in self.original.inputs]
        )
        # The reference's name for each output that both models have.
        self.renames = match_names(
            [spec.name for spec in self.model.outputs], [spec.name for spec in self.original.outputs]
        )
        if not self.renames:
            raise InputError(f"{self.model.name} and {self.original.name} have no output in common")

    @property
    def label(self) -> str:
        return self.provider.label

    @property
    def is_unavailable(self) -> bool:
        return self.failure is not None and self.failure.kind == "unavailable"

    def load(self) -> None:
        try:
            self.session = self.provider.load(self.model)
            self.info = self.provider.info()
        except ProviderError as error:
            self.failure = error

    def start_early(self, arrays: Arrays, budget: int) -> None:
        """Load, run the first sample and get the tap ready, all while the caller is still importing torch."""
        self.load()
        outputs = self.run(arrays)
        self._early = arrays, outputs
        if outputs is not None and self.session is not None and self.provider.spec.is_ort:
            with contextlib.suppress(ProviderError):  # The walk meets the same failure, and reports it.
                self.session.tap(self.inputs_for(arrays), budget)

    def inputs_for(self, arrays: Arrays) -> Arrays:
        """A twin may name its inputs differently, or take them in a narrower type."""
        if self.model is self.original:
            return arrays
        fitted = {}
        for spec in self.model.inputs:
            value = arrays[self._inputs[spec.name]]
            with np.errstate(over="ignore"):
                fitted[spec.name] = value if spec.dtype is None else value.astype(spec.dtype, copy=False)
        return fitted

    def run(self, arrays: Arrays) -> dict[str, Value] | None:
        early, self._early = self._early, None
        if early is not None and early[0] is arrays:
            return early[1]
        if self.session is None or self.failure is not None:
            return None
        try:
            return self.session.run(self.inputs_for(arrays))
        except ProviderError as error:
            self.failure = error
            return None


def _match(kind: str, model: Model, wanted: list[str], offered: list[str]) -> dict[str, str]:
    matched = match_names(wanted, offered)
    if missing := [name for name in wanted if name not in matched]:
        raise InputError(f"{model.name} has the {kind} {missing[0]!r}, which the reference model lacks: it is no twin")
    return matched
