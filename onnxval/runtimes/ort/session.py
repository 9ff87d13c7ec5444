"""A model on one of ORT's execution providers: run as it would be deployed, and tapped without disturbing that."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxval.errors import ProviderError
from onnxval.load.limits import SMALLEST_EXTERNAL
from onnxval.load.values import Value
from onnxval.runtimes.ort import sessions
from onnxval.runtimes.ort.deployed import DeployedGraph
from onnxval.runtimes.ort.float16 import with_stated_rounding
from onnxval.runtimes.ort.placement import check_moved, placement_of
from onnxval.runtimes.ort.runtime import OrtRuntime
from onnxval.runtimes.ort.stored import StoredModel
from onnxval.runtimes.registry import short_name
from onnxval.runtimes.session import ORT_CPU, Arrays, Session, Tap, as_array
from onnxval.runtimes.tensor_types import tensor_sizes, tensor_types
from onnxval.runtimes.windows import RunWindow, Windows


class OrtSession(Session):
    def __init__(self, model: StoredModel, runtime: OrtRuntime, scratch: tempfile.TemporaryDirectory[str]):
        self._path, self._folder, self._rewritten = model.path, Path(model.data_folder), model.rewritten
        self._runtime, self._scratch = runtime, scratch
        self._outline = onnx.ModelProto.FromString(model.outline.tobytes())
        # Set once the saved graph has failed to load. The caller then taps again, and gets the original.
        self._unloadable: ProviderError | None = None
        self._has_run = False
        self._tapped: tuple[DeployedGraph, Windows, list[str]] | None = None
        # The windows for the latest budget and input shapes.
        self._plan: tuple[object, list[range]] | None = None
        config = {"session.record_ep_graph_assignment_info": "1", sessions.EXTERNAL_DATA_FOLDER: str(self._folder)}
        options = sessions.session_options(runtime, config)
        self._session = sessions.create(self._source(), options, runtime)
        self._assigned = [(node, short_name(provider)) for node, provider in self._session.assigned]
        self._placement = placement_of(self._outline.graph, model, self._assigned)
        check_moved(runtime.nodes_on_cpu, self._placement)

    def _source(self) -> str | bytes:
        """The file itself, unless its nodes had to be named for ORT's answers to refer to them."""
        is_edited = self._rewritten or self._runtime.states_rounding
        return bytes(self._normalised().SerializeToString()) if is_edited else self._path

    def _normalised(self) -> onnx.ModelProto:
        from onnxval.load.model import load_model
        from onnxval.load.model_file import serialise

        model = serialise(load_model(self._path).onnx)
        return with_stated_rounding(model) if self._runtime.states_rounding else model

    def run(self, inputs: Arrays) -> dict[str, Value]:
        # Most sessions run once, and would hold their arena all through the tapped run.
        is_first, self._has_run = not self._has_run, True
        return sessions.run(self._session, inputs, free_memory=is_first)

    def placement(self) -> dict[str, str]:
        return self._placement

    def idle_reason(self) -> str | None:
        if self._runtime.name == ORT_CPU or any(label == self._runtime.name for _, label in self._assigned):
            return None
        return f"no node ran on {self._runtime.name}: ONNX Runtime placed them all on the CPU"

    def tap(self, inputs: Arrays, budget: int) -> Tap:
        return self.tap_on("cpu", inputs, budget)

    def tap_only(self, inputs: Arrays, budget: int, wanted: Collection[str]) -> Tap:
        """The others are not unblocked either and, on a GPU, not fetched."""
        return self._tap(self._runtime.tensor_device(), inputs, budget, wanted)

    def tap_on(self, device: str, inputs: Arrays, budget: int) -> Tap:
        return self._tap(device, inputs, budget, None)

    def _tap(self, device: str, inputs: Arrays, budget: int, wanted: Collection[str] | None) -> Tap:
        shapes = budget, tuple(tuple(getattr(value, "shape", ())) for value in inputs.values())
        if self._tapped is None or self._plan is None or self._plan[0] != shapes:
            types = tensor_types(self._outline, inputs)
            deployed, windows, _ = self._tapped = self._tapped or self._prepare(types)
            self._plan = shapes, list(windows.plan(inputs, deployed.sizes(tensor_sizes(types)), budget))
        (deployed, windows, notes), plan = self._tapped, self._plan[1]
        names = deployed.names if wanted is None else deployed.names.intersection(wanted)

        def announce(node: str) -> None:
            self._runtime.on_node(deployed.origin(node))

        def tensors() -> Iterator[tuple[str, Value]]:
            for name, value in windows.run(plan, inputs, budget, announce, device=device):
                if deployed.original_name(name) in names:
                    yield from deployed.originals(name, _moved(value, device))

        return Tap(names, tensors(), deployed.loose, deployed.widened, notes)

    def _prepare(self, types: dict[str, onnx.TypeProto.Tensor]) -> tuple[DeployedGraph, Windows, list[str]]:
        """Tap the graph that ORT really runs: exposing tensors in the original would stop its fusions."""
        notes = []
        try:
            if self._unloadable is not None:
                raise self._unloadable
            model, folder = self._save_deployed()
        except ProviderError as error:
            model, folder = self._normalised(), self._folder
            notes.append(
                f"ONNX Runtime could not save or reload its optimized graph, so the original was checked ({error})"
            )
        deployed = DeployedGraph(model, self._outline, types)
        as_saved = self._runtime.unoptimized() or self._runtime

        def build(window: onnx.ModelProto) -> RunWindow:
            # An arena for each window would keep the memory of them all.
            shares_arena = self._runtime.share_arena()
            config = {sessions.EXTERNAL_DATA_FOLDER: str(folder), "session.use_env_allocators": str(int(shares_arena))}
            options = sessions.session_options(as_saved, config)
            options.enable_cpu_mem_arena = options.enable_mem_pattern = False
            try:
                session = sessions.create(window.SerializeToString(), options, as_saved)
            except ProviderError as error:
                if notes or error.kind == "memory":
                    raise
                self._tapped, self._unloadable = None, error
                raise ProviderError(f"could not load its own optimized graph: {error}", "retap") from error
            return functools.partial(_run_window, session, self._runtime.tensor_device())

        return deployed, Windows(model, deployed.nodes, build), notes

    def _save_deployed(self) -> tuple[onnx.ModelProto, Path]:
        path = Path(self._scratch.name, "deployed.onnx")
        config = {
            sessions.EXTERNAL_DATA_FOLDER: str(self._folder),
            "session.optimized_model_external_initializers_file_name": "deployed.data",
            "session.optimized_model_external_initializers_min_size_in_bytes": str(SMALLEST_EXTERNAL),
            "session.disable_prepacking": "1",
        }
        options = sessions.session_options(self._runtime, config)
        options.optimized_model_filepath = str(path)
        sessions.create(self._source(), options, self._runtime)
        return onnx.load(path, load_external_data=False), path.parent

    def close(self) -> None:
        self._tapped = self._session = None
        self._scratch.cleanup()


def _run_window(session: Any, home: str, feeds: Arrays, device: str) -> dict[str, Value]:
    """`home` is where the session's tensors lie, and `device` where they are wanted."""
    if home == device == "cuda":
        from onnxval.runtimes.ort.device import run_on_device

        return run_on_device(session, feeds)
    return sessions.run(session, {name: as_array(value) for name, value in feeds.items()})


def _moved(value: Value, device: str) -> Value:
    """Channels are taken out of their blocks much faster on a GPU."""
    if device == "cpu" or getattr(value, "dtype", None) != np.float32:
        return value
    from onnxval.numerics.convert import to_torch

    return to_torch(value, device)
