"""Filling in reproduce.py: how to run each side, and how far apart their outputs must be."""

from __future__ import annotations

import ast
import math
import os
import pprint
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from onnxval.load.model import Value, load_model
from onnxval.numerics.difference import measure
from onnxval.ops import attributes
from onnxval.providers.base import Kernels
from onnxval.providers.spec import ProviderSpec, execution_provider
from onnxval.reduction.piece import Piece, Specimen
from onnxval.reduction.target import ROUNDING, Target

_RUNS_FOR_A_RACE = 30
_TF32_EPSILON = 2.0**-10
_NEEDS = {"reference": ["onnx"], "kernel": ["torch", "what the kernel file imports"], "onnxval": ["onnxval"]}


@dataclass(frozen=True)
class Evidence:
    """A specimen with the outputs of both sides. The blamed side ran on `ran_on`, which a recording names."""

    target: Target
    specimen: Specimen
    expected: Mapping[str, Value]
    actual: Mapping[str, Value]
    ran_on: ProviderSpec
    versions: Mapping[str, Mapping[str, str]]
    kernels: Kernels
    libraries: Sequence[str]

    @property
    def kernel_file(self) -> Path | None:
        uses_triton = "triton" in (self.target.blamed.name, self.target.other.name)
        return Path(self.kernels) if uses_triton and isinstance(self.kernels, str | os.PathLike) else None


@dataclass
class Script:
    text: str
    arrays: dict[str, np.ndarray]
    needs: list[str]


def make_script(evidence: Evidence) -> Script:
    target, specimen = evidence.target, evidence.specimen
    twins = specimen.original is not None
    inputs = list(specimen.reference.fed)
    outputs = [name for name in specimen.reference.outputs if name in evidence.actual]
    saved = {
        "inputs": [specimen.reference.fed[name] for name in inputs],
        "expected": [evidence.expected[name] for name in outputs],
        "actual": [evidence.actual[name] for name in outputs],
    }
    good = {"label": str(target.other), "model": "model.onnx", "inputs": "inputs", "outputs": "expected"}
    bad = {"label": str(evidence.ran_on), "model": "model.onnx", "inputs": "inputs", "outputs": "actual"}
    if twins:
        saved["twin_inputs"] = [specimen.piece.fed[name] for name in inputs]
        bad |= {"model": "twin.onnx", "inputs": "twin_inputs"}
    # The side that is right is run again only where that asks nothing more of the machine.
    good |= _runner(target.other, evidence) if target.other.name == "cpu" or twins else {"runner": "saved"}
    if call := _kernel_call(evidence):
        bad |= call
        node = specimen.piece.nodes[0]
        saved["arguments"] = [specimen.piece.values.get(name) for name in node.input]
    else:
        bad |= _runner(evidence.ran_on, evidence)
    arrays: dict[str, np.ndarray] = {}
    case = {
        "node": target.divergence.node,
        "op_type": target.divergence.op_type,
        "cause": target.cause,
        "optimizers": target.divergence.optimizers,
        "versions": evidence.versions,
        "blamed": bad,
        "expected_from": good,
        "twins": twins,
        "runs": _RUNS_FOR_A_RACE if target.cause == "nondeterminism" else 1,
        "inputs": inputs,
        "outputs": outputs,
        "tolerances": [_tolerance(evidence, name) for name in outputs],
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


def _runner(spec: ProviderSpec, evidence: Evidence) -> dict[str, Any]:
    if spec.is_ort:
        return {
            "runner": "onnxruntime",
            "execution_provider": execution_provider(spec.name),
            "execution_options": spec.execution_options,
            "level": spec.level_name,
            "threads": int(spec.options.get("threads", 0)),
            "session_config": spec.session_config,
            "disabled_optimizers": spec.disabled_passes,
            "libraries": [os.path.abspath(library) for library in evidence.libraries],
        }
    if spec.name == "reference":
        return {"runner": "reference"}
    if evidence.target.blamed.name == "recorded" or isinstance(evidence.kernels, Mapping):
        return {"runner": "saved"}
    return {"runner": "onnxval", "file": evidence.kernel_file and evidence.kernel_file.name}


def _kernel_call(evidence: Evidence) -> dict[str, Any] | None:
    """How to call the user's kernel without onnxval, where the piece is that one call."""
    piece, file = evidence.specimen.piece, evidence.kernel_file
    if file is None or evidence.target.blamed.name != "triton" or not _is_plain_call(piece):
        return None
    node = load_model(piece.model).graph[0]
    function, stated = _function_for(file, node.op_type), attributes(node)
    if function is None or not _is_literal(stated):
        return None
    positions = [list(piece.nodes[0].output).index(name) for name in piece.outputs]
    return {"runner": "kernel", "file": file.name, "function": function, "attributes": stated, "positions": positions}


def _is_plain_call(piece: Piece) -> bool:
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


def _tolerance(evidence: Evidence, name: str) -> float:
    """Midway, on a logarithmic scale, between one rounding of the output and the difference that was seen."""
    expected, actual = evidence.expected[name], evidence.actual[name]
    pairs = list(zip(expected, actual, strict=False)) if isinstance(expected, list) else [(expected, actual)]
    if evidence.target.cause == ROUNDING:
        return 0.0
    tolerances = []
    for ours, theirs in ((np.asarray(a), np.asarray(b)) for a, b in pairs):
        if ours.dtype.kind != "f" or theirs.dtype.kind != "f":
            continue
        epsilon = max(float(np.finfo(each.dtype).eps) for each in (ours, theirs))
        if evidence.ran_on.uses_tf32 and evidence.target.cause != "tf32":
            epsilon = max(epsilon, _TF32_EPSILON)
        scale = max(_largest(ours), _largest(theirs))
        with np.errstate(invalid="ignore"):
            seen = _largest(ours.astype(float) - theirs) if ours.shape == theirs.shape else 0.0
        # Where the failure is a NaN or a shape, or lies in another output, rounding alone must not pass for it.
        if seen <= epsilon * scale and (not seen or _has_other_symptom(evidence)):
            seen = scale
        tolerances.append(min(math.sqrt(epsilon * scale * seen), seen / 2))
    return max(tolerances, default=0.0)


def _has_other_symptom(evidence: Evidence) -> bool:
    differences = [measure(name, evidence.expected[name], actual) for name, actual in evidence.actual.items()]
    return any(each.mismatch or each.nan_mismatches or each.inf_mismatches for each in differences)


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))
