"""Filling in reproduce.py: how to run each side, and how far apart their outputs must be."""

from __future__ import annotations

import ast
import math
import pprint
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from onnxval.load.model import Value, load_model
from onnxval.numerics.difference import measure
from onnxval.ops import attributes
from onnxval.reduction.piece import Piece, Specimen
from onnxval.reduction.target import ROUNDING, Target
from onnxval.runtimes import Runtime

_RUNS_FOR_A_RACE = 30
_EPSILONS = {"tf32": 2.0**-10, "f16": 2.0**-10, "bf16": 2.0**-7}
_NEEDS = {
    "openvino": ["openvino"],
    "reference": ["onnx"],
    "kernel": ["torch", "what the kernel file imports"],
    "onnxval": ["onnxval"],
}


@dataclass(frozen=True)
class Reproduction:
    """A specimen with the outputs of both sides. The blamed side ran on `ran_on`, which a recording names."""

    target: Target
    specimen: Specimen
    expected: Mapping[str, Value]
    actual: Mapping[str, Value]
    versions: Mapping[str, Mapping[str, str]]
    # False where only onnxval can call the user's kernel as it was called: it is fused, or must be watched.
    is_plain_call: bool = True
    # Whether the user's file has kernels that the specimen does not call.
    has_idle_kernels: bool = False

    def spelled(self, runtime: Runtime) -> str:
        """The provider as it must be written to run the specimen."""
        return Runtime.__str__(runtime.for_part()) if self.has_idle_kernels else str(runtime)

    @property
    def ran_on(self) -> Runtime:
        return self.target.blamed.executed_by

    @property
    def kernel_file(self) -> Path | None:
        return self.target.blamed.kernel_file or self.target.other.kernel_file


@dataclass
class Script:
    text: str
    arrays: dict[str, np.ndarray]
    needs: list[str]


def make_script(reproduction: Reproduction) -> Script:
    target, specimen = reproduction.target, reproduction.specimen
    twins = specimen.original is not None
    inputs = list(specimen.reference.fed)
    outputs = [name for name in specimen.reference.outputs if name in reproduction.actual]
    saved = {
        "inputs": [specimen.reference.fed[name] for name in inputs],
        "expected": [reproduction.expected[name] for name in outputs],
        "actual": [reproduction.actual[name] for name in outputs],
    }
    good = {
        "label": reproduction.spelled(target.other),
        "model": "model.onnx",
        "inputs": "inputs",
        "outputs": "expected",
    }
    bad = {
        "label": reproduction.spelled(reproduction.ran_on),
        "model": "model.onnx",
        "inputs": "inputs",
        "outputs": "actual",
    }
    if twins:
        saved["twin_inputs"] = [specimen.piece.fed[name] for name in inputs]
        bad |= {"model": "twin.onnx", "inputs": "twin_inputs"}
    # The side that is right is run again only where that asks nothing more of the machine.
    is_same_python = target.other.options.get("python") == target.blamed.options.get("python")
    is_rerun = (target.other.runs_anywhere or twins) and is_same_python
    good |= target.other.reproducer() if is_rerun else {"runner": "saved"}
    if call := _kernel_call(reproduction):
        bad |= call
        node = specimen.piece.nodes[0]
        saved["arguments"] = [specimen.piece.values.get(name) for name in node.input]
    else:
        bad |= target.blamed.reproducer()
    arrays: dict[str, np.ndarray] = {}
    case = {
        "node": target.divergence.node,
        "op_type": target.divergence.op_type,
        "cause": target.cause,
        "optimizers": target.divergence.optimizers,
        "versions": reproduction.versions,
        "blamed": bad,
        "expected_from": good,
        "twins": twins,
        "runs": _RUNS_FOR_A_RACE if target.cause == "nondeterminism" else 1,
        "inputs": inputs,
        "outputs": outputs,
        "tolerances": [_tolerance(reproduction, name) for name in outputs],
        "arrays": {kind: _store(values, kind, arrays) for kind, values in saved.items()},
    }
    template = resources.files(__package__).joinpath("reproduce.py").read_text(encoding="utf-8")
    # Everything from the model enters as a literal.
    literal = pprint.pformat(case, width=100, sort_dicts=False).replace("\n", "\n    ")
    text = template.replace("CASE: dict[str, Any] = {}", f"CASE: dict[str, Any] = (\n    {literal}\n)", 1)
    needs = [need for side in (bad, good) for need in _NEEDS.get(side["runner"], [])]
    return Script(text, arrays, list(dict.fromkeys(needs)))


def _store(value: Value, key: str, arrays: dict[str, np.ndarray]) -> Any:
    if value is None:
        return None
    if isinstance(value, list):
        return [_store(item, f"{key}_{index}", arrays) for index, item in enumerate(value)]
    array = np.asarray(value)
    arrays[key] = array.astype(str) if array.dtype == object else array
    return key


def _kernel_call(reproduction: Reproduction) -> dict[str, Any] | None:
    """How to call the user's kernel without onnxval, where the piece is that one call."""
    piece, file = reproduction.specimen.piece, reproduction.target.blamed.kernel_file
    if file is None or not reproduction.is_plain_call or not _is_one_numeric_node(piece):
        return None
    node = load_model(piece.model).graph[0]
    function, stated = _function_for(file, node.op_type), attributes(node)
    if function is None or not _is_literal(stated):
        return None
    positions = [list(piece.nodes[0].output).index(name) for name in piece.outputs]
    return {"runner": "kernel", "file": file.name, "function": function, "attributes": stated, "positions": positions}


def _is_one_numeric_node(piece: Piece) -> bool:
    numeric = (isinstance(value, np.ndarray) and value.dtype.kind in "biuf" for value in piece.values.values())
    return len(piece.nodes) == 1 and all(numeric)


def _is_literal(value: Any) -> bool:
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except (ValueError, SyntaxError):
        return False


def _function_for(file: Path, op_type: str) -> str | None:
    """The name under which the file defines this operator's kernel, read without running the file."""
    for definition in ast.parse(file.read_bytes()).body:
        if isinstance(definition, ast.FunctionDef):
            calls = [call for call in definition.decorator_list if isinstance(call, ast.Call) and call.args]
            if any(ast.unparse(call.args[0]) == repr(op_type) for call in calls):
                return definition.name
    return None


def _tolerance(reproduction: Reproduction, name: str) -> float:
    """Midway, on a logarithmic scale, between one rounding of the output and the difference that was seen."""
    expected, actual = reproduction.expected[name], reproduction.actual[name]
    pairs = list(zip(expected, actual, strict=False)) if isinstance(expected, list) else [(expected, actual)]
    if reproduction.target.cause == ROUNDING:
        return 0.0
    tolerances = []
    for ours, theirs in ((np.asarray(a), np.asarray(b)) for a, b in pairs):
        if ours.dtype.kind != "f" or theirs.dtype.kind != "f":
            continue
        epsilon = max(float(np.finfo(each.dtype).eps) for each in (ours, theirs))
        if reproduction.target.divergence.format is None:
            epsilon = max(epsilon, _EPSILONS.get(reproduction.ran_on.precision or "", 0.0))
        scale = max(_largest(ours), _largest(theirs))
        with np.errstate(invalid="ignore"):
            seen = _largest(ours.astype(float) - theirs) if ours.shape == theirs.shape else 0.0
        # Where the failure is a NaN or a shape, or lies in another output, rounding alone must not pass for it.
        if seen <= epsilon * scale and (not seen or _has_other_symptom(reproduction)):
            seen = scale
        tolerances.append(min(math.sqrt(epsilon * scale * seen), seen / 2))
    return max(tolerances, default=0.0)


def _has_other_symptom(reproduction: Reproduction) -> bool:
    differences = [measure(name, reproduction.expected[name], actual) for name, actual in reproduction.actual.items()]
    return any(each.mismatch or each.nan_mismatches or each.inf_mismatches for each in differences)


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))
