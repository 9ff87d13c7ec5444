"""The oracle: a node in float64 from a provider's own inputs, and the error that the arithmetic permits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch

from onnxval.arithmetic import PLAIN, Arithmetic
from onnxval.load.model import Value
from onnxval.numerics.convert import Device, to_torch
from onnxval.ops.core.call import Call
from onnxval.ops.core.checking import OTHER_SIDE, check_output, screen_output
from onnxval.ops.core.element_types import Unsupported
from onnxval.ops.core.estimates import HALF_TYPES, Estimate, generic_estimate
from onnxval.ops.table import op_of
from onnxval.report import Difference, OwnError

__all__ = ["HALF_TYPES", "OTHER_SIDE", "Check", "Estimate", "check", "estimate", "replayed", "undefined"]


def estimate(node: ir.Node, inputs: Sequence[Estimate | None], arithmetic: Arithmetic = PLAIN) -> list[Estimate]:
    """One estimate for each output: the node's own allowance, plus those of its inputs carried through it.

    Raises Unsupported where the oracle lacks the operator or the case by design. Any other exception is a failure.
    """
    op = op_of(node)
    if op.is_random(node):
        raise Unsupported(f"{node.op_type} is random")
    if op.semantics is None:
        raise Unsupported(f"onnxval has no definition of {node.op_type} at opset {node.version}")
    storage = arithmetic.storage
    # What is read on the host, such as Resize's scales, sets the node up and is not computed with.
    given = [item and item.stored_as(None if at in op.host else storage).as_input() for at, item in enumerate(inputs)]
    results = [each.stored_as(storage) for each in Call(op, node, given, arithmetic, _device(inputs)).estimate()]
    if any(value.name for value in node.outputs[len(results) :]):
        raise Unsupported(f"{node.op_type} with {len(node.outputs)} outputs")
    return [*results, *(Estimate(None, None) for _ in node.outputs[len(results) :])]


class Check:
    """A node's observed outputs against its estimates; None stands for an output that was not observed.

    On a GPU this only starts the work: `screens` can be fetched with many others before `result` is called.
    """

    def __init__(
        self,
        node: ir.Node,
        inputs: Sequence[Estimate | None],
        estimates: Sequence[Estimate],
        observed: Sequence[Value | None],
    ):
        device = _device([*estimates, *inputs])
        outputs = [to_torch(value, device) for value in observed]
        op = op_of(node)
        if op.choice and not estimates[0].is_replayed:
            estimates = op.choice(Call(op, node, inputs, PLAIN, device), estimates, outputs)
        self._node, self.estimates = node, estimates
        self._outputs = [
            (value.name or "", expected, actual, screen_output(expected, actual))
            for value, expected, actual in zip(node.outputs, estimates, outputs, strict=False)
            if actual is not None
        ]
        self.screens = [screened for *_, screened in self._outputs if screened]

    def result(self, provider: str) -> OwnError:
        """The worst output's error.

        Its note holds `OTHER_SIDE` where the node is right only by deciding a tie or a boundary unlike the oracle.
        Its reading says which result it gave, where ONNX permits several that differ by more than rounding.
        """
        errors = [
            check_output(name, expected, actual, provider, screened)
            for name, expected, actual, screened in self._outputs
        ]
        if not errors:
            return OwnError(provider, Difference(self._node.outputs[0].name or ""))
        worst = max(errors, key=lambda error: (error.allowance_used, error.difference.differing))
        readings = [*(error.reading for error in errors), *(item.reading for item in self.estimates)]
        worst.reading = None if worst.outside else next(filter(None, readings), None)
        if not worst.outside:
            worst.note = next(
                filter(None, [*(item.note for item in self.estimates), *(error.note for error in errors)]), None
            )
            worst.precision = next((error.precision for error in errors if error.precision), None)
        return worst


def check(
    node: ir.Node,
    inputs: Sequence[Estimate | None],
    estimates: Sequence[Estimate],
    observed: Sequence[Value | None],
    provider: str,
) -> OwnError:
    return Check(node, inputs, estimates, observed).result(provider)


def replayed(values: Sequence[Value], arithmetic: Arithmetic = PLAIN, device: Device = "cpu") -> list[Estimate]:
    """Estimates from another implementation's outputs, whose own error is unknown."""
    tensors = [to_torch(value, device) for value in values]
    types = [Estimate.exactly(tensor, device).stored_as(arithmetic.storage).dtype for tensor in tensors]
    return [replace(generic_estimate(*each, arithmetic), is_replayed=True) for each in zip(tensors, types, strict=True)]


def undefined(node: ir.Node, inputs: Sequence[Estimate | Any]) -> str | None:
    """A sentence, where ONNX leaves the node's result on these inputs (estimates or values) open."""
    op = op_of(node)
    if op.undefined is None:
        return None
    helds = [item.held if isinstance(item, Estimate) else item for item in inputs]
    estimates = [None if held is None else Estimate.exactly(to_torch(held)) for held in helds]
    case = op.undefined(Call(op, node, estimates, PLAIN, "cpu"))
    return case and f"The ONNX specification leaves {case} undefined."


def _device(estimates: Sequence[Estimate | None]) -> Device:
    tensors = (item.held for item in estimates if item is not None and isinstance(item.held, torch.Tensor))
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), "cpu")
