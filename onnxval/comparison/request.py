"""What a comparison was asked to do. Importing this loads no large library."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from onnxval.errors import InputError
from onnxval.providers import Provider, ProviderSpec, open_provider, parse_providers
from onnxval.providers.availability import DEFAULT_PROVIDERS
from onnxval.providers.base import Kernels

if TYPE_CHECKING:
    from onnxval.load.model import Model, ModelSource
    from onnxval.load.recipe import Recipe
    from onnxval.load.samples import Inputs

Tolerance: TypeAlias = "float | Mapping[str, float] | Sequence[str] | None"
# Hears what is being done, how much of it is done, and how much there is, if that is known.
Progress: TypeAlias = Callable[[str, int, int | None], None]


@dataclass(frozen=True)
class Request:
    """The arguments of `compare`. With `first_only`, the nodes after the first divergent one may go unjudged."""

    model: ModelSource | Model
    providers: str | Sequence[str] | None
    inputs: Inputs
    against: ModelSource | Model | None
    kernels: Kernels
    detections: str | None
    score_threshold: float | None
    iou_threshold: float | None
    exact: bool
    atol: Tolerance
    rtol: Tolerance
    data_loader_script: str | os.PathLike[str] | None
    iterations: int | None
    seed: int
    input_shapes: Any
    val_range: Any
    preprocess: str | Recipe | None
    inspect: int
    repeat: int
    explain: bool
    memory: int | str | None
    timeout: float | None
    custom_op_libraries: Sequence[str]
    picture: bool
    progress: Progress | None
    first_only: bool = False

    def checked_specs(self) -> list[ProviderSpec]:
        """The reference, then the candidates."""
        specs = parse_providers(DEFAULT_PROVIDERS if self.providers is None else self.providers)
        if len(specs) == 1 and self.against is None and (self.repeat == 1 or specs[0].name == "recorded"):
            raise InputError(f"{specs[0]} has nothing to be compared with: name a second provider, or use --against")
        if self.kernels is not None and all(spec.name != "triton" for spec in specs):
            raise InputError("--kernels replaces operators on the triton provider, which is not among --providers")
        if self.inspect < 1 or self.repeat < 1:
            raise InputError("--inspect and --repeat must be at least 1")
        if len(specs) == 1 or (self.providers is None and self.against is not None):
            specs.insert(1, specs[0])
        return specs

    def open(self, spec: ProviderSpec) -> Provider:
        return open_provider(spec, self.kernels, custom_op_libraries=self.custom_op_libraries, timeout=self.timeout)

    def announce(self, activity: str, done: int = 0, total: int | None = None) -> None:
        if self.progress is not None:
            self.progress(activity, done, total)
