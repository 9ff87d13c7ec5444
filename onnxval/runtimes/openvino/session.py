"""A model on OpenVINO, tapped between its fused kernels and in the types that they write."""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from onnxval.errors import ProviderError
from onnxval.load.model import Model, Value, save_model
from onnxval.runtimes.exposing import Compiled, ExposingSession
from onnxval.runtimes.openvino.kernels import KernelMap, kernels_of
from onnxval.runtimes.openvino.runtime import OpenVinoRuntime, core, library
from onnxval.runtimes.session import Arrays, Tap

ov = library()
_REAL = {"f32": ov.Type.f32, "f16": ov.Type.f16, "bf16": ov.Type.bf16}
_MOST_PRUNINGS = 3
_UNSUPPORTED = ("No conversion rule", "does not support", "doesn't support", "nsupported", "not supported")
_SOURCE_PLACE = re.compile(r"(Exception from|Check '.*?' failed at) \S+:\d+:|FrontEnd API failed with \w+:")


class OpenVinoSession(ExposingSession):
    runtime: OpenVinoRuntime

    def __init__(self, model: Model, runtime: OpenVinoRuntime):
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        super().__init__(model, runtime)

    def read(self) -> None:
        path = self.model.path
        if path is None or self.model.rewritten:
            path = save_model(self.model.onnx, Path(tempfile.mkdtemp(dir=self._scratch.name), "model.onnx"))
        with _explained_errors():
            self._read = core().read_model(str(path))
        _drop_identities(self._read)
        self._operations = {node.get_friendly_name(): node for node in self._read.get_ordered_ops()}
        self._types = {name: each.get_element_type() for name, each in _tensors(self._read).items()}
        self._map = KernelMap([], {})

    def exposable(self) -> list[str]:
        return [name for name in self.computed if name in self._types]

    def compile(self, exposed: Sequence[str]) -> Compiled:
        with _explained_errors():
            model, positions = self._with_outputs(exposed)
            compiled = self._latest = core().compile_model(model, self.runtime.device, self.runtime.config)
        if not exposed and self.runtime.fuses:
            self._map = KernelMap(kernels_of(compiled, self._operations), self._operations)
        fed = [(port, port.get_names()) for port in compiled.inputs]
        # A float16 tensor inside the graph stays in float32, as the kernels that read it had it.
        types = {name: np.float64 if self._types[name] == ov.Type.f64 else np.float32 for name in exposed}

        def run(inputs: Arrays) -> dict[str, Value]:
            with _explained_errors():
                request = compiled.create_infer_request()
                for port, names in fed:
                    request.set_tensor(port, _to_tensor(inputs[next(name for name in inputs if name in names)], port))
                request.infer()
                return {
                    name: _to_array(request.get_output_tensor(at), types.get(name)) for name, at in positions.items()
                }

        return run

    def _with_outputs(self, exposed: Sequence[str]) -> tuple[Any, dict[str, int]]:
        model = self._read.clone()
        tensors, positions = _tensors(model), {name: at for at, name in enumerate(self.outputs)}
        added: dict[frozenset[str], int] = {}
        for name in exposed:
            if (aliases := frozenset(tensors[name].get_names())) not in added:
                added[aliases] = len(model.outputs)
                model.add_results([ov.opset13.result(self._tapped(tensors[name], self._map.ends.get(name)))])
            positions[name] = added[aliases]
        return model, positions

    def _tapped(self, output: Any, written_as: str | None) -> Any:
        targets = list(output.get_target_inputs())
        others = [each for each in targets if not self._map.sums_in_place(each.get_node(), output)]
        if not output.get_element_type().is_real():
            return output
        if not self.runtime.fuses:
            # An output stops the fusion of kernels, but only another operation stops a rewrite's pattern matching.
            _copy_for([each for each in targets if each.get_node().get_type_name() != "Result"], output)
        elif others and len(others) < len(targets):
            # The sum stays fused only if all other readers lead up to it. So they read a copy, and that is tapped.
            output = _copy_for(others, output)
        # Asking for float32 would move the kernel itself to float32.
        wanted = _REAL.get(written_as or "", ov.Type.f32)
        return output if output.get_element_type() == wanted else ov.opset13.convert(output, wanted).output(0)

    def choices(self, among: list[str]) -> Iterator[list[str]]:
        """The ends of its kernels, then fewer: without those beside a kernel that the last choice has changed."""
        tensors = _tensors(self._read)
        names = [name for name in among if name in self._map.ends and not self._is_only_summed(tensors[name])]
        yield names
        for _ in range(_MOST_PRUNINGS):
            kept = {kernel.identity for kernel in kernels_of(self._latest, self._operations)}
            changed = (kernel for kernel in self._map.kernels if kernel.identity not in kept)
            beside = {name for kernel in changed for name in self._map.tensors_at(kernel)}
            if beside.isdisjoint(names):
                return
            yield (names := [name for name in names if name not in beside])

    def _is_only_summed(self, output: Any) -> bool:
        return all(self._map.sums_in_place(each.get_node(), output) for each in output.get_target_inputs())

    def as_tap(self, names: list[str], tensors: Iterator[tuple[str, Value]]) -> Tap:
        halves = frozenset(name for name in names if self._types.get(name) == ov.Type.f16)
        return Tap(frozenset(names), tensors, loose=halves & {*self.outputs}, widened=halves - {*self.outputs})

    def close(self) -> None:
        super().close()
        self._latest = self._read = None
        self._scratch.cleanup()


def _copy_for(readers: list[Any], output: Any) -> Any:
    """These read a copy, made in a way that OpenVINO does not see through."""
    copy = ov.opset13.maximum(output, output).output(0)
    for reader in readers:
        reader.replace_source_output(copy)
    return copy


def _drop_identities(model: Any) -> None:
    """As compiling does first of all. They would hide which kernel reads what."""
    for node in model.get_ordered_ops():
        if node.get_type_name() == "Identity":
            readers = node.output(0).get_target_inputs()
            if all(each.get_node().get_type_name() != "Result" for each in readers):
                for reader in readers:
                    reader.replace_source_output(node.input_value(0))


def _tensors(model: Any) -> dict[str, Any]:
    nodes = (node for node in model.get_ordered_ops() if node.get_type_name() != "Result")
    return {name: output for node in nodes for output in node.outputs() for name in output.get_names()}


def _to_tensor(value: Value, port: Any) -> Any:
    array = np.array(value, order="C")
    if array.dtype == object:
        return ov.Tensor(array.astype(str))
    tensor = ov.Tensor(port.get_element_type(), ov.Shape(list(array.shape)))
    tensor.data[...] = array.view(tensor.data.dtype) if array.dtype == ml_dtypes.bfloat16 else array
    return tensor


def _to_array(tensor: Any, real_type: Any) -> Value:
    kind = tensor.get_element_type()
    if kind == ov.Type.string:
        return tensor.str_data.astype(object)
    array = tensor.data.view(ml_dtypes.bfloat16) if kind == ov.Type.bf16 else tensor.data
    return np.array(array, real_type if kind.is_real() else None)


@contextlib.contextmanager
def _explained_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # OpenVINO's exceptions share no base class
        text = " ".join(_SOURCE_PLACE.sub("", str(error)).split())
        missing = re.search(r"No conversion rule found for operations: [\w., -]+?(?= To |$)", text)
        kind = "unsupported" if any(sign in text for sign in _UNSUPPORTED) else "error"
        raise ProviderError(missing[0] if missing else text[:400], kind) from error
