"""The sums of products behind MatMul and Conv, in IEEE float32, never TF32.

Products are summed in short runs, and the runs by Kahan's method, so the error does not grow with the inner length.
Where a result has too few tiles to fill a GPU, programs share each sum in parts, which a second launch adds in order.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from onnxval_ops.dense import add_compensated, lanes, tile, tile_grid, unspecialised
from onnxval_ops.launch import EXACT, INTERPRETED, block_size, cdiv, index_type, span

TILE = (32, 64)
RUN = 16
OPTIONS: dict[str, Any] = {"num_warps": 4, "maxnreg": 128}
# Sums are split until there are about so many programs, into parts of at least so many runs.
PROGRAMS = 256
FEWEST_RUNS = 8 if INTERPRETED else 4
MOST_PARTS = 32


class Division(NamedTuple):
    """How programs share one matrix product. The batch has no say in it, and so none in the bits."""

    tile: tuple[int, int]
    run: int  # products in a run
    parts: int
    part: int  # runs in a part


def divide(rows: int, columns: int, inner: int, taps: int = 1, groups: int = 1) -> Division:
    """For sums of `inner` products at each of `taps`."""
    block, run = tile(rows, columns, TILE), block_size(inner, 64) if INTERPRETED else RUN
    runs, (tiles,) = taps * cdiv(inner, run), tile_grid(rows, columns, block, groups)
    part = max(cdiv(runs, min(cdiv(PROGRAMS, tiles), MOST_PARTS)), FEWEST_RUNS)
    return Division(block, run, max(cdiv(runs, part), 1), part)


@triton.jit
def add_product(total: tl.tensor, lost: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tuple:
    return add_compensated(total, tl.dot(a.to(tl.float32), b.to(tl.float32), lost, input_precision="ieee"))


@unspecialised
def _add_parts(
    parts_ptr: tl.tensor,
    c_ptr: tl.tensor,
    y_ptr: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    c_row: tl.tensor,
    c_column: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    INDEX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = lanes(tl.program_id(0), BLOCK, INDEX)
    live = index < count
    c_at = index // columns % rows * c_row + index % columns * c_column
    c = tl.load(c_ptr + c_at, live & (beta != 0), 0.0).to(tl.float32)
    total = tl.full((BLOCK,), 0, tl.float64)
    part = tl.full((), 0, INDEX)
    while part < parts:
        for _ in tl.static_range(8):  # so that the loads are in flight together
            at = part * count + index
            total += tl.load(parts_ptr + at, live & (at < parts * tl.cast(count, INDEX)), 0.0).to(tl.float64)
            part += 1
    tl.store(y_ptr + index, total.to(tl.float32) * alpha + c * beta, live)


def new_parts(y: torch.Tensor, division: Division) -> torch.Tensor:
    """Where the programs write: y itself, if no sum is split."""
    return y if division.parts == 1 else y.new_empty((division.parts, *y.shape), dtype=torch.float32)


def add_parts(parts: torch.Tensor, y: torch.Tensor, c: torch.Tensor, alpha: float = 1.0, beta: float = 1.0) -> None:
    """y = alpha·Σparts + beta·c, where y is a batch of matrices that c's last two axes span."""
    block = tile(1, y.numel(), (1, 256))
    sizes = len(parts), y.numel(), *c.shape[-2:], *c.stride()[-2:]
    index = index_type(parts.numel() + 8 * y.numel(), span(c))
    _add_parts[tile_grid(1, y.numel(), block)](parts, c, y, *sizes, alpha, beta, index, block[1], **EXACT)
