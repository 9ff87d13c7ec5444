"""`screening` on a GPU: the comparison, the allowance and their reductions in one Triton kernel."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from onnxval.numerics.screening import Figures

_BLOCK = 1024
# Two programs for each of an H100's multiprocessors. Each writes a row, which the host must add up.
_MOST_PROGRAMS = 264
_ARGUMENTS = ["expected_at", "actual_at", "spread_at", "rows_at", "count", "spreads", "tiny", "relative", "floor"]


# One compiled variant serves every tensor: compiling another would take longer than any audit.
@triton.jit(do_not_specialize=_ARGUMENTS, do_not_specialize_on_alignment=_ARGUMENTS)
def _screen(
    expected_at: tl.tensor,
    actual_at: tl.tensor,
    spread_at: tl.tensor,
    rows_at: tl.tensor,
    count: tl.int64,
    spreads: tl.int64,
    tiny: tl.float32,
    relative: tl.float32,
    floor: tl.float32,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    zeros = tl.zeros([BLOCK], tl.float32)
    expected_squares, actual_squares, error_squares, allowances = zeros, zeros, zeros, zeros
    max_abs, max_binades, max_share = zeros, zeros, zeros
    differing = tl.zeros([BLOCK], tl.int32)
    start = tl.program_id(0).to(tl.int64) * BLOCK
    worst = tl.zeros([BLOCK], tl.int64) + start
    while start < count:
        offsets = start + tl.arange(0, BLOCK)
        inside = offsets < count
        expected = tl.load(expected_at + offsets, inside, 0.0)
        actual = tl.load(actual_at + offsets, inside, 0.0)
        allowance = tl.abs(expected) * relative + floor + tl.load(spread_at + offsets, offsets < spreads, 0.0)
        error = tl.abs(actual - expected)
        bits = expected.to(tl.int32, bitcast=True)
        differing += (bits != actual.to(tl.int32, bitcast=True)).to(tl.int32)
        # A maximum ignores NaN, so it is these sums that reveal one.
        expected_squares += expected * expected
        actual_squares += actual * actual
        error_squares += error * error
        allowances += allowance
        max_abs = tl.maximum(max_abs, error)
        powers = tl.maximum((bits & 0x7F800000).to(tl.float32, bitcast=True), tiny)
        max_binades = tl.maximum(max_binades, tl.div_rn(error, powers))
        share = tl.div_rn(error, allowance)
        worst = tl.where(share > max_share, offsets, worst)
        max_share = tl.maximum(max_share, share)
        start += tl.num_programs(0) * BLOCK

    largest = tl.max(max_share)
    position = tl.minimum(tl.min(tl.where(max_share == largest, worst, count)), count - 1)
    value = tl.load(expected_at + position)
    row = rows_at + tl.program_id(0) * COLUMNS
    tl.store(row + 0, tl.sum(differing).to(tl.float64))
    tl.store(row + 1, tl.sum(expected_squares).to(tl.float64))
    tl.store(row + 2, tl.sum(actual_squares).to(tl.float64))
    tl.store(row + 3, tl.sum(error_squares).to(tl.float64))
    tl.store(row + 4, tl.sum(allowances).to(tl.float64))
    tl.store(row + 5, tl.max(max_abs).to(tl.float64))
    tl.store(row + 6, tl.max(max_binades).to(tl.float64))
    tl.store(row + 7, largest.to(tl.float64))
    tl.store(row + 8, position.to(tl.float64))
    tl.store(row + 9, value.to(tl.float64))
    tl.store(row + 10, tl.load(actual_at + position).to(tl.float64))
    spread = tl.load(spread_at + position, position < spreads, 0.0)
    tl.store(row + 11, (tl.abs(value) * relative + floor + spread).to(tl.float64))


def rows_on_device(flat: Sequence[torch.Tensor], tiny: float, relative: float, floor: float) -> torch.Tensor:
    """`flat` has the expected values, the actual ones and perhaps the spread. The columns are those of Figures."""
    expected, actual, *spread = (each.contiguous() for each in flat)
    programs, columns = min(triton.cdiv(len(expected), _BLOCK), _MOST_PROGRAMS), len(Figures._fields)
    rows = torch.empty(programs, columns, dtype=torch.float64, device=expected.device)
    numbers = len(expected), sum(map(len, spread)), float(tiny), float(relative), float(floor)
    _screen[(programs,)](expected, actual, (spread or [expected])[0], rows, *numbers, columns, _BLOCK)
    return rows
