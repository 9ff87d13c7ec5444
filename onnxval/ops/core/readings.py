"""Cases that have several right results, and cases that several operators share in which ONNX Runtime gives none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from onnxval.ops.core.call import Call, total
from onnxval.ops.core.checking import check_output
from onnxval.ops.core.estimates import Estimate

# A reading's estimates, and what to say of a provider that gives them.
Reading = tuple[Sequence[Estimate], str]


def either(usual: Reading, other: Reading, observed: Sequence[Any]) -> list[Estimate]:
    """The estimates of the reading that a provider took. It is named only if the outputs rule the other one out."""

    def fits(reading: Reading) -> bool:
        pairs = zip(reading[0], observed, strict=False)
        return not any(check_output("", item, seen, "").outside for item, seen in pairs if seen is not None)

    fitting = list(filter(fits, (usual, other)))
    if len(fitting) != 1:
        return list(usual[0])
    estimates, words = fitting[0]
    return [replace(item, reading=words) for item in estimates]


def open_where(result: Estimate, is_open: torch.Tensor) -> Estimate:
    """Any value is right at these elements."""
    if is_open.any():
        unknown = torch.where(is_open, torch.inf, 0).expand(result.held.shape)
        result.spread = total([result.spread, unknown.to(result.spread_type)])
    return result


def open_on_overflow(result: Estimate, real: torch.Tensor) -> Estimate:
    """ONNX does not say whether an integer result wraps or saturates. `real` is that result in float64."""
    limits = torch.iinfo(result.held.dtype)
    return open_where(result, ~((real >= float(limits.min)) & (real < float(limits.max + 1))))


def _has_int64_beyond(tensors: Sequence[Any], bits: int) -> bool:
    wide = (x for x in tensors if getattr(x, "dtype", None) == torch.int64)
    return any(((x >= 2**bits) | (x < -(2**bits))).any() for x in wide)


def int64_through_float64(call: Call) -> str | None:
    if not _has_int64_beyond([*call.helds, *call.run(call.helds)], 53):
        return None
    return f"ONNX Runtime computes {call.node.op_type} of int64 in float64, which loses the low bits beyond 2^53."


def int64_compared_by_halves(call: Call) -> str | None:
    if not _has_int64_beyond(call.helds, 31):
        return None
    return f"ONNX Runtime's {call.node.op_type} on x86 misorders int64 values that differ only in their low 32 bits."


def negative_axis_of_empty(call: Call, axes: Sequence[int]) -> str | None:
    if call[0].held.numel() or min(axes, default=0) >= 0:
        return None
    return f"ONNX Runtime's {call.node.op_type} ignores a negative axis when the tensor is empty. A positive one works."


def maximum_of_minus_infinity(call: Call) -> str | None:
    if not call.run(call.helds)[0].isneginf().any():
        return None
    return f"ONNX Runtime's {call.node.op_type} gives the lowest finite number where a window holds only -inf."
