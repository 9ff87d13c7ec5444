"""BatchNormalization for inference, in ONNX Runtime CPU's order of operations.

k = (1/sqrt(variance + epsilon))·scale; y = x·k + (bias − mean·k).
"""

import math

import torch
import triton.language as tl

from onnxval_ops.dense import FLOATS, lanes, tile, tile_grid, unspecialised
from onnxval_ops.launch import EXACT, check_tensor, index_type, launching, output


@unspecialised
def _batch_norm(
    x_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    variance_ptr: tl.tensor,
    y_ptr: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    pixels: tl.tensor,
    epsilon: tl.tensor,
    INDEX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = lanes(tl.program_id(0), BLOCK, INDEX)
    channel = index // pixels % channels
    deviation = tl.sqrt_rn(tl.load(variance_ptr + channel).to(tl.float32) + epsilon)
    gain = tl.div_rn(1.0, deviation) * tl.load(scale_ptr + channel).to(tl.float32)
    shift = tl.load(bias_ptr + channel).to(tl.float32) - tl.load(mean_ptr + channel).to(tl.float32) * gain
    x = tl.load(x_ptr + index, index < count).to(tl.float32)
    tl.store(y_ptr + index, x * gain + shift, index < count)


def batch_norm(
    x: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor,
    mean: torch.Tensor,
    variance: torch.Tensor,
    *,
    epsilon: float = 1e-5,
) -> torch.Tensor:
    """x is [N, C, ...], or [N] for one channel; the other four are [C]."""
    check_tensor("x", x, FLOATS)
    channels = x.shape[1] if x.ndim > 1 else 1
    per_channel = {"scale": scale, "bias": bias, "mean": mean, "variance": variance}
    for name, tensor in per_channel.items():
        check_tensor(name, tensor, FLOATS, (channels,), device=x.device)
    y = output(None, x.shape, x.dtype, x)
    if count := y.numel():
        block = tile(1, count, (1, 512))
        inputs = [tensor.contiguous() for tensor in (x, *per_channel.values())]
        with launching(y):
            _batch_norm[tile_grid(1, count, block)](
                *inputs,
                y,
                count,
                channels,
                math.prod(x.shape[2:]),
                float(epsilon),
                index_type(count),
                block[1],
                **EXACT,
            )
    return y
