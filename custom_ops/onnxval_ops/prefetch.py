"""Bringing into L2 what a later program will begin by reading, so that it does not sit idle waiting for memory."""

import triton
import triton.language as tl

# Memory is read 64 bytes at a time.
_STRIDE = tl.constexpr(16)
_PREFETCH_IF = tl.constexpr("{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }")


@triton.jit
def prefetch(tensor: tl.tensor, start: tl.tensor, end: tl.tensor, MOST: tl.constexpr) -> None:
    """The elements from `start` to `end`, or the first MOST of them."""
    at = start + tl.arange(0, (MOST + _STRIDE - 1) // _STRIDE) * _STRIDE
    tl.inline_asm_elementwise(_PREFETCH_IF, "=r,l,r", [tensor + at, (at < end).to(tl.int32)], tl.int32, False, 1)
