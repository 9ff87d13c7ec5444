"""`onnxval.compare`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from onnxval.comparison.acceptance import Share
from onnxval.pipeline.comparing import comparing
from onnxval.pipeline.request import File, Progress, Request, Tolerance
from onnxval.report import Report
from onnxval.runtimes import Kernels, Runtime
from onnxval.views.saving import save_report

if TYPE_CHECKING:
    from onnxval.load.model import Model, ModelSource
    from onnxval.load.recipe import Recipe
    from onnxval.load.samples import Inputs
    from onnxval.source.runtime import Source


def compare(
    model: ModelSource | Model,
    providers: str | Sequence[str | Runtime] | None = None,
    inputs: Inputs = None,
    *,
    against: ModelSource | Model | None = None,
    source: Source | None = None,
    kernels: Kernels = None,
    detections: str | None = None,
    score_threshold: float | None = None,
    iou_threshold: float | None = None,
    exact: bool = False,
    strict: bool = False,
    atol: Tolerance = None,
    rtol: Tolerance = None,
    data_loader_script: File = None,
    iterations: int | None = None,
    seed: int = 0,
    input_shapes: Any = None,
    val_range: Any = None,
    preprocess: str | Recipe | None = None,
    inspect: int | Literal["all"] | None = None,
    repeat: int = 1,
    explain: bool = True,
    memory: int | str | None = None,
    timeout: float | None = None,
    custom_op_libraries: Sequence[str] = (),
    picture: bool = False,
    progress: Progress | None = None,
    max_changed: Share = None,
    box_iou: Share = None,
    min_recall: Share = None,
    min_cosine: Share = None,
    max_map_drop: Share = None,
    allow_flips: bool = False,
    labels: File = None,
    checkpoint: File = None,
    cluster: str | None = None,
    json: File = None,
    html: File = None,
    junit: File = None,
    markdown: File = None,
) -> Report:
    """Run a model on several providers, the first being the reference, and say where and why they part.

    The arguments are those of `onnxval compare`. Raises InputError for what cannot be used, and ProviderError if
    nothing can be compared because a provider is missing here. A provider that fails on the model is in the report.
    """
    request = Request(**locals())
    with comparing(request) as compared:
        report = compared.report
    save_report(report, request.outputs)
    return report
