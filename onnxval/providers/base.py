"""What every provider offers. Providers run models and know nothing of tolerances."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from onnxval.load.values import Value
from onnxval.providers.spec import ProviderSpec

if TYPE_CHECKING:
    from onnxval.load.model import Model

Arrays: TypeAlias = "Mapping[str, Value]"
Kernels: TypeAlias = "str | os.PathLike[str] | Mapping[str, Callable[..., Any]] | None"
# The label of a node that needs no device: ORT computed it from constants when it loaded the model.
FOLDED = "folded"


@dataclass(frozen=True)
class ProviderSettings:
    kernels: Kernels = None
    custom_op_libraries: tuple[str, ...] = ()
    timeout: float | None = None


@dataclass
class Tap:
    """The intermediate tensors of one run, under their names in the original graph and in about its order.

    A `widened` tensor is float16 in the graph but was kept in float32. A `loose` one arrives as float16, though some
    of its consumers read it in float32.
    """

    names: frozenset[str]
    tensors: Iterator[tuple[str, Value]]
    loose: frozenset[str] = frozenset()
    widened: frozenset[str] = frozenset()
    notes: list[str] = field(default_factory=list)


class Closing:
    def close(self) -> None:
        """Release what this object holds."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()


class Session(Closing):
    """A model that is ready to run on one provider."""

    def run(self, inputs: Arrays) -> dict[str, Value]:
        """The outputs of the model as a user would deploy it."""
        raise NotImplementedError

    def tap(self, inputs: Arrays, budget: int) -> Tap:
        """Run again, holding about `budget` bytes of tensors at a time; 0 runs one node at a time."""
        raise NotImplementedError

    def placement(self) -> dict[str, str]:
        """What ran each node so far, by the node's name."""
        raise NotImplementedError

    def idle_reason(self) -> str | None:
        """Why the runs so far say nothing about this provider, if that is so."""
        return None


class Provider(Closing):
    def __init__(self, spec: ProviderSpec, settings: ProviderSettings):
        self.spec = spec
        self.settings = settings

    @property
    def label(self) -> str:
        return str(self.spec)

    @property
    def behaves_as(self) -> ProviderSpec:
        """The provider that does the arithmetic: for a recording, the one that was recorded."""
        return self.spec

    def info(self) -> dict[str, str]:
        """Versions and device. Raises ProviderError, with the remedy, if the provider cannot run here."""
        raise NotImplementedError

    def load(self, model: Model, spec: ProviderSpec | None = None) -> Session:
        """`spec` gives other options for this session alone."""
        raise NotImplementedError

    def passes(self) -> list[str]:
        """The optimizer passes that the option `disable` can name."""
        return []

    def abort(self) -> None:
        """Stop at once, even in the middle of a call that another thread made."""
