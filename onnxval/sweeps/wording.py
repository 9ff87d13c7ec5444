"""A failed comparison in one line, for the matrix and for assertions."""

from __future__ import annotations

import re

from onnxval.report import Comparison, Difference

_ROLES = ("reference", "candidate")


def describe_comparison(comparison: Comparison, exact: bool = False) -> str:
    """The tensor, the count, the worst index, both values and the allowance, for whatever the verdict rests on."""
    divergent = comparison.first_divergent
    if comparison.failure is not None and comparison.verdict == "error":
        return comparison.failure.message
    if divergent is not None and comparison.verdict == "fault":
        return f"{divergent.node} is wrong on {divergent.provider}: {divergent.description}"
    if comparison.verdict == "inconclusive" and not any(each.differing for each in comparison.outputs):
        return comparison.summary
    sides = comparison.reference, comparison.candidate
    differences = [*comparison.outputs, *(node.accumulated for node in comparison.nodes if node.accumulated)]
    first = next((each for each in differences if each.differing or each.mismatch), None)
    sentences = [describe_difference(first, exact, sides)] if first else []
    if comparison.verdict == "flip" and divergent is not None:
        labels = dict(zip(_ROLES, sides, strict=True)) if sides[0] != sides[1] else {}
        decision = re.sub(r"(?<=\bon )(reference|candidate)\b", lambda m: labels.get(m[0], m[0]), divergent.description)
        sentences.insert(0, f"{divergent.node} decides otherwise: {decision}")
    if comparison.verdict == "drift":
        sentences.insert(0, "no node is wrong, but an output differs too much")
    return "; ".join(sentences)


def describe_difference(difference: Difference, exact: bool, sides: tuple[str, str] = _ROLES) -> str:
    if difference.mismatch:
        return f"tensor {difference.tensor}: {difference.mismatch}"
    text = f"tensor {difference.tensor}: {difference.differing} of {difference.elements} elements differ"
    if difference.worst_index is None or difference.expected is None or difference.actual is None:
        return text
    values = f"{sides[0]} {difference.expected:.9g}, {sides[1]} {difference.actual:.9g}"
    return f"{text}; worst at {difference.worst_index}: {values}" + ", allowance 0" * exact
