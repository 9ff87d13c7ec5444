"""The size and the speed of a model, on the providers as the user named them."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterable

from onnxval.errors import ProviderError
from onnxval.load.model import Model, stored_tensors
from onnxval.pipeline.files_read import model_files
from onnxval.repairs.result import Figures
from onnxval.runtimes import Arrays, Provider

_WARM_UPS, _FEWEST_RUNS, _MOST_RUNS = 2, 5, 50
_SECONDS = 0.3


def figures_of(model: Model, inputs: Arrays, providers: Iterable[Provider]) -> Figures:
    """A provider on which the model does not run has no time."""
    files = list(model_files(model))
    size = sum(file.stat().st_size for file in files) or sum(each.nbytes for each in stored_tensors(model.onnx))
    times = {provider.label: _milliseconds(provider, model, inputs) for provider in providers}
    return Figures(size, {label: each for label, each in times.items() if each is not None})


def _milliseconds(provider: Provider, model: Model, inputs: Arrays) -> float | None:
    times: list[float] = []
    try:
        with provider.load(model) as session:
            for _ in range(_WARM_UPS):
                session.run(inputs)
            while len(times) < _FEWEST_RUNS or (len(times) < _MOST_RUNS and sum(times) < _SECONDS):
                start = time.perf_counter()
                session.run(inputs)
                times.append(time.perf_counter() - start)
    except ProviderError:
        return None
    return 1000 * statistics.median(times)
