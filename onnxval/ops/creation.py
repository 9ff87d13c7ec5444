"""Constants, ranges and random numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxval.numerics.convert import Device, to_torch
from onnxval.numerics.difference import is_float
from onnxval.ops.core.allowances import from_shapes
from onnxval.ops.core.call import Call
from onnxval.ops.core.element_types import as_given, moved, require, tensors_only, torch_type
from onnxval.ops.core.estimates import Estimate
from onnxval.ops.core.geometry import ints
from onnxval.ops.core.record import Op, Trait

_LITERALS = {"float": np.float32, "int": np.int64, "string": object}


def constant(*, device: Device = "cpu", **attributes: Any) -> Any:
    ((name, value),) = attributes.items()
    if name != "value":
        kind = name.removeprefix("value_").removesuffix("s")
        require(kind in _LITERALS, f"Constant with {name}")
        value = np.array(value, _LITERALS[kind])
    return to_torch(value, device)


def constant_of_shape(shape: Tensor, *, value: Any = None, device: Device = "cpu") -> Tensor:
    fill = torch.zeros(1, dtype=torch.float32) if value is None else to_torch(value, "cpu")
    return moved(lambda x: x.to(device).reshape(()).expand(ints(shape)).contiguous(), [fill], {})[0]


def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = (torch.arange(length, device=x.device) for length in x.shape)
    return (rows[:, None] + k == columns).to(x.dtype if dtype is None else torch_type(dtype))


def make_range(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1, device: Device = "cpu") -> Tensor:
    first, span, step = start.item(), limit.item() - start.item(), delta.item()
    count = math.ceil(span / step) if start.is_floating_point() else -(-span // step)
    indices = torch.arange(max(count, 0), dtype=torch.float64 if start.is_floating_point() else None, device=device)
    return (first + indices * step).to(start.dtype)


def _eye_allowance(call: Call) -> list[Estimate]:
    return from_shapes(call) if "dtype" in call.attributes else [call.unrounded(call.run(call.helds)[0])]


def _range_allowance(call: Call) -> Estimate:
    """A kernel may add the step over and over."""
    value = call.run(call.helds)[0]
    if not is_float(value) or value.numel() == 0:
        return call.unrounded(value)
    steps = torch.arange(value.numel(), device=value.device)
    spread = (steps + 2) * (value.abs().cummax(0).values * call.units(2) + call[2].bound()) + call[0].bound()
    return call.result(value, spread)


OPS = [
    Op("Constant", constant, types=as_given, allowance=from_shapes, traits=Trait.CONSTANT),
    Op("ConstantOfShape", constant_of_shape, since=9, host=(0,), types=tensors_only, allowance=from_shapes),
    Op("EyeLike", eye_like, since=9, types=tensors_only, allowance=_eye_allowance),
    Op("Range", make_range, since=11, host=(0, 1, 2), allowance=_range_allowance),
    *(
        Op(name, is_random=lambda node: True)
        for name in (
            "RandomNormal",
            "RandomNormalLike",
            "RandomUniform",
            "RandomUniformLike",
            "Bernoulli",
            "Multinomial",
        )
    ),
]
