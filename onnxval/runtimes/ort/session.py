"""A model on one of ORT's execution providers: run as it would be deployed, and tapped without disturbing that."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx

from onnxval.errors import ProviderError
from onnxval.load.values import Value
from onnxval.runtimes.ort import sessions
from onnxval.runtimes.ort.deployed import DeployedGraph
from onnxval.runtimes.ort.placement import placement_of
from onnxval.runtimes.ort.runtime import OrtRuntime, short_name
from onnxval.runtimes.ort.stored import StoredModel
from onnxval.runtimes.session import ORT_CPU, Arrays, Session, Tap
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
        config = {"session.record_ep_graph_assignment_info": "1", sessions.EXTERNAL_DATA_FOLDER: str(self._folder)}
        options = sessions.session_options(runtime, config)
        self._session = sessions.create(self._source(), options, runtime)
        self._session._model_bytes = None  # Kept only for a fall-back, which is off.
        self._assigned = [
            (node.name, short_name(part.ep_name))
            for part in self._session.get_provider_graph_assignment_info()
            for node in part.get_nodes()
        ]
        self._placement = placement_of(self._outline.graph, model, self._assigned)

    def _source(self) -> str | bytes:
        """The file itself, unless its nodes had to be named for ORT's answers to refer to them."""
        return bytes(self._normalised().SerializeToString()) if self._rewritten else self._path

    def _normalised(self) -> onnx.ModelProto:
        from onnxval.load.model import load_model
        from onnxval.load.model_file import serialise

        return serialise(load_model(self._path).onnx)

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
        types = tensor_types(self._outline, inputs)
        if self._tapped is None:
            self._tapped = self._prepare(types)
        deployed, windows, notes = self._tapped
        sizes = deployed.sizes(tensor_sizes(types))

        def tensors() -> Iterator[tuple[str, Value]]:
            for name, value in windows.run(
                inputs, sizes, budget, lambda node: self._runtime.on_node(deployed.origin(node))
            ):
                yield from deployed.originals(name, value)

        return Tap(deployed.names, tensors(), deployed.loose, deployed.widened, notes)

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
                f"ONNX Runtime could not save or reload its optimized graph, so the original was tapped ({error})"
            )
        deployed = DeployedGraph(model, self._outline, types)
        as_saved = self._runtime.unoptimized() or self._runtime

        def build(window: onnx.ModelProto) -> RunWindow:
            options = sessions.session_options(as_saved, {sessions.EXTERNAL_DATA_FOLDER: str(folder)})
            # An arena would keep a window's memory until the last of its tensors had gone.
            options.enable_cpu_mem_arena = False
            try:
                session = sessions.create(window.SerializeToString(), options, as_saved)
            except ProviderError as error:
                if notes or error.kind == "memory":
                    raise
                self._tapped, self._unloadable = None, error
                raise ProviderError(f"could not load its own optimized graph: {error}", "retap") from error
            return lambda feeds: sessions.run(session, feeds)

        return deployed, Windows(model, deployed.nodes, build), notes

    def _save_deployed(self) -> tuple[onnx.ModelProto, Path]:
        path = Path(self._scratch.name, "deployed.onnx")
        config = {
            sessions.EXTERNAL_DATA_FOLDER: str(self._folder),
            "session.optimized_model_external_initializers_file_name": "deployed.data",
            "session.optimized_model_external_initializers_min_size_in_bytes": "1024",
            "session.disable_prepacking": "1",
        }
        options = sessions.session_options(self._runtime, config)
        options.optimized_model_filepath = str(path)
        sessions.create(self._source(), options, self._runtime)
        return onnx.load(path, load_external_data=False), path.parent

    def close(self) -> None:
        self._tapped = self._session = None
        self._scratch.cleanup()
