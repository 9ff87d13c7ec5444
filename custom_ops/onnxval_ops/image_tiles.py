"""How the kernels that write images divide them among programs.

A tile is a flat vector of lanes, and its kernel does not specialise on the alignment of `out`. Otherwise Triton gives
the gathers and the stores different layouts, and converts between them through shared memory.
"""

import functools
from collections.abc import Sequence

import triton
import triton.language as tl

from onnxval_ops.launch import INTERPRETED, INTERPRETER_LANES, block_size, cdiv

# float32 holds every pixel coordinate up to here.
LONGEST_SIDE = 1 << 24


def check_sides(name: str, sides: Sequence[int], shortest: int) -> tuple[int, int]:
    whole = tuple(map(int, sides))
    if len(whole) != 2 or whole != tuple(sides) or min(whole) < shortest or max(whole) > LONGEST_SIDE:
        raise ValueError(f"{name} must be (height, width), each from {shortest} to {LONGEST_SIDE}, not {tuple(sides)}")
    return whole


@functools.lru_cache
def plan_tiles(count: int, height: int, width: int, gpu_tile: tuple[int, int]) -> tuple[tuple[int], dict[str, int]]:
    """The grid, and the tile's extents as kernel arguments. A narrow image gets a taller tile."""
    if INTERPRETED:
        columns = block_size(width, INTERPRETER_LANES)
        rows = block_size(height, INTERPRETER_LANES // columns)
        images = block_size(count, INTERPRETER_LANES // (rows * columns))
    else:
        columns = block_size(width, gpu_tile[1])
        rows, images = gpu_tile[0] * gpu_tile[1] // columns, 1
    grid = (cdiv(count, images) * cdiv(height, rows) * cdiv(width, columns),)
    return grid, {"IMAGES": images, "ROWS": rows, "COLUMNS": columns}


@triton.jit
def tile_pixels(
    count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    IMAGES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tuple:
    """The image, y and x of each lane, and whether that pixel exists. The image always does."""
    across = (width + COLUMNS - 1) // COLUMNS
    down = (height + ROWS - 1) // ROWS
    program = tl.program_id(0)
    if WIDE:
        program = program.to(tl.int64)
    lane = tl.arange(0, IMAGES * ROWS * COLUMNS)
    x = program % across * COLUMNS + lane % COLUMNS
    y = program // across % down * ROWS + lane // COLUMNS % ROWS
    live = (y < height) & (x < width)
    image = program // across // down * IMAGES
    if IMAGES > 1:
        image += lane // (ROWS * COLUMNS)
        live &= image < count
        image = tl.minimum(image, count - 1)
    return image, y, x, live
