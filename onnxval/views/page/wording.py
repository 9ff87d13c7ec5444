"""How the page words verdicts, numbers and names."""

from __future__ import annotations

from onnxval.report import Box, Comparison
from onnxval.views.text import plain

VERDICTS = {
    "identical": "The same bits in the results and in all compared tensors.",
    "rounding": "Every judged node is within its allowance, and the results hold.",
    "precision": "Reduced precision explains the difference, and the results hold.",
    "inconclusive": "Nothing was really compared, or judging failed.",
    "error": "A provider could not run, or a sample could not be read.",
    "drift": "No node was found wrong, but a result differs by more than its tolerance.",
    "flip": "No node was found wrong, but a decision flipped and changed the results.",
    "fault": "A node or fused region is wrong on its own inputs.",
}
_WITHOUT_RESULTS = "inconclusive", "error", "fault"
STATUSES = {
    "fault": "wrong on its own inputs",
    "flip": "decided correctly on both sides, yet differently",
    "precision": "within the allowance of reduced precision",
    "inherited": "right on its own inputs, which were already off",
    "unjudged": "could not be checked",
    "rounding": "within its allowance",
    "identical": "the same bits on both sides",
}
CAUSES = {
    "kernel": "a wrong kernel",
    "optimizer": "a graph optimizer",
    "model": "the models differ",
    "export": "the export",
    "nondeterminism": "run-to-run variation",
    "tf32": "TF32 arithmetic",
    "low-precision": "low-precision arithmetic",
    "amplified": "amplified rounding",
    "overflow": "an overflow",
    "flip": "a flipped decision",
    "specification": "two readings of the specification",
    "unexplained": "unexplained",
}


def meaning(comparison: Comparison) -> str:
    """Of the verdict. It must not speak for nodes that nobody looked at."""
    if comparison.coverage.nodes and not comparison.coverage.judged and comparison.verdict not in _WITHOUT_RESULTS:
        return f"No node was checked. The results {'changed' if comparison.verdict in ('drift', 'flip') else 'hold'}."
    return VERDICTS[comparison.verdict]


def visible(text: str) -> str:
    """As `plain`, but a message or a piece of code keeps its lines."""
    return "\n".join(map(plain, text.split("\n")))


def number(value: float | None, digits: int = 3) -> str:
    if value is None:
        return ""
    if 10**digits <= abs(value) < 1e6:
        return f"{value:.0f}"
    text = f"{value:.{digits - 1}e}" if 0 < abs(value) < 1e-3 else f"{value:.{digits}g}"
    return text.replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def distinct(*values: float | None) -> list[str]:
    """The values with as many digits as it takes to tell them apart."""
    for digits in range(4, 18):
        texts = [number(value, digits) for value in values]
        if len(set(texts)) == len({number(value, 17) for value in values}):
            break
    return texts


def box_text(box: Box) -> str:
    digits = 0 if max(map(abs, box)) > 8 else 3
    return f"({', '.join(f'{side:.{digits}f}' for side in box)})"
