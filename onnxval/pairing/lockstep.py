"""Two tapped runs side by side, and the gap between their tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from onnxval.audit.own_error import slot_estimate
from onnxval.audit.steps import Step
from onnxval.load.model import output_names
from onnxval.numerics.convert import to_torch
from onnxval.numerics.difference import is_float, measure
from onnxval.numerics.slices import measure_by_slice
from onnxval.ops import Trait, op_of
from onnxval.pairing.graphs import Pairing
from onnxval.report import Difference
from onnxval.runtimes import Arrays

# Two tensors that share only a name are taken for the same one if they point the same way.
_SAME_TENSOR_COSINE = 0.9


def lockstep(
    reference: Iterable[Step], candidate: Iterable[Step], pairing: Pairing
) -> Iterator[tuple[Step, Step | None]]:
    """Each of the candidate's steps, with the reference's if it has a counterpart."""
    wanted = Counter(pairing.counterparts.values())
    others = iter(reference)
    waiting: dict[str, Step] = {}
    for step in candidate:
        counterpart = pairing.counterparts.get(step.name)
        if counterpart is None:
            yield step, None
            continue
        while counterpart not in waiting:
            other = next(others)
            if wanted[other.name]:
                waiting[other.name] = other
        wanted[counterpart] -= 1
        yield step, waiting[counterpart] if wanted[counterpart] else waiting.pop(counterpart)


def largest_gap(step: Step, other: Step, pairing: Pairing) -> Difference | None:
    """The accumulated error: the largest difference among the outputs that both sides exposed."""
    seen = {output_names(other.node)[position]: value for position, value in other.observed.items()}
    gaps = []
    for position, actual in step.observed.items():
        value = step.node.outputs[position]
        if (paired := pairing.tensors.get(value.name or "")) not in seen:
            continue
        expected = seen[paired]
        if pairing.twins and is_float(expected) and not is_float(actual):
            actual = _dequantized(step, actual) if position == 0 else None
            if actual is None:
                continue
        gap = (measure_by_slice if pairing.twins else measure)(value.name or "", expected, actual)
        alike = not gap.mismatch and (gap.cosine > _SAME_TENSOR_COSINE or not is_float(expected))
        if step.name in pairing.partners or value.is_graph_output() or alike:
            gaps.append(gap)
    return max(gaps, key=lambda each: (each.size, each.differing), default=None)


def gap_to_input(step: Step, inputs: Arrays, pairing: Pairing) -> Difference | None:
    """For a step whose output stands for one of the reference's inputs."""
    name = step.node.outputs[0].name or ""
    expected, actual = inputs.get(pairing.tensors.get(name, "")), step.observed.get(0)
    if (
        expected is None
        or actual is None
        or not op_of(step.node).has(Trait.CONVERTS)
        or not is_float(to_torch(expected))
    ):
        return None
    actual = actual if is_float(actual) else _dequantized(step, actual)
    return None if actual is None else measure_by_slice(name, expected, actual)


def _dequantized(step: Step, value: Any) -> Any:
    """The real numbers that a quantized node's first output stands for, or None where its scale is not at hand."""
    position = op_of(step.node).output_scale
    slots = step.inputs[position : position + 2] if position is not None else []
    if not slots or slots[0] is None or not isinstance(value, torch.Tensor):
        return None
    scale, *zero = (slot_estimate(slot, step.device).held for slot in slots if slot is not None)
    return (value.float() - (zero[0].float() if zero else 0)) * scale if scale.numel() == 1 else None
