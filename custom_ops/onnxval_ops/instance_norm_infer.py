"""InstanceNormInfer: instance normalisation with given statistics.

    y = (x − mean)·(gamma/sqrt(variance + epsilon)) + beta,   or without gamma and beta
    y = (x − mean)/sqrt(variance + epsilon)

Every step is rounded to float32, and y once more to the type of x: the same bits as the ONNX expansion.
"""

import math

import torch
import triton
import triton.language as tl

from onnxval_ops.launch import EXACT, INTERPRETED, INTERPRETER_LANES, block_size, cdiv, check_tensor, launching, output

_FLOATS = (torch.float32, torch.float16)
_LANES = INTERPRETER_LANES if INTERPRETED else 2048


@triton.jit
def _normalise(
    x: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    y: tl.tensor,
    mean_out: tl.tensor,
    variance_out: tl.tensor,
    planes: tl.tensor,
    channels: tl.tensor,
    length: tl.tensor,
    chunks: tl.tensor,
    epsilon: tl.tensor,
    PLANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    plane = (program // chunks).to(tl.int64) * PLANES + tl.arange(0, PLANES)[:, None]
    position = (program % chunks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    live = plane < planes
    centre = tl.load(mean + plane, live)
    spread = tl.load(variance + plane, live)
    if program % chunks == 0:
        tl.store(mean_out + plane, centre, live)
        tl.store(variance_out + plane, spread, live)

    deviation = tl.sqrt_rn(spread.to(tl.float32) + tl.cast(epsilon, tl.float32))
    mask = live & (position < length)
    centred = tl.load(x + plane * length + position, mask).to(tl.float32) - centre.to(tl.float32)
    if gamma is None:
        result = tl.div_rn(centred, deviation)
    else:
        gain = tl.div_rn(tl.load(gamma + plane % channels, live).to(tl.float32), deviation)
        result = centred * gain + tl.load(beta + plane % channels, live).to(tl.float32)
    tl.store(y + plane * length + position, result.to(y.dtype.element_ty), mask)


def instance_norm_infer(
    x: torch.Tensor,
    mean: torch.Tensor,
    variance: torch.Tensor,
    gamma: torch.Tensor | None = None,
    beta: torch.Tensor | None = None,
    *,
    epsilon: float = 1e-5,
    out: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return y and copies of mean and variance. x is [N, C, ...], the statistics [N, C], gamma and beta [C]."""
    check_tensor("x", x, _FLOATS)
    if x.ndim < 2:
        raise ValueError(f"x must have shape [N, C, ...], not {list(x.shape)}")
    if (gamma is None) != (beta is None):
        raise ValueError("give gamma and beta together, or neither")
    check_tensor("mean", mean, _FLOATS, x.shape[:2], device=x.device)
    check_tensor("variance", variance, _FLOATS, x.shape[:2], device=x.device)
    if gamma is not None and beta is not None:
        check_tensor("gamma", gamma, _FLOATS, x.shape[1:2], device=x.device)
        check_tensor("beta", beta, _FLOATS, x.shape[1:2], device=x.device)
    inputs = (x, mean, variance, gamma, beta)
    results = (output(out, x.shape, x.dtype, *inputs), mean.new_empty(mean.shape), variance.new_empty(mean.shape))

    planes, length = mean.numel(), math.prod(x.shape[2:])
    if planes:
        block = block_size(length, _LANES)
        planes_each = block_size(planes, _LANES // block)
        # Empty planes still have statistics to copy.
        chunks = max(cdiv(length, block), 1)
        with launching(x):
            _normalise[(cdiv(planes, planes_each) * chunks,)](
                *(None if tensor is None else tensor.contiguous() for tensor in inputs),
                *results,
                planes,
                x.shape[1],
                length,
                chunks,
                float(epsilon),
                PLANES=planes_each,
                BLOCK=block,
                **EXACT,
            )
    return results
