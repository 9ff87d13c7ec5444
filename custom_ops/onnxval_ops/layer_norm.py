"""LayerNormalization: (x − mean)·(1/sqrt(variance + epsilon))·scale + bias.

The statistics take two passes in float64, and x is centred in float64, so a large mean does not cancel.
"""

import math

import torch
import triton.language as tl

from onnxval_ops.dense import FLOATS, check_like, checked_axis, expanded, unspecialised
from onnxval_ops.launch import check_tensor, output
from onnxval_ops.reduce import launch_on_rows, row_indices, row_sum


@unspecialised
def _layer_norm(
    x_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    scale_row: tl.tensor,
    scale_column: tl.tensor,
    bias_row: tl.tensor,
    bias_column: tl.tensor,
    epsilon: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, ends = row_indices(rows, length, ROWS)
    starts = x_ptr + row * length
    mean = row_sum(starts, ends, length, 0.0, "x", COLUMNS) / length.to(tl.float64)
    variance = row_sum(starts, ends, length, mean, "square", COLUMNS) / length.to(tl.float64)
    inverse = (1 / tl.sqrt(variance + epsilon)).to(tl.float32)
    tl.store(mean_ptr + row, mean, row < rows)
    tl.store(inverse_ptr + row, inverse, row < rows)
    done = tl.full((), 0, tl.int64)
    while done < length:
        column = done + tl.arange(0, COLUMNS)[None, :]
        live = column < ends
        centred = (tl.load(starts + column, live).to(tl.float64) - mean).to(tl.float32)
        scale = tl.load(scale_ptr + row * scale_row + column * scale_column, live).to(tl.float32)
        bias = tl.load(bias_ptr + row * bias_row + column * bias_column, live).to(tl.float32)
        tl.store(y_ptr + row * length + column, centred * inverse * scale + bias, live)
        done += COLUMNS


def layer_norm(
    x: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Normalise over the axes from `axis` on. Returns y, and the float32 mean and inverse standard deviation."""
    check_tensor("x", x, FLOATS)
    axis = checked_axis(x, axis)
    scale = _as_rows(x, "scale", scale, axis)
    bias = _as_rows(x, "bias", x.new_zeros(()) if bias is None else bias, axis)
    y = output(None, x.shape, x.dtype, x)
    mean, inverse = (output(None, (*x.shape[:axis], *[1] * (x.ndim - axis)), torch.float32, x) for _ in range(2))
    launch_on_rows(_layer_norm, x, axis, scale, bias, y, mean, inverse, *scale.stride(), *bias.stride(), float(epsilon))
    return y, mean, inverse


def _as_rows(x: torch.Tensor, name: str, weights: torch.Tensor, axis: int) -> torch.Tensor:
    """The weights broadcast to x's rows: a view when all rows share them."""
    check_like(x, name, weights)
    return expanded(name, weights, x.shape).reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
