from pathlib import Path

import onnx
import pytest
from conformance.exceptions import IN_ANY_TYPE, IN_FLOAT64, LIKE_ORT
from conformance.harness import load_cases, run_case
from conformance.widened import float64_table

from onnxval.ops import OPERATORS

DOCS = Path(__file__).parents[2] / "docs" / "operators.md"
TABLES = {"own types": lambda: OPERATORS, "float64": float64_table}
EXCEPTIONS = {"own types": IN_ANY_TYPE, "float64": IN_ANY_TYPE | IN_FLOAT64}
# onnx 1.23 has no case for these; tests/ops/semantics compares them with ONNX Runtime.
WITHOUT_CASES = {"ConcatFromSequence", "GlobalLpPool", "Optional", "SequenceAt", "SequenceConstruct", "SequenceErase"}


@pytest.mark.parametrize("arithmetic", TABLES)
def test_only_the_listed_cases_fail(pytestconfig, arithmetic, device):
    cases, layers = load_cases(pytestconfig), [("torch", TABLES[arithmetic]())]
    results = {name: run_case(case, layers, device) for name, case in cases.items()}
    failed = {name: outcome.detail for name, outcome in results.items() if outcome.status == "failed"}
    assert {name: detail for name, detail in failed.items() if name not in EXCEPTIONS[arithmetic]} == {}
    assert failed.keys() == EXCEPTIONS[arithmetic].keys()

    passed = [cases[name] for name, outcome in results.items() if outcome.status == "passed"]
    tried = {op_type for case in passed for op_type in case.op_types}
    defined = {op.op_type for op in OPERATORS if op.semantics and not op.domain and onnx.defs.has(op.op_type)}
    assert defined - tried <= WITHOUT_CASES
    assert len(passed) >= 1600


def test_the_docs_list_every_exception_with_its_reason():
    page = DOCS.read_text()
    for name, reason in (LIKE_ORT | IN_ANY_TYPE | IN_FLOAT64).items():
        assert name in page
        assert reason in page
