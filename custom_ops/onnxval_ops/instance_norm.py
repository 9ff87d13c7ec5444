"""InstanceNormalization: y = (x − mean)·scale/sqrt(variance + epsilon) + bias over each (N, C) plane.

The arithmetic is float64, on differences from the plane's first element, so a large mean does not cancel. The result
is rounded to float32, and from there once to float16. Sums have a fixed order, so the bits repeat.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from onnxval_ops import stages
from onnxval_ops.launch import EXACT, INTERPRETED, block_size, cdiv, check_tensor, launching, output, tile


class _Shape(NamedTuple):
    """Of a program. Unrolling keeps loads in flight without more float64 accumulators, which would cost occupancy."""

    block: int
    unroll: int
    warps: int
    part: int  # a longer plane is split among programs, some for the sums and some for the result


USUAL = _Shape(block=512, unroll=8, warps=4, part=1 << 17 if INTERPRETED else 1 << 14)
# Given a plane for every multiprocessor, a few large programs find their plane in L2 when they read it again.
LARGE = _Shape(block=4096, unroll=4, warps=16, part=1 << 16)
# Small parts, so that all that are under way fit in L2.
SPLIT = USUAL if INTERPRETED else _Shape(block=1024, unroll=8, warps=8, part=1 << 13)
MULTIPROCESSORS = 128
MAX_PARTS = 256
LAG = 3 << 19  # elements from a part's sums to its result


@triton.jit
def _sum_rows(values: tl.tensor) -> tl.tensor:
    return tl.sum(values) if values.shape[0] == 1 else tl.sum(values, axis=1, keep_dims=True)


@triton.jit
def _sums(
    row: tl.tensor,
    origin: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    PLANES: tl.constexpr,
    BLOCK: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tuple:
    """Σd and Σd² over [start, end) of each plane, where d = x − origin."""
    total, squares = tl.zeros((PLANES, BLOCK), tl.float64), tl.zeros((PLANES, BLOCK), tl.float64)
    while start < end:
        for _ in tl.static_range(UNROLL):
            index = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)[None, :]
            difference = tl.where(index < end, tl.load(row + index, mask=index < end).to(tl.float64) - origin, 0.0)
            total += difference
            squares += difference * difference
            start += BLOCK
    return _sum_rows(total), _sum_rows(squares)


@triton.jit
def _share(
    program: tl.tensor, planes: tl.tensor, length: tl.tensor, parts: tl.tensor, part: tl.tensor, PLANES: tl.constexpr
) -> tl.tuple:
    """A program's planes, and its range in them. Spare rows repeat the last plane."""
    plane = program // parts
    if PLANES > 1:  # else a scalar, which Triton keeps in registers, where it sends a 1 × 1 tile through shared memory
        plane = tl.minimum(plane * PLANES + tl.arange(0, PLANES), planes - 1)[:, None]
    start = program % parts * part
    return plane, start, tl.minimum(start + part, length)


@triton.jit
def _partial_sums(
    x: tl.tensor,
    partials: tl.tensor,
    program: tl.tensor,
    planes: tl.tensor,
    length: tl.tensor,
    parts: tl.tensor,
    part: tl.tensor,
    PLANES: tl.constexpr,
    BLOCK: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    plane, start, end = _share(program, planes, length, parts, part, PLANES)
    row = x + plane * length
    total, squares = _sums(row, tl.load(row).to(tl.float64), start, end, PLANES, BLOCK, UNROLL)
    pair = partials + (plane * parts + program % parts) * 2
    tl.store(pair, total)
    tl.store(pair + 1, squares)


@triton.jit
def _normalize(
    x: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    plan: tl.tuple,
    channels: tl.tensor,
    epsilon: tl.tensor,
    planes: tl.tensor,
    length: tl.tensor,
    parts: tl.tensor,
    part: tl.tensor,
    PLANES: tl.constexpr,
    BLOCK: tl.constexpr,
    UNROLL: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    if PARTS > 1:
        sums, normalizes, program = stages.assignment(plan)
        if sums:
            _partial_sums(x, partials, program.to(tl.int64), planes, length, parts, part, PLANES, BLOCK, UNROLL)
            stages.announce(plan, program)
        if not normalizes:
            return
        stages.await_producers(plan, program)
    plane, start, end = _share(program.to(tl.int64), planes, length, parts, part, PLANES)
    row = x + plane * length
    origin = tl.load(row).to(tl.float64)
    if PARTS == 1:
        total, squares = _sums(row, origin, start, end, PLANES, BLOCK, UNROLL)
    else:
        each = tl.arange(0, PARTS)[None, :]
        pairs = partials + (plane * parts + each) * 2
        total = _sum_rows(tl.load(pairs, mask=each < parts, other=0.0))
        squares = _sum_rows(tl.load(pairs + 1, mask=each < parts, other=0.0))
    shift = total / length
    variance = squares / length - shift * shift
    gain = tl.load(scale + plane % channels).to(tl.float64) / tl.sqrt(variance + tl.cast(epsilon, tl.float32))
    offset = tl.load(bias + plane % channels).to(tl.float64)
    while start < end:
        index = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK * UNROLL)[None, :]
        values = tl.load(row + index, mask=index < end, eviction_policy="evict_first").to(tl.float64)
        result = ((values - origin) - shift) * gain + offset
        tl.store(y + plane * length + index, result.to(tl.float32), mask=index < end, cache_modifier=".cs")
        start += BLOCK * UNROLL


def instance_norm(
    x: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor, *, epsilon: float = 1e-5, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Normalise each plane of `x` [N, C, D1, ...]; `scale` and `bias` are [C]."""
    check_tensor("x", x, (torch.float32, torch.float16))
    if x.ndim < 3:
        raise ValueError(f"x must have shape [N, C, D1, ...], not {list(x.shape)}")
    channels = x.shape[1]
    check_tensor("scale", scale, (x.dtype,), (channels,), device=x.device)
    check_tensor("bias", bias, (x.dtype,), (channels,), device=x.device)
    y = output(out, x.shape, x.dtype, x, scale, bias)
    if not y.numel():
        return y

    x, planes, length = x.contiguous(), x.shape[0] * channels, math.prod(x.shape[2:])
    shape = USUAL if length <= USUAL.part else LARGE if planes >= MULTIPROCESSORS and length <= LARGE.part else SPLIT
    plane_block, block = tile(planes, length, (1, shape.block))
    part = max(shape.part, block_size(cdiv(length, MAX_PARTS), length))
    parts = cdiv(length, part)
    share = (planes, length, parts, part, plane_block, block, block_size(cdiv(length, block), shape.unroll))
    programs, plan, partials = cdiv(planes, plane_block), None, None
    if parts > 1:
        programs, plan = stages.schedule(programs, parts, parts, LAG // part, x.device)
        partials = x.new_empty((planes, parts, 2), dtype=torch.float64)
    with launching(x):
        _normalize[(programs,)](
            x,
            scale.contiguous(),
            bias.contiguous(),
            y,
            partials,
            plan,
            channels,
            float(epsilon),
            *share,
            PARTS=block_size(parts, MAX_PARTS),
            num_warps=shape.warps,
            **EXACT,
        )
    return y
