"""`onnxval.repair`."""

from __future__ import annotations

import inspect
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from onnxval.audit.findings import Scope
from onnxval.environment import tune_torch
from onnxval.errors import InputError
from onnxval.files import check_not_read, check_writable, unread, write_text
from onnxval.load.memory import window_bytes
from onnxval.pipeline.api import compare
from onnxval.pipeline.request import File, Request
from onnxval.repairs.result import Repair
from onnxval.runtimes import Runtime, parse_providers
from onnxval.runtimes.registry import DEFAULT_PROVIDERS
from onnxval.workers.runner import open_runners

if TYPE_CHECKING:
    from onnxval.load.model import Model, ModelSource
    from onnxval.load.samples import Inputs

FORMATS = "float16", "int8"
MOST_TRIALS = 300
_OPTIONS_OF_COMPARE = """
    preprocess data_loader_script iterations seed input_shapes val_range detections score_threshold iou_threshold atol
    rtol max_changed box_iou min_recall min_cosine labels max_map_drop kernels custom_op_libraries memory timeout
    progress
"""


def repair(
    model: ModelSource | Model,
    providers: str | Sequence[str | Runtime] | None = None,
    inputs: Inputs = None,
    *,
    output: str | os.PathLike[str],
    to: Literal["float16", "int8"] | None = None,
    against: ModelSource | Model | None = None,
    max_trials: int = MOST_TRIALS,
    json: File = None,
    **options: Any,
) -> Repair:
    """Write to `output` the conversion with the fewest nodes left in float32 for which the results hold.

    It converts the model `to` a format, or mends the twin `against`. The other arguments are `compare`'s for inputs,
    detections and gates. If there is no such model, nothing is written and the result's `output` is None.
    """
    if (to is None) == (against is None):
        raise InputError("give either --to float16, --to int8, or --against with a conversion to mend")
    if to is not None and to not in FORMATS:
        raise InputError(f"--to takes {' or '.join(FORMATS)}, not {to!r}")
    if unknown := sorted(options.keys() - set(_OPTIONS_OF_COMPARE.split())):
        raise TypeError(f"repair() got an unexpected keyword argument {unknown[0]!r}")
    arguments = inspect.signature(compare).bind(model, providers, inputs, against=against, **options)
    arguments.apply_defaults()
    request, target = Request(**arguments.arguments), Path(output)
    scope = Scope(window_bytes(request.memory))
    outputs = [target, target.with_name(f"{target.name}.data"), *([] if json is None else [Path(json)])]
    check_writable(outputs)
    tune_torch()
    with open_runners(_runtimes(request), request.timeout) as runners, tempfile.TemporaryDirectory() as scratch:
        from onnxval.pipeline import data_set, sides  # These take seconds, in which the workers start.
        from onnxval.repairs.job import Job

        models = sides.Models.load(request)
        models.check_tolerances(*request.tolerances)
        with unread(outputs if request.runs_user_code else []):
            data = data_set.DataSet.open(request, models, runners)
            check_not_read(outputs, data_set.files_read(request, models, runners, data))
            found = Job(request, models, runners, data, scope, to, max_trials, Path(scratch)).run(target)
    if json is not None:
        write_text(json, found.to_json())
    return found


def _runtimes(request: Request) -> list[Runtime]:
    """The float32 model's, then those on which the repaired one must hold. A single one serves for both."""
    named = DEFAULT_PROVIDERS[:1] if request.providers is None else request.providers
    runtimes = parse_providers(named, request.kernels, request.custom_op_libraries)
    if recorded := [runtime for runtime in runtimes if not runtime.can_rerun]:
        raise InputError(f"a repair runs new models, which {recorded[0]} cannot do")
    return runtimes if len(runtimes) > 1 else [runtimes[0], runtimes[0].with_options({})]
