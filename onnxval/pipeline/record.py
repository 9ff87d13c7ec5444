"""`onnxval.record`: saving a provider's run, to be judged elsewhere or later."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnxval.errors import InputError
from onnxval.files import check_not_read, check_writable, unread
from onnxval.load.memory import window_bytes
from onnxval.load.model import Model, ModelSource, load_model
from onnxval.load.recording_file import RecordingWriter
from onnxval.load.samples import Inputs, open_samples
from onnxval.pipeline.files_read import code_files, model_files, runtime_files
from onnxval.pipeline.request import Progress
from onnxval.runtimes import Kernels, parse_providers
from onnxval.runtimes.session import as_array
from onnxval.workers import open_provider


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
    runtime, *more = parse_providers(provider, kernels, custom_op_libraries)
    if more or not runtime.can_rerun:
        raise InputError("a recording is made of one provider that runs here, such as --provider cuda")
    loaded, budget, saved = load_model(model), window_bytes(memory), 0
    if loaded.path is not None and os.path.exists(output) and os.path.samefile(output, loaded.path):
        raise InputError(f"{output} is the model itself: choose another name for the recording")
    samples = open_samples(loaded, inputs, loader_script=data_loader_script, **sampling)
    written = [Path(output)]
    read = model_files(loaded), samples.files, code_files(data_loader_script), runtime_files(runtime)
    check_not_read(written, itertools.chain(*read))
    check_writable(written)
    with (
        unread(written if data_loader_script else []),
        open_provider(runtime, timeout=timeout) as opened,
        opened.load(loaded) as session,
        RecordingWriter(output, loaded, str(runtime), opened.info()) as writer,
    ):
        writer.set_meta("provider", str(runtime))
        for saved, sample in enumerate(samples, 1):
            outputs = session.run(sample.arrays)
            writer.begin_sample(sample.name, sample.arrays)
            if not outputs_only:
                tap = session.tap(sample.arrays, budget)
                for name, value in tap.tensors:
                    writer.add_tensor(name, as_array(value))
                for key, names in (
                    ("loose", sorted(tap.loose)),
                    ("widened", sorted(tap.widened)),
                    ("notes", tap.notes),
                    ("fused", tap.fused),
                ):
                    writer.set_meta(key, names)
            if misconduct := session.misconduct():
                writer.set_meta("misconduct", misconduct)
            writer.end_sample(outputs, session.placement())
            if progress is not None:
                progress("recording samples", saved, samples.count)
        writer.set_meta("idle_reason", session.idle_reason())
    return saved
