"""`onnxval.reduce`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from onnxval.comparison.api import Progress, compare
from onnxval.load.model import Model, ModelSource, load_model
from onnxval.load.samples import Inputs, open_samples
from onnxval.providers import parse_provider
from onnxval.reduction.folder import check_destination
from onnxval.reduction.result import Reduction

_FOR_SAMPLES = ("iterations", "seed", "input_shapes", "val_range", "preprocess")
_FOR_PROVIDERS: dict[str, Any] = {"kernels": None, "custom_op_libraries": (), "memory": None, "timeout": None}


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
    folder = Path(output)
    check_destination(folder, [model, against, inputs, data_loader_script, options.get("kernels")])
    original = load_model(model)
    twin = original if against is None else load_model(against)
    sampling = {name: options[name] for name in _FOR_SAMPLES if name in options}
    if data_loader_script is not None or isinstance(inputs, Iterator):
        # The sample is needed twice, and these may not give it again.
        inputs = [each.arrays for each in open_samples(original, inputs, loader_script=data_loader_script, **sampling)]
    report = compare(
        original, providers, inputs, against=None if against is None else twin, progress=progress, **options
    )
    # These import torch, which `compare` does while its workers load the model.
    from onnxval.reduction.reducer import reduce_targets
    from onnxval.reduction.target import targets_of, worst_comparison

    targets = targets_of(report)
    if inputs is None:
        specs = map(parse_provider, report.providers)
        inputs = next((spec.options["path"] for spec in specs if spec.name == "recorded"), None)
    shown = worst_comparison(report).samples.shown
    sample = next(sample for sample in open_samples(original, inputs, **sampling) if sample.name == shown)
    running = {name: options.get(name, default) for name, default in _FOR_PROVIDERS.items()}
    return reduce_targets(targets, (original, twin), sample.arrays, folder, running, progress or (lambda *_: None))
