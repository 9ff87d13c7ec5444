"""The oracle: a node in float64 from a provider's own inputs, and the error that the arithmetic permits."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir
import torch

from onnxval.interpreter.table import OPERATORS, Unsupported
from onnxval.interpreter.tensors import Device, to_torch
from onnxval.judge.oracle import (  # noqa: F401  (importing a family registers its rules)
    custom,
    elementwise,
    movement,
    normalisations,
    products,
    quantization,
    resize,
    rounding,
    samplers,
    selection,
    sums,
)
from onnxval.judge.oracle.checking import OTHER_SIDE, check_output
from onnxval.judge.oracle.estimates import Arithmetic, Estimate
from onnxval.judge.oracle.fallback import replayed
from onnxval.judge.oracle.rules import CHOICES, Call
from onnxval.judge.oracle.specification import is_random, undefined
from onnxval.load.model import Value
from onnxval.report import Difference, OwnError

__all__ = [
    "OTHER_SIDE",
    "Arithmetic",
    "Estimate",
    "Unsupported",
    "check",
    "estimate",
    "is_random",
    "replayed",
    "undefined",
]

_PLAIN = Arithmetic()


def estimate(node: ir.Node, inputs: Sequence[Estimate | None], arithmetic: Arithmetic = _PLAIN) -> list[Estimate]:
    """One estimate for each output: the node's own allowance, plus those of its inputs carried through it."""
    if is_random(node):
        raise Unsupported(f"{node.op_type} is random")
    if OPERATORS.find(node) is None:
        raise Unsupported(f"the oracle lacks {node.op_type} at opset {node.version}")
    call = Call(node, [item and item.as_input() for item in inputs], arithmetic, _device(inputs))
    try:
        results = call.estimate()
    except (RuntimeError, ValueError, IndexError) as error:
        # A wrong node upstream can hand this one inputs on which it has no result.
        raise Unsupported(f"{node.op_type} cannot be computed on these inputs: {error}") from error
    if any(value.name for value in node.outputs[len(results) :]):
        raise Unsupported(f"{node.op_type} with {len(node.outputs)} outputs")
    return [*results, *(Estimate(None, None) for _ in node.outputs[len(results) :])]


def check(
    node: ir.Node,
    inputs: Sequence[Estimate | None],
    estimates: Sequence[Estimate],
    observed: Sequence[Value | None],
    provider: str,
) -> OwnError:
    """The worst of the node's observed outputs; None stands for one that was not observed.

    The note holds `OTHER_SIDE` where the node is right only by deciding a tie or a boundary unlike the oracle.
    """
    device = _device([*estimates, *inputs])
    outputs = [to_torch(value, device) for value in observed]
    if node.op_type in CHOICES and not estimates[0].is_replayed:
        estimates = CHOICES[node.op_type](Call(node, inputs, _PLAIN, device), estimates, outputs)
    errors = [
        check_output(value.name or "", expected, actual, provider)
        for value, expected, actual in zip(node.outputs, estimates, outputs, strict=False)
        if actual is not None
    ]
    notes = [*(item.note for item in estimates), *(error.note for error in errors)]
    nothing = OwnError(provider, Difference(node.outputs[0].name or ""))
    worst = max(errors, key=lambda error: (error.allowance_used, error.difference.differing), default=nothing)
    if not worst.outside:
        worst.note = next(filter(None, notes), None)
        worst.precision = next((error.precision for error in errors if error.precision), None)
    return worst


def _device(estimates: Sequence[Estimate | None]) -> Device:
    tensors = (item.held for item in estimates if item is not None and isinstance(item.held, torch.Tensor))
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), "cpu")
