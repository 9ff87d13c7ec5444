"""The error of a float32 sum, whatever its order."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch

from onnxval.numerics.difference import is_float
from onnxval.ops.core.call import Call
from onnxval.ops.core.element_types import require
from onnxval.ops.core.estimates import Estimate

# Up to this many terms, the worst drift of a serial sum is allowed outright; beyond, it is measured on the data.
SHORT_SUM = 1024
# Serial, and the SIMD widths of ONNX Runtime's kernels. Trees and wider lanes do better.
LANES = (1, 4, 8)
_DRIFT_CHUNK = 1 << 20


def random_units(terms: int) -> float:
    """Roundings that fall at random, as units of the sum of the terms' sizes."""
    return min(terms + 1, 4 + 1.5 * math.sqrt(terms))


def drift_units(terms: int) -> float:
    """Equal terms round the same way at every step of a serial sum: units of the sum itself."""
    return terms / 4


def sum_error(call: Call, terms: torch.Tensor, axes: Sequence[int], widths: Sequence[int] = LANES) -> torch.Tensor:
    """The allowance for a float32 sum of `terms` in any usual order, with the axes kept."""
    count = math.prod(terms.shape[axis] for axis in axes)
    steps = min(count, count // min(widths) + 2 * min(widths))
    error = sum_over(terms.abs(), axes) * call.units(random_units(steps))
    if count <= SHORT_SUM or terms.dtype == torch.float64 or terms.numel() == 0:
        return error + sum_over(terms, axes).abs_() * call.units(drift_units(steps))
    rows = terms.movedim(tuple(axes), tuple(range(-len(axes), 0))).reshape(-1, count).cpu()
    drift = torch.cat([_serial_drift(part.numpy(), widths) for part in rows.split(max(1, _DRIFT_CHUNK // count))])
    return error + 2 * drift.to(error).reshape(error.shape)


def _serial_drift(rows: np.ndarray, widths: Sequence[int]) -> torch.Tensor:
    """What serial float32 sums really lose on these rows. (torch's would accumulate in float64.)"""
    worst = np.zeros(len(rows))
    with np.errstate(all="ignore"):
        for lanes in widths:
            blocks = rows[:, : rows.shape[1] // lanes * lanes].reshape(len(rows), -1, lanes)
            sums = np.cumsum(blocks, axis=1)[:, -1].sum(axis=1, dtype=np.float64)
            worst = np.maximum(worst, np.abs(sums - blocks.sum(axis=(1, 2), dtype=np.float64)))
    return torch.from_numpy(worst)


def sum_over(terms: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
    return terms.sum(tuple(axes), keepdim=True) if axes else terms.clone()


def weighted_sum(call: Call, terms: int, data: Sequence[int] = (0,)) -> Estimate:
    """An operator that adds up to `terms` of its inputs' elements with positive weights, maybe in their own type."""
    value = call.run(call.values)[0]
    if not is_float(value):
        require(call.is_exact, "an allowance through a sum of integers")
        return call.unrounded(value)
    share = call.units(2 + random_units(terms) + drift_units(terms), random_units(terms) / 2)
    errors = {position: call[position].held.abs().mul_(share) + call[position].bound() for position in data}
    return call.result(value, call.run(call.helds, errors)[0])
