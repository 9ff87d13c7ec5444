"""`onnxval.reduce`."""

from __future__ import annotations

import inspect
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxval.pipeline.api import compare
from onnxval.pipeline.comparing import comparing
from onnxval.pipeline.request import Progress, Request
from onnxval.reduction.folder import check_destination
from onnxval.reduction.result import Reduction

if TYPE_CHECKING:
    from onnxval.load.model import Model, ModelSource
    from onnxval.load.samples import Inputs


def reduce(
    model: ModelSource | Model,
    providers: str | Sequence[str] | None = None,
    inputs: Inputs = None,
    *,
    output: str | os.PathLike[str],
    against: ModelSource | Model | None = None,
    data_loader_script: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Reduction:
    """Compare, then write the first divergent node to the folder `output`, as small as it will go and still diverge.

    The other arguments are those of `compare`. Raises NothingToReduce if the results hold, and NotReproduced if no
    piece of the model shows the divergence; nothing is written then.
    """
    arguments = inspect.signature(compare).bind(
        model, providers, inputs, against=against, data_loader_script=data_loader_script, progress=progress, **options
    )
    arguments.apply_defaults()
    request, folder = Request(**arguments.arguments, first_only=True), Path(output)
    check_destination(folder, [model, against, inputs, data_loader_script, request.kernels])
    with comparing(request) as compared:
        from onnxval.reduction.reducer import reduce_compared  # By now torch has been imported.

        return reduce_compared(request, compared, folder)
