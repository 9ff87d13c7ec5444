"""Naming the known fault of ONNX Runtime behind a wrong node."""

from __future__ import annotations

from collections.abc import Sequence

from onnxval.arithmetic import PLAIN
from onnxval.audit.steps import Step
from onnxval.errors import ProviderError
from onnxval.interpreter.replay import replay
from onnxval.numerics.convert import to_numpy
from onnxval.ops import op_of, oracle
from onnxval.ops.core.call import Call
from onnxval.ops.oracle import HALF_TYPES, Estimate
from onnxval.runtimes.session import FOLDED, ORT_CPU


def known_departure(step: Step, inputs: Sequence[Estimate | None], ran_on: str) -> str | None:
    """The record's sentence, if ORT CPU ran the node or gives the same result. Another kernel has its own faults."""
    op = op_of(step.node)
    sentence = op.departure and op.departure(Call(op, step.node, inputs, PLAIN, step.device))
    if sentence and (ran_on in (ORT_CPU, FOLDED) or _is_like_ort(step, inputs)):
        return f"This is a known departure from the ONNX specification. {sentence}"
    return None


def _is_like_ort(step: Step, inputs: Sequence[Estimate | None]) -> bool:
    if not step.observed:
        return False
    values = [x and to_numpy(x.held.to(HALF_TYPES[x.dtype]) if x.dtype in HALF_TYPES else x.held) for x in inputs]
    try:
        estimates = oracle.replayed(replay(step.node, values), device=step.device)
    except (ProviderError, ImportError):
        return False
    observed = [step.observed.get(position) for position in range(len(step.node.outputs))]
    return not oracle.check(step.node, inputs, estimates, observed, "").outside
