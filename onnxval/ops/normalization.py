"""Normalisation. Variances take two passes, so that a large mean does not cancel them.

The allowances follow the cancellation in x - mean.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from onnxval.numerics.float16 import SMALLEST
from onnxval.ops.core.call import Call, sensitivity, total
from onnxval.ops.core.cutting import PER_CHANNEL
from onnxval.ops.core.element_types import require, tensors_only, widen
from onnxval.ops.core.estimates import Estimate
from onnxval.ops.core.geometry import along, pad_ends, positive_axis
from onnxval.ops.core.record import Op, Trait, Triton
from onnxval.ops.core.sums import LANES, SHORT_SUM, random_units, sum_error, sum_over

# The float32 nearest to 1e-5, 0.9 and 1e-4.
EPSILON = 9.999999747378752e-06
_MOMENTUM = 0.8999999761581421
_LRN_ALPHA = 9.999999747378752e-05
# A variance taken as E[x²] - mean² is accepted while the mean is within this many standard deviations.
_ONE_PASS_RANGE = 16


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance, with the axes kept."""
    mean = x.mean(list(axes), keepdim=True)
    return mean, (x - mean).square_().mean(list(axes), keepdim=True)


def _standardised(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    mean, variance = moments(x, axes)
    return (x - mean).div_((variance + epsilon).sqrt())


def _trailing_axes(x: Tensor, axis: int) -> list[int]:
    return list(range(positive_axis(axis, x.ndim), x.ndim))


def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = EPSILON,
    momentum: float = _MOMENTUM,
    spatial: int = 1,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    running = []
    if training_mode:
        measured = [moment.reshape(-1) for moment in moments(x, [0, *range(2, x.ndim)])]
        running = [old * momentum + new * (1 - momentum) for old, new in zip((mean, variance), measured, strict=True)]
        mean, variance = measured
    gain, bias, mean = (
        along(values, min(1, x.ndim - 1), x.ndim) if spatial else values
        for values in (scale / (variance + epsilon).sqrt(), bias, mean)
    )
    return (x - mean).mul_(gain).add_(bias).to(x.dtype), *running


def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = EPSILON) -> Tensor:
    require(x.ndim > 2, "InstanceNormalization with no spatial axis")
    return _standardised(x, range(2, x.ndim), epsilon).mul_(along(scale, 1, x.ndim)).add_(along(bias, 1, x.ndim))


def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = EPSILON,
    stash_type: int = 1,
    opset: int = 21,
) -> Tensor:
    if opset < 21:  # one scale and bias for each group
        scale, bias = (values.repeat_interleave(x.shape[1] // num_groups) for values in (scale, bias))
    y = _standardised(x.unflatten(1, (num_groups, -1)), range(2, x.ndim + 1), epsilon).flatten(1, 2)
    return y * along(scale, 1, x.ndim) + along(bias, 1, x.ndim)


def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = EPSILON,
    stash_type: int = 1,
    native: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    require(stash_type == 1, f"stash_type={stash_type}")
    wide = widen(x)
    mean, variance = moments(wide, _trailing_axes(x, axis))
    deviation = (variance + epsilon).sqrt()
    y = (wide - mean).div_(deviation) * scale
    stash = torch.float32 if native else wide.dtype
    return (y if bias is None else y + bias).to(x.dtype), mean.to(stash), deviation.reciprocal().to(stash)


def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = EPSILON, stash_type: int = 1
) -> Tensor:
    wide = widen(x)
    root_mean_square = (wide.square().mean(_trailing_axes(x, axis), keepdim=True) + epsilon).sqrt()
    return (wide / root_mean_square * scale).to(scale.dtype)


def mean_variance_normalization(x: Tensor, *, axes: Sequence[int] = (0, 2, 3)) -> Tensor:
    require(axes, "MeanVarianceNormalization with an empty list of axes")
    mean, variance = moments(x, axes)
    return (x - mean) / (variance.sqrt() + 1e-9)


def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    require(p in (1, 2), f"p={p}")
    norm = x.abs().sum(axis, keepdim=True) if p == 1 else x.square().sum(axis, keepdim=True).sqrt()
    return torch.where(norm == 0, 0, x / norm)


def lrn(x: Tensor, *, size: int, alpha: float = _LRN_ALPHA, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    squares = pad_ends(x.square().movedim(1, -1), [(size - 1) // 2], [size // 2])
    return x / (bias + alpha / size * squares.unfold(-1, size, 1).sum(-1).movedim(-1, 1)) ** beta


class Standardised:
    """The allowances of the mean, of 1/sqrt(variance + epsilon), and of z = (x - mean) times that."""

    def __init__(
        self,
        call: Call,
        x: Tensor,
        carried: Tensor | None,
        axes: Sequence[int],
        centred: bool = True,
        lanes: Sequence[int] = LANES,
    ):
        count = math.prod(x.shape[axis] for axis in axes)

        def average(terms: Tensor) -> Tensor:
            return sum_over(terms, axes) / count

        mean = average(x.double()).to(x.dtype) if centred else x.new_zeros(())
        self.mean_error = mean.abs() * call.units(6, 2)
        if centred:
            self.mean_error += sum_error(call, x, axes, lanes) / count + (0 if carried is None else average(carried))
        deviation = (x - mean).abs_()
        squares = deviation.square()
        variance = average(squares)
        # This one is defined with one pass, and has no epsilon.
        is_bare = call.node.op_type == "MeanVarianceNormalization"
        cancelled = mean.abs() * (mean.abs() if is_bare else mean.abs().minimum(_ONE_PASS_RANGE * variance.sqrt()))
        variance_error = sum_error(call, squares, axes, lanes) / count + self.mean_error.square()
        variance_error += cancelled * call.units(3 * random_units(min(count, SHORT_SUM))) + variance * call.units(4, 2)
        if carried is not None:
            variance_error += average(carried * (2 * deviation + carried))
        variance += call.attributes.get("epsilon", 0 if is_bare else 1e-5)
        inverse = variance.rsqrt()
        share = (1 - variance_error / variance).clamp_min_(0).rsqrt_() - 1 + call.units(12, 6)
        self.inverse_error = inverse * share
        self.error = deviation.mul_(self.inverse_error).add_(self.mean_error * (inverse + self.inverse_error))
        if carried is not None:
            self.error += carried * (inverse + self.inverse_error)


def _scaled(call: Call, value: Tensor, error: Tensor, shape: Sequence[int] | None = None) -> Estimate:
    """The allowance of z * scale + bias, where those two are the inputs 1 and 2, seen in `shape`."""
    scale, *bias = (item.held.abs().reshape(shape or item.held.shape) for item in call.given[1:])
    own = error * scale + sum(bias) * call.units(4, 1)
    spread = total([own.reshape(value.shape), sensitivity(call, value, (1, 2))])
    return call.result(value, spread, call.units(4), nan_is_open=True)


def _layer_allowance(call: Call) -> list[Estimate]:
    call = replace(call, stashes=True)
    x, centred = call[0], call.node.op_type == "LayerNormalization"
    axes = range(call.attributes.get("axis", -1) % x.held.ndim, x.held.ndim)
    value, *statistics = call.run(call.values)
    z = Standardised(call, x.held, x.allowance, axes, centred)
    errors = [z.mean_error, z.inverse_error] if centred else [z.inverse_error]
    stash_type = ir.DataType(call.attributes.get("stash_type", 1))
    return [
        _scaled(call, value, z.error),
        *(
            call.result(statistic, error, 2.0**-22, dtype=stash_type, nan_is_open=True)
            for statistic, error in zip(statistics, errors, strict=False)
        ),
    ]


def _group_allowance(call: Call, lanes: Sequence[int] = LANES) -> Estimate:
    x = call[0]
    batch, channels = x.held.shape[:2]
    require(x.held.numel(), "an empty normalisation")
    grouped = batch, call.attributes.get("num_groups", channels), -1
    z = Standardised(
        call, x.held.reshape(grouped), None if x.is_exact else x.bound().reshape(grouped), [2], lanes=lanes
    )
    error = z.error.reshape(batch, call[1].held.numel(), -1)
    return _scaled(call, call.run(call.values)[0], error, (-1, 1))


def _instance_allowance(call: Call) -> Estimate:
    """No kernel adds up a whole plane serially here, and allowing for one would hide faults in large planes."""
    return _group_allowance(call, lanes=(8,))


def _mean_variance_allowance(call: Call) -> Estimate:
    x = call[0]
    z = Standardised(call, x.held, x.allowance, sorted(a % x.held.ndim for a in call.attributes.get("axes", (0, 2, 3))))
    value = call.run(call.values)[0]
    # The operator's formula has no epsilon, and its function body has one.
    epsilon = value.abs() * 1e-9 / moments(x.value, call.attributes.get("axes", (0, 2, 3)))[1].sqrt()
    return call.result(value, z.error + epsilon, call.units(4), nan_is_open=True)


def _batch_allowance(call: Call) -> Estimate:
    """Kernels compute x * k + (bias - mean * k), so x and the mean each bring their own rounding."""
    require(not call.attributes.get("training_mode"), "BatchNormalization in training mode")
    x = call[0]
    shape = (-1, *[1] * (x.held.ndim - 2)) if call[1].held.ndim == 1 else call[1].held.shape
    scale, bias, mean, variance = (item.held.reshape(shape) for item in call.given[1:])
    gain, share = scale.abs() * (variance + call.attributes.get("epsilon", 1e-5)).rsqrt(), call.units(12, 4)
    own = x.held.abs().add_(mean.abs()).mul_(share).add_(x.bound()).mul_(gain).add_(bias.abs() * share)
    if x.folding_error is not None:
        # ONNX Runtime folds it into the convolution in float16, where the gain and the variance may be subnormal too.
        terms = x.bound() / call.units(0, 3) + mean.abs()
        off_by = SMALLEST / 2 * (1 + gain / (variance + call.attributes.get("epsilon", 1e-5)))
        own += x.folding_error() + terms * off_by
    value = call.run(call.values)[0]
    return call.result(value, total([own, sensitivity(call, value, range(1, 5))]), folding_error=x.folding_error)


def _lp_allowance(call: Call) -> Estimate:
    x, order = call[0], call.attributes.get("p", 2)
    axes = [call.attributes.get("axis", -1) % x.held.ndim]
    value, terms = call.run(call.values)[0], x.held.abs() ** order
    powers = sum_over(terms, axes)
    spread = value.abs() * (sum_error(call, terms, axes) / powers).nan_to_num_(0)
    if not x.is_exact:
        reach = torch.linalg.vector_norm(x.bound(), order, axes, keepdim=True)
        spread += (x.bound() + value.abs() * reach) / (powers ** (1 / order) - reach).clamp_min_(0)
    return call.result(value, spread, call.units(12, 4), nan_is_open=True)


def _lp_departure(call: Call) -> str | None:
    x = call[0].held
    sums = (x.abs() ** call.attributes.get("p", 2)).sum(call.attributes.get("axis", -1), keepdim=True)
    is_lost = (sums.isinf() | (sums < torch.finfo(x.dtype).tiny)) & (x != 0)
    return "ONNX Runtime's LpNormalization lets its sum of powers overflow or underflow." if is_lost.any() else None


def _lrn_allowance(call: Call) -> Estimate:
    """A kernel may slide one running sum along the channels, which keeps the roundings, and NaNs, of all of them."""
    require(call.is_exact, "an allowance through LRN")
    x, options = call[0].held, {"alpha": 1e-4, "beta": 0.75, "bias": 1.0} | call.attributes
    value = call.run(call.values)[0]
    largest = x.square().amax(1, keepdim=True) * options["alpha"] + options["bias"]
    base = (x / value).nan_to_num_(1).pow_(1 / options["beta"])
    spread = value.abs() * (largest / base) * (options["beta"] * call.units(2 * random_units(2 * x.shape[1]), 2))
    return call.result(value, spread, call.units(32, 2), nan_is_open=True)


def _layer_in_triton(*inputs: Tensor, stash_type: int = 1, **attributes: Any) -> tuple[Tensor, Tensor, Tensor]:
    from onnxval_ops.layer_norm import layer_norm

    require(stash_type == 1, f"stash_type={stash_type}")
    require(all(x.dtype == inputs[0].dtype for x in inputs), "weights of another type than the input")
    return layer_norm(*inputs, **attributes)


def _batch_in_triton(
    *inputs: Tensor, epsilon: float = 1e-5, momentum: float = 0.9, spatial: int = 1, training_mode: int = 0
) -> Tensor:
    from onnxval_ops.batch_norm import batch_norm

    require(spatial and not training_mode, "BatchNormalization in training, or with statistics for each pixel")
    return batch_norm(*inputs, epsilon=epsilon)


OPS = [
    Op(
        "BatchNormalization",
        batch_normalization,
        since=7,
        allowance=_batch_allowance,
        triton=Triton(_batch_in_triton),
        axes=PER_CHANNEL,
        traits=Trait.FOLDS_INTO_WEIGHTS,
    ),
    Op(
        "InstanceNormalization",
        instance_normalization,
        allowance=_instance_allowance,
        triton=Triton("instance_norm.instance_norm", always=True),
        axes=PER_CHANNEL,
    ),
    Op(
        "GroupNormalization",
        group_normalization,
        since=18,
        allowance=lambda call: _group_allowance(replace(call, stashes=True)),
        axes=PER_CHANNEL,
    ),
    # ONNX Runtime had it before opset 17.
    Op(
        "LayerNormalization",
        layer_normalization,
        types=tensors_only,
        allowance=_layer_allowance,
        triton=Triton(_layer_in_triton),
    ),
    Op("RMSNormalization", rms_normalization, since=23, types=tensors_only, allowance=_layer_allowance),
    Op("MeanVarianceNormalization", mean_variance_normalization, since=9, allowance=_mean_variance_allowance),
    Op("LpNormalization", lp_normalization, allowance=_lp_allowance, departure=_lp_departure),
    Op("LRN", lrn, allowance=_lrn_allowance),
]
