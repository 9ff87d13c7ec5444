"""What storing a tensor in float16 or on a grid of integers does to it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from onnxval.numerics import float16
from onnxval.numerics.slices import measure_by_slice

Kind = Literal["overflowed", "clipped", "crushed", "subnormal", "rounded"]
# With this share of its values gone, a tensor or a slice has been crushed. Many of a healthy one's lie near zero too.
_NEARLY_ALL = 0.9
# An error below this is what any tensor on 256 levels may have.
NOTABLE = 0.1
_MOST_LISTED = 4


@dataclass(frozen=True)
class Damage:
    """`size` is the relative error of the worst slice. `description` follows the tensor's name."""

    tensor: str
    kind: Kind
    size: float
    description: str


@dataclass(frozen=True)
class Grid:
    """The values from `low` to `high`, `step` apart."""

    step: float
    low: float
    high: float

    @classmethod
    def spanning(cls, exact: Tensor) -> Grid:
        """As DynamicQuantizeLinear chooses it."""
        low, high = min(float(exact.min()), 0.0), max(float(exact.max()), 0.0)
        return cls((high - low) / 255 or 1.0, low, high)

    def rounded(self, exact: Tensor) -> Tensor:
        return (exact / self.step).round_().mul_(self.step).clamp_(self.low, self.high)


def on_grid(name: str, exact: Tensor, grid: Grid, stored: Tensor | None = None) -> Damage:
    """`stored` is the tensor as the twin has it, where that is known."""
    stored = grid.rounded(exact) if stored is None else stored
    found, span = measure_by_slice(name, exact, stored), f"{grid.low:.3g} to {grid.high:.3g}"
    outside = (exact < grid.low - grid.step) | (exact > grid.high + grid.step)
    errors = (stored - exact).nan_to_num_(0, 0, 0).square_()
    if outside.any() and float(errors[outside].sum()) > float(errors.sum()) / 2:
        own = f"{float(exact.min()):.3g} to {float(exact.max()):.3g}"
        text = f"is clipped: it spans {own}, and {_share(outside)} of it lies outside its calibrated range of {span}"
        return Damage(name, "clipped", found.size, text)
    if found.size > NOTABLE and (part := _crushed_part(exact, stored, found.worst_slice)):
        text = f"is crushed to zero {part}: one scale covers {span}, in steps of {grid.step:.3g}"
        return Damage(name, "crushed", found.size, text)
    text = f"is rounded to steps of {grid.step:.3g} over {span}, a relative error of {found.size:.2g}"
    return Damage(name, "rounded", found.size, text)


def in_float16(name: str, exact: Tensor, stored: Tensor | None = None) -> Damage:
    stored = exact.half().to(exact.dtype) if stored is None else stored.to(exact.dtype)
    found, sizes = measure_by_slice(name, exact, stored), exact.nan_to_num(0, 0, 0).abs_()
    peak, limit = float(sizes.max()), float(stored.abs().max())
    if peak >= float16.OVERFLOWS_AT and not limit <= float16.LARGEST:
        share = _share(sizes >= float16.OVERFLOWS_AT)
        return Damage(
            name, "overflowed", found.size, f"overflows: it reaches {peak:.3g}, and {share} of it is past 65,504"
        )
    if limit < peak / 1.01 and peak > 1:
        return Damage(name, "clipped", found.size, f"is clamped from {peak:.6g} to {limit:.6g} by the converter")
    if peak and (part := _crushed_part(exact, stored, None)):
        return Damage(name, "crushed", found.size, f"is crushed to zero {part}: float16 holds nothing under 6e-08")
    if 0 < peak < float16.SMALLEST_NORMAL:
        text = f"is subnormal: it reaches only {peak:.3g}, where float16 has an error of {found.size:.2g}"
        return Damage(name, "subnormal", found.size, text)
    step = 2.0 ** (int(torch.tensor(peak).frexp().exponent) - 11)
    return Damage(name, "rounded", found.size, f"reaches {peak:.3g}, where float16 has steps of {step:.2g}")


def _crushed_part(exact: Tensor, stored: Tensor, worst_slice: list[int] | None) -> str | None:
    """Where nearly all values have become zero: along the axis of the worst slice, or else in the whole."""
    present = exact != 0
    lost = present & (stored == 0)
    if int(lost.sum()) < _NEARLY_ALL * int(present.sum()):
        if worst_slice is None or exact.ndim < 2:
            return None
        others = [axis for axis in range(exact.ndim) if axis != worst_slice[0]]
        is_crushed = (lost.sum(others) >= _NEARLY_ALL * present.sum(others)) & present.any(others)
        if not is_crushed[worst_slice[1]]:
            return None
        indices = is_crushed.nonzero()[:, 0]
        peak = float(exact.index_select(worst_slice[0], indices).abs().max())
        return f"at {_places(indices.tolist())} of axis {worst_slice[0]}, whose values reach only {peak:.3g}"
    return f"in {_share(lost[present])} of its values, which reach only {float(exact[lost].abs().max()):.3g}"


def _places(indices: list[int]) -> str:
    if len(indices) == 1:
        return f"index {indices[0]}"
    if indices[-1] - indices[0] == len(indices) - 1:
        return f"indices {indices[0]} to {indices[-1]}"
    return f"indices {', '.join(map(str, indices))}" if len(indices) <= _MOST_LISTED else f"{len(indices):,} indices"


def _share(chosen: Tensor) -> str:
    share = float(chosen.float().mean())
    return f"{100 * share:.2g}%" if share < 0.995 else "all" if share == 1 else "over 99%"
