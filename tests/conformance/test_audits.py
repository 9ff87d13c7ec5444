"""ONNX Runtime's CPU provider, audited on ONNX's conformance cases. ONNXVAL_ALL_CASES=1 takes all, not every 50th."""

import os

from conformance.harness import load_cases
from ops.oracle.auditing import audited

from onnxval.audit.findings import Unknown, Wrong
from onnxval.errors import InputError, ProviderError

# The newest that ONNX Runtime 1.30 loads.
IR_VERSION, OPSET = 13, 26


def test_no_case_is_blamed_or_fails_to_be_judged(pytestconfig):
    cases = list(load_cases(pytestconfig).values())[:: 1 if os.environ.get("ONNXVAL_ALL_CASES") else 50]
    problems, ran = {}, 0
    for case in cases:
        model = case.model()
        model.ir_version = min(model.ir_version, IR_VERSION)
        for opset in model.opset_import:
            opset.version = min(opset.version, OPSET)
        feeds = {
            declared.name: value for declared, value in zip(model.graph.input, case.data_sets()[0][0], strict=False)
        }
        try:
            found = audited(model, feeds)
        except (InputError, ProviderError):
            continue  # ONNX Runtime has no kernel for it.
        ran += 1
        bad = [
            each for each in found.findings if isinstance(each, Wrong) or (isinstance(each, Unknown) and each.failed)
        ]
        if bad or found.failure:
            problems[case.name] = bad or found.failure
    assert problems == {}
    assert ran > len(cases) * 0.8
