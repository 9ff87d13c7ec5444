"""`onnxval.record`: saving a provider's run, to be judged elsewhere or later."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from onnxval.comparison.request import Progress
from onnxval.errors import InputError
from onnxval.load.memory import window_bytes
from onnxval.load.model import Model, ModelSource, load_model
from onnxval.load.recording_file import RecordingWriter
from onnxval.load.samples import Inputs, open_samples
from onnxval.providers import open_provider, parse_providers
from onnxval.providers.base import Kernels


def record(
    model: ModelSource | Model,
    provider: str,
    output: str | os.PathLike[str],
    inputs: Inputs = None,
    *,
    outputs_only: bool = False,
    kernels: Kernels = None,
    data_loader_script: str | os.PathLike[str] | None = None,
    memory: int | str | None = None,
    timeout: float | None = None,
    custom_op_libraries: Sequence[str] = (),
    progress: Progress | None = None,
    **sampling: Any,
) -> int:
    """Returns how many samples were saved. `sampling` has iterations, seed, input_shapes, val_range and preprocess."""
    spec, *more = parse_providers(provider)
    if more or spec.name == "recorded":
        raise InputError("a recording is made of one provider that runs here, such as --provider cuda")
    if kernels is not None and spec.name != "triton":
        raise InputError("--kernels replaces operators on the triton provider only")
    loaded, budget, saved = load_model(model), window_bytes(memory), 0
    if loaded.path is not None and os.path.exists(output) and os.path.samefile(output, loaded.path):
        raise InputError(f"{output} is the model itself: choose another name for the recording")
    samples = open_samples(loaded, inputs, loader_script=data_loader_script, **sampling)
    with (
        open_provider(spec, kernels, custom_op_libraries=custom_op_libraries, timeout=timeout) as opened,
        opened.load(loaded) as session,
        RecordingWriter(output, loaded, str(spec), opened.info()) as writer,
    ):
        writer.set_meta("provider", str(spec))
        for saved, sample in enumerate(samples, 1):
            outputs = session.run(sample.arrays)
            writer.begin_sample(sample.name, sample.arrays)
            if not outputs_only:
                tap = session.tap(sample.arrays, budget)
                for name, value in tap.tensors:
                    writer.add_tensor(name, value)
                for key, names in (
                    ("loose", sorted(tap.loose)),
                    ("widened", sorted(tap.widened)),
                    ("notes", tap.notes),
                ):
                    writer.set_meta(key, names)
            writer.end_sample(outputs, session.placement())
            if progress is not None:
                progress("recording samples", saved, samples.count)
        writer.set_meta("idle_reason", session.idle_reason())
    return saved
