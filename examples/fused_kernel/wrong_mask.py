"""The same kernel with a wrong mask."""

import triton
import triton.language as tl
from preprocess_kernel import launch, tile_of_sums

import onnxval


@triton.jit
def halve_and_normalise(image, planes, rows, columns, gain, shift, TILE: tl.constexpr):
    row, column, offsets, sums = tile_of_sums(image, rows, columns, TILE)
    # The mistake: `<=` stores one row too many.
    tl.store(planes + offsets, sums * gain + shift, mask=(row <= rows) & (column < columns))


@onnxval.kernel(inputs=["image"], outputs=["divide_by_std"])
def preprocess(image):
    return launch(halve_and_normalise, image)
