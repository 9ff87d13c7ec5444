"""One Triton kernel in place of the built-in detector's six preprocessing nodes.

They transpose a uint8 NHWC image to NCHW, cast it, halve it by a linear Resize, and normalise it.
"""

import torch
import triton
import triton.language as tl

import onnxval

MEAN, STD = 0.5, 0.25
TILE = 64


@triton.jit
def tile_of_sums(image, rows, columns, TILE: tl.constexpr):
    """This program's rows, columns and offsets in the output, and the sum of the 2×2 pixels behind each."""
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    channel = tl.program_id(2)
    inside = (row < rows) & (column < columns)
    line = 2 * columns * 3
    top = image + 2 * row * line + 2 * column * 3 + channel
    sums = tl.load(top, inside, 0).to(tl.float32) + tl.load(top + 3, inside, 0).to(tl.float32)
    sums += tl.load(top + line, inside, 0).to(tl.float32) + tl.load(top + line + 3, inside, 0).to(tl.float32)
    return row, column, (channel * rows + row) * columns + column, sums


@triton.jit
def halve_and_normalise(image, planes, rows, columns, gain, shift, TILE: tl.constexpr):
    row, column, offsets, sums = tile_of_sums(image, rows, columns, TILE)
    tl.store(planes + offsets, sums * gain + shift, mask=(row < rows) & (column < columns))


def launch(kernel, image):
    rows, columns = image.shape[1] // 2, image.shape[2] // 2
    planes = torch.empty((1, 3, rows, columns), dtype=torch.float32, device=image.device)
    grid = triton.cdiv(rows, TILE), triton.cdiv(columns, TILE), 3
    # At exactly half the size, a linear Resize takes the mean of four pixels.
    kernel[grid](image, planes, rows, columns, 1 / (4 * 255 * STD), -MEAN / STD, TILE)
    return planes


@onnxval.kernel(inputs=["image"], outputs=["divide_by_std"])
def preprocess(image):
    return launch(halve_and_normalise, image)
