"""Knowledge of an operator stays in `ops/`, and knowledge of a runtime in `runtimes/`."""

import ast
from pathlib import Path

import onnxval
from onnxval.ops import OPERATORS

ROOT = Path(onnxval.__file__).parent


def names_tested(names, allowed):
    """The places outside the allowed folders and files that compare something with one of these names."""
    found = []
    for path in ROOT.rglob("*.py"):
        if not path.relative_to(ROOT).as_posix().startswith(allowed):
            tests = (node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Compare))
            constants = (node for test in tests for node in ast.walk(test) if isinstance(node, ast.Constant))
            found += [f"{path.relative_to(ROOT)}:{node.lineno}" for node in constants if node.value in names]
    return found


def test_no_operator_is_told_by_its_name():
    # Format readers and guessed inputs go by the graph, a runtime knows its rewrites, and the demo plants a Resize.
    allowed = ("ops/", "detections/", "load/random_inputs.py", "load/shapes.py", "runtimes/", "cli/demo.py")
    assert names_tested({op.op_type for op in OPERATORS}, allowed) == []


def test_no_provider_is_told_by_its_name():
    assert names_tested({"triton", "tensorrt", "recorded", "openvino"}, ("runtimes/",)) == []
