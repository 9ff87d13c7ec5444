"""Reproduces a divergence that `onnxval reduce` found. CASE says what it is, and on which versions it was seen.

Exit codes: 1 it reproduces, 0 it does not, 2 it could not run.
"""

from __future__ import annotations

import importlib
import os
import runpy
import sys
import traceback
import types
from pathlib import Path
from typing import Any

import numpy as np

CASE: dict[str, Any] = {}
HERE = Path(__file__).resolve().parent
# What a kernel did that its outputs need not show, such as a write out of bounds.
MISCONDUCT: list[str] = []


def saved(kind: str) -> list[Any]:
    """arrays.npz repeats test_data_set_0, which cannot be read without onnx. A list of keys is a sequence."""
    with np.load(HERE / "arrays.npz", allow_pickle=False) as arrays:

        def read(key: Any) -> Any:
            if key is None or isinstance(key, list):
                return key and [read(item) for item in key]
            return arrays[key].astype(object) if arrays[key].dtype.kind == "U" else arrays[key]

        return [read(key) for key in CASE["arrays"][kind]]


def feeds(side: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(CASE["inputs"], saved(side["inputs"]), strict=True))


def on_onnxruntime(side: dict[str, Any]) -> list[Any]:
    import onnxruntime as ort

    if side["execution_provider"] != "CPUExecutionProvider" and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, side["level"])
    options.intra_op_num_threads = side["threads"]
    for key, value in side["session_config"].items():
        options.add_session_config_entry(key, value)
    for library in side["libraries"]:
        options.register_custom_ops_library(library)
    session = ort.InferenceSession(
        str(HERE / side["model"]),
        options,
        providers=[(side["execution_provider"], side["execution_options"])],
        disabled_optimizers=side["disabled_optimizers"],
    )
    session.disable_fallback()
    if side["execution_provider"] not in session.get_providers():
        raise RuntimeError(f"onnxruntime {ort.__version__} cannot start {side['execution_provider']} here")
    return list(session.run(CASE["outputs"], feeds(side)))


def on_openvino(side: dict[str, Any]) -> list[Any]:
    # Without its model converter, importing OpenVINO sends no telemetry.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    import openvino as ov

    compiled = ov.Core().compile_model(str(HERE / side["model"]), side["device"], side["config"])
    read = {name for port in compiled.inputs for name in port.get_names()}
    results = compiled({name: value for name, value in feeds(side).items() if name in read})
    return [results[name] for name in CASE["outputs"]]


def on_reference(side: dict[str, Any]) -> list[Any]:
    from onnx.reference import ReferenceEvaluator

    return list(ReferenceEvaluator(str(HERE / side["model"])).run(CASE["outputs"], feeds(side)))


def on_kernel(side: dict[str, Any]) -> list[Any]:
    """Calls the kernel as onnxval does: the node's inputs by position, its attributes as keywords."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    try:
        importlib.import_module("onnxval")
    except ImportError:
        # A kernel file needs onnxval only for this decorator.
        sys.modules["onnxval"] = types.ModuleType("onnxval")
        vars(sys.modules["onnxval"])["kernel"] = lambda *target, **keywords: lambda function: function
    sys.path.append(str(HERE / "kernels"))
    kernel = runpy.run_path(str(HERE / "kernels" / side["file"]))[side["function"]]
    arguments = [None if array is None else torch.from_numpy(array).to(device) for array in saved("arguments")]
    returned = kernel(*arguments, **side["attributes"])
    results = returned if isinstance(returned, tuple | list) else [returned]
    return [results[position].detach().cpu().numpy() for position in side["positions"]]


def on_onnxval(side: dict[str, Any]) -> list[Any]:
    from onnxval.load.model import load_model
    from onnxval.providers import open_provider

    kernels = side["file"] and HERE / "kernels" / side["file"]
    with open_provider(side["label"], kernels) as provider, provider.load(load_model(HERE / side["model"])) as session:
        outputs = session.run(feeds(side))
        MISCONDUCT.extend(ascii(deed) for deed in session.misconduct().values())
    return [outputs[name] for name in CASE["outputs"]]


def from_saved(side: dict[str, Any]) -> list[Any]:
    print(f"{side['label']!a} is not run again: its saved outputs are used")
    return saved(side["outputs"])


RUNNERS = {
    "onnxruntime": on_onnxruntime,
    "openvino": on_openvino,
    "reference": on_reference,
    "kernel": on_kernel,
    "onnxval": on_onnxval,
    "saved": from_saved,
}


def difference(expected: Any, actual: Any, tolerance: float) -> str | None:
    if isinstance(expected, list):
        if len(expected) != len(actual):
            return f"{len(actual)} tensors, expected {len(expected)}"
        return next(filter(None, (difference(*pair, tolerance) for pair in zip(expected, actual, strict=True))), None)
    if expected.shape != actual.shape:
        return f"shape {actual.shape}, expected {expected.shape}"
    if expected.dtype != actual.dtype and not CASE["twins"]:
        return f"type {actual.dtype}, expected {expected.dtype}"
    if expected.dtype.kind == "f":
        wrong = ~np.isclose(actual.astype(float), expected.astype(float), rtol=0, atol=tolerance, equal_nan=True)
    else:
        wrong = np.asarray(actual != expected)
    if not wrong.any():
        return None
    index = tuple(np.argwhere(wrong)[0].tolist())
    found = f"at {list(index)} it is {str(actual[index])!a}, expected {str(expected[index])!a}"
    return f"{wrong.sum()} of {wrong.size} elements differ by more than {tolerance:.2g}; {found}"


def main() -> int:
    good, bad = CASE["expected_from"], CASE["blamed"]
    python = bad.get("python")
    if python and os.path.exists(python) and python != sys.executable and "--here" not in sys.argv:
        print(f"running with {python!a}, as the blamed side did; --here stays with this Python", flush=True)
        os.execve(python, [python, __file__, "--here"], {k: v for k, v in os.environ.items() if k != "PYTHONPATH"})
    print(f"node {CASE['node']!a} ({CASE['op_type']!a}), cause {CASE['cause']}, first seen with {CASE['versions']!a}")
    expected = RUNNERS[good["runner"]](good)
    for _ in range(CASE["runs"]):
        outputs = zip(CASE["outputs"], expected, RUNNERS[bad["runner"]](bad), CASE["tolerances"], strict=True)
        differences = [f"{name!a}: {text}" for name, *values in outputs if (text := difference(*values))]
        if found := MISCONDUCT + differences:
            print(f"REPRODUCED: {bad['model']} on {bad['label']!a} against {good['model']} on {good['label']!a}")
            print(*found, sep="\n")
            return 1
    print(f"not reproduced: {bad['label']!a} gives the expected outputs here")
    return 0


if __name__ == "__main__":
    try:
        code = main()
    except (Exception, SystemExit):
        # Python's own exit code for an exception is 1, which here means the divergence.
        traceback.print_exc()
        code = 2
    sys.exit(code)
