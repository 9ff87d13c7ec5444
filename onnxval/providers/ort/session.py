"""A model on one of ORT's execution providers: run as it would be deployed, and tapped without disturbing that."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import onnx

from onnxval.errors import ProviderError
from onnxval.load.values import Value
from onnxval.providers.base import Arrays, Session, Tap
from onnxval.providers.ort import sessions
from onnxval.providers.ort.deployed import DeployedGraph
from onnxval.providers.ort.placement import placement_of
from onnxval.providers.ort.stored import StoredModel
from onnxval.providers.spec import ProviderSpec
from onnxval.providers.tensor_types import tensor_sizes, tensor_types
from onnxval.providers.windows import Runner, Windows


class OrtSession(Session):
    def __init__(
        self,
        model: StoredModel,
        spec: ProviderSpec,
        execution_provider: str,
        libraries: Sequence[str],
        on_node: Callable[[str], None],
    ):
        self._path, self._folder, self._rewritten = model.path, Path(model.data_folder), model.rewritten
        self._spec, self._execution_provider = spec, execution_provider
        self._libraries, self._on_node = libraries, on_node
        self._outline = onnx.ModelProto.FromString(model.outline.tobytes())
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        # Set once the saved graph has failed to load. The caller then taps again, and gets the original.
        self._unloadable: ProviderError | None = None
        self._has_run = False
        self._tapped: tuple[DeployedGraph, Windows, list[str]] | None = None
        config = {"session.record_ep_graph_assignment_info": "1", sessions.EXTERNAL_DATA_FOLDER: str(self._folder)}
        options = sessions.session_options(spec, libraries, config)
        self._session = sessions.create(self._source(), options, spec, execution_provider)
        self._session._model_bytes = None  # Kept only for a fall-back, which is off.
        self._assigned = [
            (node.name, part.ep_name.lower().removesuffix("executionprovider"))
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
        if self._spec.name == "cpu" or any(label == self._spec.name for _, label in self._assigned):
            return None
        return f"no node ran on {self._spec.name}: ONNX Runtime placed them all on the CPU"

    def tap(self, inputs: Arrays, budget: int) -> Tap:
        types = tensor_types(self._outline, inputs)
        if self._tapped is None:
            self._tapped = self._prepare(types)
        deployed, windows, notes = self._tapped
        sizes = deployed.sizes(tensor_sizes(types))

        def tensors() -> Iterator[tuple[str, Value]]:
            for name, value in windows.run(inputs, sizes, budget, lambda node: self._on_node(deployed.origin(node))):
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
        spec = self._spec.with_options({"opt": "none"})

        def build(window: onnx.ModelProto) -> Runner:
            options = sessions.session_options(spec, self._libraries, {sessions.EXTERNAL_DATA_FOLDER: str(folder)})
            # An arena would keep a window's memory until the last of its tensors had gone.
            options.enable_cpu_mem_arena = False
            try:
                session = sessions.create(window.SerializeToString(), options, spec, self._execution_provider)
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
        options = sessions.session_options(self._spec, self._libraries, config)
        options.optimized_model_filepath = str(path)
        sessions.create(self._source(), options, self._spec, self._execution_provider)
        return onnx.load(path, load_external_data=False), path.parent

    def close(self) -> None:
        self._tapped = self._session = None
        self._scratch.cleanup()
