"""What the dense kernels share: one compilation for all sizes, broadcasting, tiling and accurate sums.

A model's first run pays for every compilation, so sizes never select a kernel. Shapes of any rank reach a kernel as
a small table of int64 on the device.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from onnxval_ops.launch import INTERPRETED, INTERPRETER_LANES, block_size, cached_on_device, cdiv, check_tensor

FLOATS = (torch.float32, torch.float16)
INF = tl.constexpr(float("inf"))


def unspecialised(function: Callable[..., None]) -> Any:
    """`triton.jit`, without a new compilation for each argument that is 1, a multiple of 16 or aligned."""
    parameters = inspect.signature(function).parameters.values()
    return triton.jit(function, do_not_specialize=[p.name for p in parameters if p.annotation is not tl.constexpr])


def check_like(x: torch.Tensor, name: str, other: torch.Tensor, shape: Sequence[int | str] | None = None) -> None:
    check_tensor(name, other, (x.dtype,), shape, device=x.device)


def checked_axis(x: torch.Tensor, axis: int) -> int:
    if not -x.ndim <= axis < x.ndim:
        raise IndexError(f"axis {axis} is outside a tensor of shape {list(x.shape)}")
    return axis % x.ndim


def expanded(name: str, tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    try:
        return tensor.expand(tuple(shape))
    except RuntimeError as error:
        raise ValueError(f"{name} of shape {list(tensor.shape)} does not broadcast to {list(shape)}") from error


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    # torch.broadcast_shapes imports sympy, which takes longer than most models do to run.
    rank = max(map(len, shapes))
    axes = zip(*([1] * (rank - len(shape)) + list(shape) for shape in shapes), strict=True)
    lengths = [set(axis) - {1} or {1} for axis in axes]
    if any(len(choices) > 1 for choices in lengths):
        raise ValueError(f"the shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
    return tuple(choices.pop() for choices in lengths)


@cached_on_device(4096)
def axis_table(axes: tuple[tuple[int, ...], ...], device: torch.device) -> torch.Tensor:
    """The number of axes, then each axis's fields."""
    return torch.tensor([len(axes), *(field for axis in axes for field in axis)], dtype=torch.int64, device=device)


def stride_table(shape: Sequence[int], strides: Sequence[Sequence[int]], device: torch.device) -> torch.Tensor:
    """For `strided_offsets`: up to three operands' strides over `shape`, with neighbouring axes merged."""
    axes: list[tuple[int, ...]] = []
    for axis in reversed([axis for axis, length in enumerate(shape) if length != 1]):
        steps = (*(operand[axis] for operand in strides), 0, 0)[:3]
        if axes and steps == tuple(step * axes[-1][0] for step in axes[-1][1:]):
            axes[-1] = (axes[-1][0] * shape[axis], *axes[-1][1:])
        else:
            axes.append((shape[axis], *steps))
    return axis_table(tuple(axes) or ((1, 0, 0, 0),), device)


@triton.jit
def load_fields(table: tl.tensor, COUNT: tl.constexpr, INDEX: tl.constexpr) -> tl.tuple:
    fields: tl.tuple = ()
    for field in tl.static_range(COUNT):
        fields += (tl.load(table + field).to(INDEX),)
    return fields


@triton.jit
def strided_offsets(table: tl.tensor, index: tl.tensor) -> tl.tuple:
    """Where the element `index` of a contiguous result lies in each of three operands."""
    axes = tl.load(table)
    fields = table + 1
    a, b, c = index * 0, index * 0, index * 0
    while axes > 1:
        length, a_step, b_step, c_step = load_fields(fields, 4, index.dtype)
        outer = index // length
        position = index - outer * length
        a, b, c = a + position * a_step, b + position * b_step, c + position * c_step
        index = outer
        fields += 4
        axes -= 1
    a_step, b_step, c_step = load_fields(fields + 1, 3, index.dtype)
    return a + index * a_step, b + index * b_step, c + index * c_step


def tile(rows: int, columns: int, on_gpu: tuple[int, int]) -> tuple[int, int]:
    """The rows and columns of one program: fixed on a GPU, as wide as is useful in the interpreter."""
    if not INTERPRETED:
        return on_gpu
    width = block_size(columns, INTERPRETER_LANES // block_size(rows, 64))
    return block_size(rows, INTERPRETER_LANES // width), width


def row_tile(rows: int, length: int) -> tuple[int, int]:
    """The tile of a kernel that walks along rows. It depends on their length alone, and so do the bits."""
    if INTERPRETED:
        width = block_size(length, 4096)
        return block_size(rows, INTERPRETER_LANES // width), width
    return (32, 16) if length <= 64 else (1, 512)


def tile_grid(rows: int, columns: int, shape: tuple[int, int], batch: int = 1) -> tuple[int]:
    """One axis, since CUDA's other two stop at 65,535 programs."""
    return (batch * cdiv(rows, shape[0]) * cdiv(columns, shape[1]),)


@triton.jit
def lanes(block: tl.tensor, SIZE: tl.constexpr, INDEX: tl.constexpr = tl.int64) -> tl.tensor:
    return block.to(INDEX) * SIZE + tl.arange(0, SIZE)


@triton.jit
def tile_indices(
    rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, INDEX: tl.constexpr = tl.int64
) -> tl.tuple:
    """This program's batch entry, rows and columns in a `tile_grid`."""
    across = (columns - 1) // COLUMNS + 1
    down = (rows - 1) // ROWS + 1
    program = tl.program_id(0).to(INDEX)
    row, column = lanes(program // across % down, ROWS, INDEX), lanes(program % across, COLUMNS, INDEX)
    return program // across // down, row, column


@triton.jit
def add_compensated(total: tl.tensor, part: tl.tensor) -> tl.tuple:
    """Kahan's sum: the new total, and what it lost, which the caller starts the next part from."""
    result = total + part
    return result, tl.where(tl.abs(result) < INF, part - (result - total), 0.0)


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The maximum, or NaN if either is."""
    return tl.where((b > a) | (b != b), b, a)
