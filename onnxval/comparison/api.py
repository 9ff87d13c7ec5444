"""`onnxval.compare`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from onnxval.comparison.crew import Crew
from onnxval.comparison.request import Progress, Request, Tolerance
from onnxval.environment import collector_paused, tune_torch
from onnxval.providers.base import Kernels
from onnxval.report import Report

if TYPE_CHECKING:
    from onnxval.comparison.conduct import Compared
    from onnxval.load.model import Model, ModelSource
    from onnxval.load.recipe import Recipe
    from onnxval.load.samples import Inputs

DEFAULT_INSPECTED = 5


def compare(
    model: ModelSource | Model,
    providers: str | Sequence[str] | None = None,
    inputs: Inputs = None,
    *,
    against: ModelSource | Model | None = None,
    kernels: Kernels = None,
    detections: str | None = None,
    score_threshold: float | None = None,
    iou_threshold: float | None = None,
    exact: bool = False,
    atol: Tolerance = None,
    rtol: Tolerance = None,
    data_loader_script: str | os.PathLike[str] | None = None,
    iterations: int | None = None,
    seed: int = 0,
    input_shapes: Any = None,
    val_range: Any = None,
    preprocess: str | Recipe | None = None,
    inspect: int = DEFAULT_INSPECTED,
    repeat: int = 1,
    explain: bool = True,
    memory: int | str | None = None,
    timeout: float | None = None,
    custom_op_libraries: Sequence[str] = (),
    picture: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Run a model on several providers, the first being the reference, and say where and why they part.

    The arguments are those of `onnxval compare`. Raises InputError for what cannot be used, and ProviderError if
    nothing can be compared because a provider is missing here. A provider that fails on the model is in the report.
    """
    with comparing(Request(**locals())) as compared:
        return compared.report


@contextmanager
def comparing(request: Request) -> Iterator[Compared]:
    """A finished comparison whose providers and sessions are still open."""
    tune_torch()
    with Crew() as crew:
        for spec in request.checked_specs():
            crew.hire(request.open(spec))
        # Only now, so that the workers import their libraries at the same time.
        with collector_paused():
            from onnxval.comparison.conduct import conduct
        yield conduct(request, crew)
