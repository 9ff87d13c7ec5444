"""InstanceNormalization: y = (x − mean)·scale/sqrt(variance + epsilon) + bias over each (N, C) plane.

The arithmetic is float64, on differences from the plane's first element, so a large mean does not cancel. The result
is rounded to float32, and from there once to float16. Sums have a fixed order, so the bits repeat.
"""

import math

import torch
import triton
import triton.language as tl

from onnxval_ops import stages
from onnxval_ops.launch import EXACT, INTERPRETED, block_size, cdiv, check_tensor, index_type, launching, output, tile

# Unrolling keeps loads in flight without more float64 accumulators, which would cost occupancy.
BLOCK, UNROLL, WARPS = 512, 8, 4
# A longer plane is split among programs, some for the sums and some for the result.
LONGEST_WHOLE = 1 << 17 if INTERPRETED else 1 << 14
# Small parts, so that all that are under way fit in L2.
PART = LONGEST_WHOLE if INTERPRETED else BLOCK * UNROLL
MAX_PARTS = 256
REGISTERS = 72  # so that seven programs of a split plane fit on a multiprocessor
LAG = 5 << 19  # elements, at least, from a part's sums to its result


@triton.jit
def _sum_rows(first: tl.tensor, second: tl.tensor) -> tl.tuple:
    """Of both at once, since the warps must meet for each sum."""
    both = tl.join(first, second)
    if first.shape[0] == 1:
        return tl.split(tl.sum(tl.reshape(both, (first.shape[1], 2)), axis=0))
    else:
        return tl.split(tl.sum(both, axis=1, keep_dims=True))


@triton.jit
def _sums(
    row: tl.tensor,
    origin: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    PLANES: tl.constexpr,
    BLOCK: tl.constexpr,
    UNROLL: tl.constexpr,
    STEPS: tl.constexpr,
) -> tl.tuple:
    """Σd and Σd² over this program's part of each plane, where d = x − origin."""
    total, squares = tl.zeros((PLANES, BLOCK), tl.float64), tl.zeros((PLANES, BLOCK), tl.float64)
    for step in range(STEPS):
        for i in tl.static_range(UNROLL):
            index = start + (step * UNROLL + i) * BLOCK + tl.arange(0, BLOCK)[None, :]
            values = tl.load(row + index, mask=index < length)
            difference = tl.where(index < length, values.to(tl.float64) - origin, 0.0)
            total += difference
            squares += difference * difference
    return _sum_rows(total, squares)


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
    PLANES: tl.constexpr,
    BLOCK: tl.constexpr,
    UNROLL: tl.constexpr,
    STEPS: tl.constexpr,
    PARTS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A program takes so many STEPS of UNROLL blocks, in each of its PLANES."""
    sums, normalizes, group, part = False, True, tl.program_id(0), 0
    if PARTS > 1:
        sums, normalizes, group, part = stages.assignment(plan)
    plane, start = group.to(tl.int64), tl.cast(part, INDEX) * (STEPS * UNROLL * BLOCK)
    if PLANES > 1:  # else a scalar, which Triton keeps in registers, where it sends a 1 × 1 tile through shared memory
        plane = tl.minimum(plane * PLANES + tl.arange(0, PLANES), planes - 1)[:, None]
    row = x + plane * length
    if PARTS > 1:
        if sums:
            total, squares = _sums(row, tl.load(row).to(tl.float64), start, length, PLANES, BLOCK, UNROLL, STEPS)
            tl.store(partials + 2 * plane * parts + part, total)
            tl.store(partials + (2 * plane + 1) * parts + part, squares)
            stages.announce(plan, group)
        if not normalizes:
            return
    if PARTS == 1:
        total, squares = _sums(row, tl.load(row).to(tl.float64), start, length, PLANES, BLOCK, UNROLL, STEPS)
    # These are on their way while the sums are awaited and finished.
    index = start + tl.arange(0, BLOCK * UNROLL)[None, :]
    values = tl.load(row + index, mask=index < length, eviction_policy="evict_first")
    origin, gain, offset = tl.load(row), tl.load(scale + plane % channels), tl.load(bias + plane % channels)
    if PARTS > 1:
        stages.await_producers(plan, group)
        each = tl.arange(0, PARTS)[None, :]
        total, squares = _sum_rows(
            tl.load(partials + 2 * plane * parts + each, mask=each < parts, other=0.0),
            tl.load(partials + (2 * plane + 1) * parts + each, mask=each < parts, other=0.0),
        )
    shift = total / length
    variance = squares / length - shift * shift
    gain = gain.to(tl.float64) / tl.sqrt(variance + tl.cast(epsilon, tl.float32))
    for step in range(STEPS):
        index = start + step * (BLOCK * UNROLL) + tl.arange(0, BLOCK * UNROLL)[None, :]
        if step > 0:
            values = tl.load(row + index, mask=index < length, eviction_policy="evict_first")
        result = ((values.to(tl.float64) - origin.to(tl.float64)) - shift) * gain + offset.to(tl.float64)
        tl.store(y + plane * length + index, result.to(tl.float32), mask=index < length, cache_modifier=".cs")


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
    plane_block, block = tile(planes, length, (1, BLOCK))
    unroll = block_size(cdiv(length, block), 1 if INTERPRETED else UNROLL)
    part = length if length <= LONGEST_WHOLE else max(PART, block_size(cdiv(length, MAX_PARTS), length))
    groups, parts = cdiv(planes, plane_block), cdiv(length, part)
    grid, plan, partials = (groups, 1, 1), None, None
    if parts > 1:
        grid, plan = stages.schedule(groups, parts, parts, cdiv(LAG, plane_block * length), 2, x.device)
        partials = x.new_empty((planes, 2, parts), dtype=torch.float64)
    with launching(x):
        _normalize[grid](
            x,
            scale.contiguous(),
            bias.contiguous(),
            y,
            partials,
            plan,
            channels,
            float(epsilon),
            planes,
            length,
            parts,
            PLANES=plane_block,
            BLOCK=block,
            UNROLL=unroll,
            STEPS=cdiv(part, block * unroll),
            PARTS=block_size(parts, MAX_PARTS),
            INDEX=index_type(length + part),
            num_warps=WARPS,
            maxnreg=REGISTERS if part == PART < length else None,
            **EXACT,
        )
    return y
