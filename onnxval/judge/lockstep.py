"""Two traces side by side, and the accumulated error between them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from onnxval.judge.pairing import Pairing
from onnxval.judge.trace import Step
from onnxval.judge.twins import dequantized, size_of
from onnxval.numerics.difference import is_float, measure
from onnxval.report import Difference

# Two tensors that share only a name are taken for the same one if they point the same way.
_SAME_TENSOR_COSINE = 0.9


def lockstep(
    reference: Iterable[Step], candidate: Iterable[Step], graph: ir.Graph, pairing: Pairing
) -> Iterator[tuple[Step | None, Step | None]]:
    """Pairs of the candidate's step and the reference's. Either is None where the other has no counterpart."""
    counterparts = {node: pairing.counterpart(node) for node in graph}
    wanted = Counter(counterparts.values())
    others = iter(reference)
    waiting: dict[ir.Node, Step] = {}
    for step in candidate:
        counterpart = counterparts[step.node]
        if counterpart is None:
            yield step, None
            continue
        while counterpart not in waiting:
            other = next(others)
            if wanted[other.node]:
                waiting[other.node] = other
            else:
                yield None, other
        wanted[counterpart] -= 1
        yield step, waiting[counterpart] if wanted[counterpart] else waiting.pop(counterpart)
    for other in others:
        yield None, other


def accumulated_error(step: Step, other: Step, pairing: Pairing, twins: bool) -> Difference | None:
    """The largest difference among the outputs that both sides exposed."""
    differences = []
    for position, actual in step.observed.items():
        value = step.node.outputs[position]
        paired = pairing.tensors.get(value)
        if paired is None or paired.producer() is not other.node or paired.index() not in other.observed:
            continue
        expected = other.observed[paired.index() or 0]
        if twins and is_float(expected) and not is_float(actual):
            actual = dequantized(step, actual) if position == 0 else None
            if actual is None:
                continue
        difference = measure(value.name or "", expected, actual)
        alike = not difference.mismatch and (difference.cosine > _SAME_TENSOR_COSINE or not is_float(expected))
        if step.node in pairing.partners or value.is_graph_output() or alike:
            differences.append(difference)
    return max(differences, key=lambda each: (size_of(each), each.differing), default=None)
