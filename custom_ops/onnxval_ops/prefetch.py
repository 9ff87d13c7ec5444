"""Bringing into L2 what a later program will begin by reading, so that it does not sit idle waiting for memory."""

import triton
import triton.language as tl

from onnxval_ops.launch import INTERPRETED

# In programs. On an H100, 80 to 400 did as well, and 1,000 was slower than no prefetch.
_AHEAD = tl.constexpr(200)
# Memory is read 64 bytes at a time, and a program asks for so many pieces at most.
_STRIDE, _PIECES = tl.constexpr(16), tl.constexpr(256)
_PREFETCH_IF = tl.constexpr("{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }")


def pays_to_prefetch(programs_per_plane: int) -> bool:
    """Programs go through the planes in order, but not through each plane."""
    return not INTERPRETED and programs_per_plane <= _AHEAD.value


@triton.jit
def prefetch_ahead(x: tl.tensor, elements: tl.tensor) -> None:
    """For a launch whose programs read all of `x`, in equal shares and in order."""
    share = (elements - 1) // tl.num_programs(0) + 1
    start = tl.minimum(tl.program_id(0) + _AHEAD, tl.num_programs(0)) * share.to(tl.int64)
    at = start + tl.arange(0, _PIECES) * _STRIDE
    is_wanted = at < tl.minimum(start + share, elements)
    tl.inline_asm_elementwise(_PREFETCH_IF, "=r,l,r", [x + at, is_wanted.to(tl.int32)], tl.int32, False, 1)
