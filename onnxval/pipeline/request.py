"""What a comparison was asked to do. Importing this loads no large library."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from onnxval.comparison.acceptance import Gates, Share
from onnxval.errors import InputError
from onnxval.load.folders import require_path
from onnxval.load.tolerances import parse_tolerances
from onnxval.runtimes import Kernels, Provider, Runtime, parse_providers
from onnxval.runtimes.registry import DEFAULT_PROVIDERS
from onnxval.source.runtime import Source, SourceRuntime

if TYPE_CHECKING:
    from onnxval.load.model import Model, ModelSource
    from onnxval.load.recipe import Recipe
    from onnxval.load.samples import Inputs

Tolerance: TypeAlias = "float | Mapping[str, float] | Sequence[str] | None"
File: TypeAlias = "str | os.PathLike[str] | None"
# Hears what is being done, how much of it is done, and how much there is, if that is known.
Progress: TypeAlias = Callable[[str, int, int | None], None]
FORMATS = "json", "html", "junit", "markdown"


@dataclass(frozen=True)
class Request:
    """The arguments of `compare`. With `first_only`, a twin's changed weight spares the audits."""

    model: ModelSource | Model
    providers: str | Sequence[str | Runtime] | None
    inputs: Inputs
    against: ModelSource | Model | None
    source: Source | None
    kernels: Kernels
    detections: str | None
    score_threshold: float | None
    iou_threshold: float | None
    exact: bool
    strict: bool
    atol: Tolerance
    rtol: Tolerance
    data_loader_script: File
    iterations: int | None
    seed: int
    input_shapes: Any
    val_range: Any
    preprocess: str | Recipe | None
    inspect: int | str | None
    repeat: int
    explain: bool
    memory: int | str | None
    timeout: float | None
    custom_op_libraries: Sequence[str]
    picture: bool
    progress: Progress | None
    max_changed: Share
    box_iou: Share
    min_recall: Share
    min_cosine: Share
    max_map_drop: Share
    allow_flips: bool
    labels: File
    checkpoint: File
    cluster: str | None
    json: File
    html: File
    junit: File
    markdown: File
    first_only: bool = False

    def __post_init__(self) -> None:
        if self.source is not None and (self.cluster is not None or self.first_only):
            raise InputError("--source runs a module in this process, so neither --cluster nor reduce can take it")
        if self.repeat < 1:
            raise InputError("--repeat must be at least 1")
        if self.inspect not in (None, "all") and not (isinstance(self.inspect, Integral) and self.inspect >= 0):
            raise InputError(f"--inspect takes a number of samples or 'all', not {self.inspect!r}")
        if self.repeat > 1 and self.inspect == 0:
            raise InputError("--repeat repeats the samples that are inspected, and --inspect 0 leaves none")
        if isinstance(self.inputs, str | os.PathLike):
            require_path(Path(self.inputs))

    @functools.cached_property
    def gates(self) -> Gates:
        names = "max_changed", "box_iou", "min_recall", "min_cosine", "max_map_drop"
        return Gates.parse(self.allow_flips, **{name: getattr(self, name) for name in names})

    @property
    def outputs(self) -> dict[str, Path]:
        """The files to write, by format."""
        return {name: Path(file) for name in FORMATS if (file := getattr(self, name)) is not None}

    @property
    def checkpoint_file(self) -> Path | None:
        return None if self.checkpoint is None else Path(self.checkpoint, "onnxval-checkpoint.sqlite")

    @property
    def confirms_flips(self) -> bool:
        """Only forcing a close call shows that nothing else has changed, which letting flips pass relies on."""
        return self.explain or self.allow_flips

    @property
    def wants_pictures(self) -> bool:
        return self.picture or self.html is not None

    @property
    def source_file(self) -> File:
        return self.source if isinstance(self.source, str | os.PathLike) else None

    @property
    def runs_user_code(self) -> bool:
        return self.source_file is not None or self.data_loader_script is not None or ".py" in (self.detections or "")

    def runtimes(self) -> list[Runtime]:
        """The reference, then the candidates."""
        named = DEFAULT_PROVIDERS if self.providers is None else self.providers
        runtimes = parse_providers(named, self.kernels, self.custom_op_libraries)
        if self.source is not None:
            return [SourceRuntime(self.source, self.custom_op_libraries), *runtimes]
        first = runtimes[0]
        if len(runtimes) == 1 and self.against is None and (self.repeat == 1 or not first.can_rerun):
            raise InputError(f"{first} has nothing to be compared with: name a second provider, or use --against")
        if len(runtimes) == 1 or (self.providers is None and self.against is not None):
            runtimes.insert(1, first.with_options({}))
        return runtimes

    @property
    def tolerances(self) -> tuple[dict[str, float], dict[str, float]]:
        return parse_tolerances(self.atol, "--atol"), parse_tolerances(self.rtol, "--rtol")

    def announcer(self, provider: Provider) -> Callable[[str], None]:
        """Announces what is done with this provider, and from then on how far its walks through the graph are."""

        def announce(activity: str) -> None:
            provider.on_step = functools.partial(self.announce, f"{provider.label}: {activity}")
            provider.on_step(0, None)

        return announce

    def announce(self, activity: str, done: int = 0, total: int | None = None) -> None:
        if self.progress is not None:
            self.progress(activity, done, total)
