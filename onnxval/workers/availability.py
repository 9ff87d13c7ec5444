"""Which providers work on this machine."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from onnxval.errors import ProviderError
from onnxval.runtimes.registry import DEFAULT_PROVIDERS
from onnxval.workers import open_provider


@dataclass
class Availability:
    name: str
    info: dict[str, str] = field(default_factory=dict)
    # Why it does not work, with the remedy.
    problem: str | None = None


def check_providers(names: Sequence[str] = DEFAULT_PROVIDERS) -> list[Availability]:
    found = []
    with ExitStack() as stack:
        for name, provider in [(name, stack.enter_context(open_provider(name))) for name in names]:
            try:
                found.append(Availability(name, provider.info()))
            except ProviderError as error:
                found.append(Availability(name, problem=str(error).removeprefix(f"{name}: ")))
    return found


def working_providers() -> list[str]:
    return [each.name for each in check_providers() if each.problem is None]
