"""What the oracle knows of a tensor: its value, and how far from it a correct provider may be."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from onnxval.arithmetic import Arithmetic
from onnxval.load.model import Value
from onnxval.numerics.convert import TORCH_TYPES, Device, numpy_type, to_torch
from onnxval.numerics.difference import is_float
from onnxval.ops.core.element_types import require

# The unit of every allowance: the largest relative error of one rounding to float32.
UNIT = 2.0**-24
HALF_TYPES: dict[ir.DataType | None, torch.dtype] = {
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.BFLOAT16: torch.bfloat16,
}
# The finest first.
FLOAT_TYPES = (ir.DataType.DOUBLE, ir.DataType.FLOAT, *HALF_TYPES)
_STORED_AS = {"f32": ir.DataType.FLOAT, "f16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
_ONNX_TYPES = {torch_type: ir.DataType.from_numpy(dtype) for dtype, torch_type in TORCH_TYPES.items()}
# Shares of an element plus twice its tensor's root mean square. A gain of 1.0001 is 1,678 units.
_GENERIC = 512 * UNIT
_GENERIC_HALF_UNITS = 8
_GENERIC_REDUCED = {"tf32": 2.0**-8, "low-precision": 2.0**-5}


@dataclass(eq=False)
class Estimate:
    """A correct provider is within `spread + relative * |held| + floor` of `held`.

    Floats are computed in float64 and held rounded to float32 (unless the graph's type is double), which halves the
    memory traffic; the allowances cover that rounding. Most need no `spread` tensor at all.
    A spread that is infinite or NaN means that nothing is known of that element.
    """

    held: Any
    dtype: ir.DataType | None
    spread: torch.Tensor | None = None
    relative: float = 0.0
    floor: float = 0.0
    # The elements whose spread is the jump across a rounding tie or a boundary.
    ties: torch.Tensor | None = None
    # Set past an operator for which ONNX does not say what a NaN gives.
    nan_is_open: bool = False
    # The reduced arithmetic that the allowance admits, and how many times wider that made it.
    precision: str | None = None
    widening: float = 1.0
    # What to say of a provider that meets this estimate, where it is not the oracle's first.
    note: str | None = None
    # Where ONNX permits several results: what to say of a provider that gives this one, and of one that is within
    # the spread but further from it than rounding.
    reading: str | None = None
    other_reading: str | None = None
    is_replayed: bool = False
    # For a float16 convolution: the error if a later gain is folded into its weights, and leaves them subnormal.
    folding_error: Callable[[], torch.Tensor] | None = None
    # Set where the allowance admits almost anything: the reason why nothing that reads it can be judged.
    vacuous: str | None = None

    @classmethod
    def exactly(cls, value: Value, device: Device = "cpu", dtype: Any = None) -> Estimate:
        """An observed or stored value. `dtype` (ONNX, NumPy or torch) is the graph's type, where that may be another.

        A float32 array for a float16 tensor may have been used as it is or rounded first, and both are allowed.
        """
        value = to_torch(value, device)
        own_type = onnx_type(value)
        if not is_float(value):
            return cls(value, own_type)
        graph_type = own_type if dtype is None else _as_onnx_type(dtype)
        if graph_type not in HALF_TYPES or graph_type == own_type:
            return cls(value.float() if own_type in HALF_TYPES else value, own_type)
        value = value.float()
        rounding = (value.to(HALF_TYPES[graph_type]) - value).abs_().nan_to_num_(0, 0)
        return cls(value, graph_type, rounding if rounding.any() else None)

    def stored_as(self, storage: str | None) -> Estimate:
        """On a runtime that may hold the tensor in this format, where that is coarser than the tensor's own type."""
        dtype = _STORED_AS.get(storage or "")
        if dtype is None or self.dtype not in FLOAT_TYPES or FLOAT_TYPES.index(self.dtype) >= FLOAT_TYPES.index(dtype):
            return self
        if self.is_exact and self.dtype != ir.DataType.DOUBLE:
            # A whole step of the narrow type, as some conversions truncate. A number that fits it stays as it is.
            rounding = Estimate.exactly(self.held, self.held.device, dtype).spread
            if rounding is not None:
                step = self.held.abs().mul_(2 * half_unit(dtype)).clamp_min_(rounding)
                rounding = step.masked_fill_(rounding == 0, 0)
            return dataclasses.replace(self, dtype=dtype, spread=rounding)
        spread = None if self.spread is None else self.spread.float()
        relative = self.relative + 2 * (half_unit(dtype) or UNIT)
        return dataclasses.replace(self, held=self.held.float(), dtype=dtype, spread=spread, relative=relative)

    def on(self, device: Device) -> Estimate:
        held, spread, ties = (to_torch(part, device) for part in (self.held, self.spread, self.ties))
        return dataclasses.replace(self, held=held, spread=spread, ties=ties)

    @property
    def value(self) -> Any:
        return self.held.double() if is_float(self.held) else self.held

    @property
    def is_exact(self) -> bool:
        return self.spread is None and not self.relative and not self.floor

    @property
    def allowance(self) -> torch.Tensor | None:
        """The bound for each element, or None where the value is exact."""
        return None if self.is_exact else self.bound()

    def bound(self) -> torch.Tensor:
        """The allowance as a tensor, even if it is zero. It may be shared: never write to it."""
        if not self.relative and not self.floor and self.spread is not None:
            return self.spread
        if not isinstance(self.held, torch.Tensor):
            return torch.zeros(self.held.shape)
        if not self.relative:
            floor = torch.full((), self.floor, dtype=self.spread_type, device=self.held.device).expand(self.held.shape)
            return floor if self.spread is None else self.spread + floor
        # Rounding leaves an infinity as it is.
        total = self.held.abs().mul_(self.relative).nan_to_num_(0, 0)
        if self.spread is not None:
            total += self.spread
        return total.add_(self.floor) if self.floor else total

    @property
    def spread_type(self) -> torch.dtype:
        return torch.float64 if self.dtype == ir.DataType.DOUBLE else torch.float32

    def as_input(self) -> Estimate:
        """Nothing is known of an element that the provider may have turned into infinity by storing it as a half."""
        require(not self.vacuous, self.vacuous or "")
        if self.dtype not in HALF_TYPES or self.held.numel() == 0:
            return self
        largest = torch.finfo(HALF_TYPES[self.dtype]).max
        if self.is_exact and float(self.held.abs().max()) <= largest:
            return self
        bound = self.bound()
        overflows = (self.held.abs() + bound > largest * (1 + 2.0**-12)) & self.held.isfinite()
        if not overflows.any():
            return self
        return dataclasses.replace(self, spread=bound.masked_fill(overflows, torch.inf), relative=0.0, floor=0.0)


def onnx_type(value: Any) -> ir.DataType | None:
    """None for sequences, maps and empty optionals."""
    if isinstance(value, torch.Tensor):
        return _ONNX_TYPES[value.dtype]
    return ir.DataType.from_numpy(numpy_type(value)) if isinstance(value, np.ndarray) else None


def _as_onnx_type(dtype: Any) -> ir.DataType:
    if isinstance(dtype, torch.dtype):
        return _ONNX_TYPES[dtype]
    return ir.DataType(dtype) if isinstance(dtype, int) else ir.DataType.from_numpy(np.dtype(dtype))


def half_unit(dtype: ir.DataType | None) -> float:
    """The largest relative error of one rounding to float16 or bfloat16; 0 for other types."""
    return torch.finfo(HALF_TYPES[dtype]).eps / 2 if dtype in HALF_TYPES else 0.0


def generic_estimate(value: Any, dtype: ir.DataType | None, arithmetic: Arithmetic) -> Estimate:
    """For operators without an allowance of their own, and for another implementation's results."""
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
