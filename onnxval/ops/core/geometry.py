"""Resolving the attributes that several operators share: axes, and the windows of convolution and pooling."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxval.ops.core.element_types import require


def ints(values: Any) -> list[int]:
    """A list of integers from an attribute or from an input, as opsets differ in which it is. None gives []."""
    if isinstance(values, Tensor):
        values = values.reshape(-1).tolist()
    return [int(value) for value in values or ()]


def positive_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank


def positive_axes(axes: Any, rank: int) -> list[int]:
    return [positive_axis(axis, rank) for axis in ints(axes)]


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """The vector shaped to broadcast along one axis of a tensor of this rank."""
    return vector.reshape([-1 if index == axis % rank else 1 for index in range(rank)])


def folded_indices(indices: Tensor, length: int, mode: str) -> Tensor:
    """Bring indices inside an axis by `edge`, `wrap`, `reflect` (about the last element) or `symmetric` (beyond it)."""
    if mode == "edge" or length == 1:
        return indices.clamp(0, length - 1)
    if mode == "wrap":
        return indices % length
    period = 2 * length - 2 * (mode == "reflect")
    indices = indices % period
    return torch.where(indices < length, indices, period - indices - (mode == "symmetric") * 1)


def chunk_elements(x: Tensor) -> int:
    """The size of temporaries: within the last cache on a CPU, and large enough to fill a GPU."""
    return 1 << (25 if x.is_cuda else 20)


def pad_ends(x: Tensor, begin: Sequence[int], end: Sequence[int], value: Any = 0) -> Tensor:
    """Pad the last axes with a constant; a negative amount crops."""
    amounts = [amount for pair in zip(begin[::-1], end[::-1], strict=True) for amount in pair]
    if not any(amounts):
        return x
    if not isinstance(value, int) or abs(value) <= 2**53:
        return F.pad(x, amounts, value=value)
    # F.pad passes its value through a float64.
    return F.pad(x, amounts).masked_fill(F.pad(torch.zeros_like(x, dtype=torch.bool), amounts, value=True), value)


@dataclass(frozen=True)
class Window:
    """A sliding window, one entry for each spatial axis. `begin` and `end` are the padding."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    begin: tuple[int, ...]
    end: tuple[int, ...]
    output: tuple[int, ...]

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True))

    @property
    def explicit(self) -> dict[str, Any]:
        """As the attributes of a Triton launcher, which takes no auto_pad or output_shape."""
        return {"strides": self.strides, "dilations": self.dilations, "pads": self.begin + self.end}

    def reach(self, counts: Sequence[int]) -> list[int]:
        """How far this many positions of the window extend."""
        return [(n - 1) * stride + span for n, stride, span in zip(counts, self.strides, self.spans, strict=True)]

    def pad(self, x: Tensor, value: Any = 0) -> Tensor:
        """Pad so that every position lies inside, those that ceil_mode adds included."""
        lengths = zip(self.reach(self.output), x.shape[-len(self.kernel) :], self.begin, strict=True)
        return pad_ends(x, self.begin, [max(reach - length - begin, 0) for reach, length, begin in lengths], value)

    def tap(self, axis: int, offset: int, count: int) -> slice:
        """The elements of a padded axis that one kernel offset meets in `count` positions."""
        start = offset * self.dilations[axis]
        return slice(start, start + count * self.strides[axis], self.strides[axis])

    def taps(self, counts: Sequence[int]) -> Iterator[tuple[Any, ...]]:
        """For each kernel element, in row-major order, the index of what it meets in a padded tensor."""
        for offsets in itertools.product(*map(range, self.kernel)):
            yield (..., *map(self.tap, range(len(counts)), offsets, counts))


def _unpadded(
    kernel: Sequence[int], strides: Any, dilations: Any, auto_pad: str, pads: Any
) -> tuple[Window, list[int]]:
    require(auto_pad in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), f"auto_pad={auto_pad}")
    ones = (1,) * len(kernel)
    explicit = list(pads) if pads and auto_pad != "VALID" else [0] * 2 * len(kernel)
    return Window(tuple(kernel), tuple(strides or ones), tuple(dilations or ones), (), (), ()), explicit


def window(
    lengths: Sequence[int],
    kernel_shape: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    ceil_mode: int = 0,
) -> Window:
    """The window of a Conv or pooling node over these spatial lengths."""
    base, explicit = _unpadded(kernel_shape, strides, dilations, auto_pad, pads)
    axes = []
    for axis, (length, stride, span) in enumerate(zip(lengths, base.strides, base.spans, strict=True)):
        begin, end = explicit[axis], explicit[axis + len(lengths)]
        if auto_pad.startswith("SAME"):
            total = (math.ceil(length / stride) - 1) * stride + span - length
            # Given negative padding, some implementations shift the windows and others do not.
            require(total >= -1, "SAME padding that leaves several elements over")
            total = max(total, 0)
            begin = (total + (auto_pad == "SAME_LOWER")) // 2
            end = total - begin
        count = (length + begin + end - span + (stride - 1 if ceil_mode else 0)) // stride + 1
        if ceil_mode and (count - 1) * stride >= length + begin:
            count -= 1  # a window may not start in the padding at the end
        require(count > 0, "a window that is larger than its padded input")
        axes.append((begin, end, count))
    return Window(base.kernel, base.strides, base.dilations, *zip(*axes, strict=True))


def transposed_window(
    lengths: Sequence[int],
    kernel_shape: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
) -> Window:
    """The window of a ConvTranspose. `begin` and `end` are cut from its full reach; a negative one adds zeros."""
    base, explicit = _unpadded(kernel_shape, strides, dilations, auto_pad, pads)
    axes = []
    for axis, reach in enumerate(base.reach(lengths)):
        full = reach + (output_padding[axis] if output_padding else 0)
        begin, count = explicit[axis], full - explicit[axis] - explicit[axis + len(lengths)]
        if output_shape or auto_pad.startswith("SAME"):
            count = output_shape[axis - len(lengths)] if output_shape else lengths[axis] * base.strides[axis]
            require(output_shape or count <= full, "SAME padding with a stride wider than the kernel")
            begin = (max(full - count, 0) + (auto_pad != "SAME_UPPER")) // 2
        axes.append((begin, reach - begin - count, count))
    return Window(base.kernel, base.strides, base.dilations, *zip(*axes, strict=True))
