"""Every built-in model, with its inputs, by name."""

from __future__ import annotations

from onnxval_models.detector import build_detector, draw_scene
from onnxval_models.graph import Example
from onnxval_models.operators import OPERATORS, choices, find_cases

DETECTOR = "detector"


def model_names() -> list[str]:
    return [DETECTOR, *(case.id for operator in OPERATORS.values() for case in operator.cases)]


def build_example(name: str, seed: int = 0) -> Example:
    """`detector` with the scene of this seed, a case such as `TopK/all-equal`, or an operator's first case."""
    if name == DETECTOR:
        return Example(build_detector(), draw_scene(seed).inputs)
    if name.partition("/")[0].lower() not in map(str.lower, OPERATORS):
        advice = choices(name, [DETECTOR, *OPERATORS], "onnxval build --list")
        raise ValueError(f"there is no built-in model {name!r}: {advice}")
    return find_cases(name)[0].example
