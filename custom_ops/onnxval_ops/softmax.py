"""Softmax and LogSoftmax along one axis of any length, with exponentials and their sum in float64."""

import torch
import triton.language as tl

from onnxval_ops.dense import FLOATS, checked_axis, unspecialised
from onnxval_ops.launch import check_tensor, output
from onnxval_ops.reduce import launch_on_rows, row_indices, row_max, row_sum


@unspecialised
def _softmax(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    LOG: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, ends = row_indices(rows, length, ROWS)
    starts = x_ptr + row * length
    peak = row_max(starts, ends, length, 1.0, COLUMNS)
    log_total = tl.log(row_sum(starts, ends, length, peak, "exp", COLUMNS))
    done = tl.full((), 0, tl.int64)
    while done < length:
        column = done + tl.arange(0, COLUMNS)[None, :]
        y = tl.load(starts + column, column < ends).to(tl.float64) - peak - log_total
        if not LOG:
            y = tl.exp(y)
        tl.store(y_ptr + row * length + column, y.to(tl.float32), column < ends)
        done += COLUMNS


def softmax(x: torch.Tensor, axis: int = -1, *, log: bool = False) -> torch.Tensor:
    """A row that holds NaN or +inf, or only −inf, gives NaN."""
    check_tensor("x", x, FLOATS)
    rows = x.movedim(checked_axis(x, axis), -1)
    y = output(None, rows.shape, x.dtype, x)
    launch_on_rows(_softmax, rows, x.ndim - 1, y, LOG=bool(log))
    return y.movedim(-1, axis).contiguous()
