"""The generic allowance, for operators without a rule of their own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch

from onnxval.interpreter.element_types import require
from onnxval.interpreter.tensors import Device, to_torch
from onnxval.judge.difference import is_float
from onnxval.judge.oracle.estimates import UNIT, Arithmetic, Estimate, half_unit, onnx_type
from onnxval.judge.oracle.rules import Call, rule
from onnxval.load.model import Value

# Shares of an element plus twice its tensor's root mean square. A gain of 1.0001 is 1,678 units.
_GENERIC = 512 * UNIT
_GENERIC_HALF_UNITS = 8
_GENERIC_REDUCED = {"tf32": 2.0**-8, "low-precision": 2.0**-5}
_PLAIN = Arithmetic()


def replayed(values: Sequence[Value], arithmetic: Arithmetic = _PLAIN, device: Device = "cpu") -> list[Estimate]:
    """Estimates from another implementation's outputs, whose own error is unknown."""
    tensors = [to_torch(value, device) for value in values]
    return [replace(_generic(tensor, onnx_type(tensor), arithmetic), is_replayed=True) for tensor in tensors]


@rule("")
def without_a_rule(call: Call) -> list[Estimate]:
    require(call.is_exact, f"no bound carries an allowance through {call.node.op_type}")
    return [_generic(value, call.dtype, call.arithmetic) for value in call.run(call.values)]


def _generic(value: Any, dtype: ir.DataType | None, arithmetic: Arithmetic) -> Estimate:
    if not is_float(value) or value.numel() == 0:
        return Estimate.exactly(value, getattr(value, "device", "cpu"))
    result = Estimate(value, dtype or onnx_type(value), nan_is_open=True)
    result.held = value.to(result.spread_type)
    share = _GENERIC + _GENERIC_HALF_UNITS * half_unit(result.dtype)
    if arithmetic.tf32 or arithmetic.low_precision:
        result.precision = "low-precision" if arithmetic.low_precision else "tf32"
        result.widening = 1 + _GENERIC_REDUCED[result.precision] / share
    root_mean_square = float(torch.linalg.vector_norm(value.double().nan_to_num(0, 0, 0))) / value.numel() ** 0.5
    result.relative = share * result.widening
    result.floor = 2 * result.relative * root_mean_square
    return result
