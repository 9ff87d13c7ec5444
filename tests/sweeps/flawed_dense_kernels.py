"""The Triton kernels that people write first. Each is right, until `flaw` names one of its typical mistakes."""

import torch
import triton
import triton.language as tl
from torch.nn import functional


@triton.jit
def _softmax(x, y, length, FLAW: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    place, inside = tl.program_id(0) * length + column, column < length
    row = tl.load(x + place, inside, 0 if FLAW == "masked with zero" else -float("inf")).to(tl.float32)
    terms = tl.exp(row if FLAW == "no maximum subtracted" else row - tl.max(row, 0))
    tl.store(y + place, terms / tl.sum(terms, 0), column <= length if FLAW == "mask off by one" else inside)


def softmax(x, *, flaw=None, axis=-1):
    axis = -1 if flaw == "axis ignored" else axis
    rows = x.movedim(axis, -1).contiguous()
    y, length = torch.empty_like(rows), rows.shape[-1]
    block = 1024 if flaw == "one block for a row" else triton.next_power_of_2(length)
    _softmax[(rows.numel() // length,)](rows, y, length, flaw, block)
    return y.movedim(-1, axis)


@triton.jit
def _layer_norm(x, scale, bias, y, length, epsilon, FLAW: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    place, inside = tl.program_id(0) * length + column, column < length
    row = tl.load(x + place, inside, 0).to(tl.float32)
    mean = tl.sum(row, 0) / length
    centred = row - mean if FLAW == "padding in the variance" else tl.where(inside, row - mean, 0)
    variance = tl.sum(centred * centred, 0) / length
    if FLAW == "mean of squares":
        variance = tl.sum(row * row, 0) / length - mean * mean
    normalised = centred / tl.sqrt(variance + epsilon)
    tl.store(y + place, normalised * tl.load(scale + column, inside) + tl.load(bias + column, inside), inside)


def layer_norm(x, scale, bias, *, flaw=None, epsilon=1e-5):
    y, length = torch.empty_like(x), x.shape[-1]
    _layer_norm[(x.numel() // length,)](x, scale, bias, y, length, epsilon, flaw, triton.next_power_of_2(length))
    return y


@triton.jit
def _matmul(a, b, y, m, k, n, FLAW: tl.constexpr, STEPS: tl.constexpr, TILE: tl.constexpr):
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for step in tl.static_range(STEPS):
        inner = step * TILE + tl.arange(0, TILE)
        end = STEPS * TILE if FLAW == "no mask on the inner axis" else k
        left = tl.load(a + row * k + inner[None, :], (row < m) & (inner[None, :] < end), 0)
        right = tl.load(b + inner[:, None] * n + column, (inner[:, None] < end) & (column < n), 0)
        total += tl.dot(left, right, input_precision="ieee")
        if FLAW == "sums in the tensor's type":
            total = total.to(left.dtype).to(tl.float32)
    tl.store(y + row * n + column, total, column < n if FLAW == "no mask on the rows" else (row < m) & (column < n))


def matmul(a, b, *, flaw=None):
    (m, k), n = a.shape, b.shape[1]
    y = a.new_empty(m, n)
    columns = n // 64 if flaw == "grid rounded down" else triton.cdiv(n, 64)
    _matmul[triton.cdiv(m, 64), columns](a, b, y, m, k, n, flaw, triton.cdiv(k, 64), 64)
    return y


def add(a, b, *, flaw=None):
    if flaw == "broadcast by remainder":
        return a + b.flatten()[torch.arange(a.numel()) % b.numel()].view(a.shape)
    return a + b


def tanh(x, *, flaw=None):
    return ((2 * x).exp() - 1) / ((2 * x).exp() + 1) if flaw == "exponentials overflow" else x.tanh()


def where(condition, a, b, *, flaw=None):
    return condition * a + ~condition * b if flaw == "blended" else torch.where(condition, a, b)


def reduce_max(x, axes, *, flaw=None):
    return functional.pad(x, (0, flaw == "masked with zero")).amax(axes.tolist(), keepdim=True)


def conv(x, w, bias, *, flaw=None, pads, kernel_shape):
    top, left, bottom, right = pads
    ends = (top, left, bottom, right) if flaw == "pads in torch's order" else (left, right, top, bottom)
    return functional.conv2d(functional.pad(x, ends).double(), w.double(), bias.double()).to(x.dtype)
