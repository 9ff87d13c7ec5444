"""Where the ONNX specification gives a node no single result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch

from onnxval.interpreter.ops.grid_sample import source_coordinates
from onnxval.interpreter.tensors import to_torch
from onnxval.judge.difference import as_numbers, is_float
from onnxval.judge.oracle.estimates import Arithmetic, Estimate
from onnxval.judge.oracle.rounding import target_type
from onnxval.judge.oracle.rules import Call

_RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
_ORDERING = "Max Min Clip Relu MaxPool GlobalMaxPool ReduceMax ReduceMin ArgMax ArgMin TopK Hardmax NonMaxSuppression"


def is_random(node: ir.Node) -> bool:
    if node.op_type != "Dropout" or len(node.inputs) < 3 or node.inputs[2] is None:
        return node.op_type in _RANDOM
    training = ir.convenience.get_const_tensor(node.inputs[2])
    return training is None or bool(training.numpy().any())


def undefined(node: ir.Node, inputs: Sequence[Estimate | Any]) -> str | None:
    """A sentence, where ONNX leaves the node's result on these inputs (estimates or values) open."""
    if node.domain or node.op_type not in _CASES:
        return None
    helds = [item.held if isinstance(item, Estimate) else item for item in inputs]
    estimates = [None if held is None else Estimate.exactly(to_torch(held)) for held in helds]
    case = _CASES[node.op_type](Call(node, estimates, Arithmetic(), "cpu"))
    return case and f"The ONNX specification leaves {case} undefined."


def _cast(call: Call) -> str | None:
    x, to = call[0].held, target_type(call)
    if to is None or not to.is_integer() or not is_float(x):
        return None
    whole = x.double().trunc()
    inside = (whole >= float(to.min)) & (whole < float(to.max + 1))
    return None if inside.all() else f"a cast of {float(x[~inside][0]):g} to {to.name.lower()}"


def _scatter(call: Call) -> str | None:
    data, indices = call[0].held, call[1].held.long()
    if call.attributes.get("reduction", "none") != "none" or indices.numel() == 0:
        return None
    if call.node.op_type == "ScatterND":
        targets = indices.reshape(-1, indices.shape[-1])
    else:
        targets = torch.ones_like(indices).nonzero()
        targets[:, call.attributes.get("axis", 0)] = indices.reshape(-1)
    targets = targets % torch.tensor(data.shape[: targets.shape[1]]).clamp_min(1)
    return "a scatter with duplicate indices" if len(targets.unique(dim=0)) < len(targets) else None


def _integer_division(call: Call) -> str | None:
    divisor = call[1].held
    return "integer division by zero" if not is_float(divisor) and not as_numbers(divisor).all() else None


def _cubic_border(call: Call) -> str | None:
    """onnx.reference moves the coordinate to the border; ONNX Runtime and PyTorch move each tap."""
    if "cubic" not in call.attributes.get("mode", "") or call.attributes.get("padding_mode") != "border":
        return None
    for length, component in zip(call[0].held.shape[2:], reversed(call[1].held.unbind(-1)), strict=True):
        coordinates = source_coordinates(component, length, call.attributes.get("align_corners", 0))
        if ((coordinates < 0) | (coordinates > length - 1)).any():
            return "cubic sampling beyond the border"
    return None


def _nan(call: Call) -> str | None:
    has_nan = any(is_float(item.held) and item.held.isnan().any() for item in call.given)
    return f"{call.node.op_type} of NaN" if has_nan else None


_CASES: dict[str, Callable[[Call], str | None]] = {
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    **dict.fromkeys(("Scatter", "ScatterElements", "ScatterND"), _scatter),
    "GridSample": _cubic_border,
    **dict.fromkeys(("Div", "Mod"), _integer_division),
    **dict.fromkeys((*_ORDERING.split(), "QuantizeLinear"), _nan),
}
