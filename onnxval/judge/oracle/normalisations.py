"""Normalisations and Softmax. Their allowances follow the cancellation in x - mean."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir
import torch

from onnxval.interpreter.element_types import require
from onnxval.interpreter.geometry import softmax_layout
from onnxval.judge.oracle.estimates import Estimate
from onnxval.judge.oracle.rules import Call, rule, sensitivity, total
from onnxval.judge.oracle.sums import SHORT_SUM, drift_units, random_units, sum_error, sum_over

# A variance taken as E[x²] - mean² is accepted while the mean is within this many standard deviations.
_ONE_PASS_RANGE = 16
# Softmax's tail is judged absolutely. Above this floor, exponents stay under 28, each unit of which costs 4.
_SOFTMAX_FLOOR = 2.0**-40
_SOFTMAX_UNITS = 16 + 4 * 28


class Standardised:
    """The allowances of the mean, of 1/sqrt(variance + epsilon), and of z = (x - mean) times that."""

    def __init__(
        self, call: Call, x: torch.Tensor, carried: torch.Tensor | None, axes: Sequence[int], centred: bool = True
    ):
        count = math.prod(x.shape[axis] for axis in axes)

        def average(terms: torch.Tensor) -> torch.Tensor:
            return sum_over(terms, axes) / count

        mean = average(x.double()).to(x.dtype) if centred else x.new_zeros(())
        self.mean_error = mean.abs() * call.units(6, 2)
        if centred:
            self.mean_error += sum_error(call, x, axes) / count + (0 if carried is None else average(carried))
        deviation = (x - mean).abs_()
        squares = deviation.square()
        variance = average(squares)
        # This one is defined with one pass, and has no epsilon.
        is_bare = call.node.op_type == "MeanVarianceNormalization"
        cancelled = mean.abs() * (mean.abs() if is_bare else mean.abs().minimum(_ONE_PASS_RANGE * variance.sqrt()))
        variance_error = sum_error(call, squares, axes) / count + self.mean_error.square()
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


def _scaled(call: Call, value: torch.Tensor, error: torch.Tensor, shape: Sequence[int] | None = None) -> Estimate:
    """The allowance of z * scale + bias, where those two are the inputs 1 and 2, seen in `shape`."""
    scale, *bias = (item.held.abs().reshape(shape or item.held.shape) for item in call.given[1:])
    own = error * scale + sum(bias) * call.units(4, 1)
    spread = total([own.reshape(value.shape), sensitivity(call, value, (1, 2))])
    return call.result(value, spread, call.units(4), nan_is_open=True)


@rule("LayerNormalization RMSNormalization")
def layer_normalisation(call: Call) -> list[Estimate]:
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


@rule("InstanceNormalization GroupNormalization")
def group_normalisation(call: Call) -> Estimate:
    x = call[0]
    batch, channels = x.held.shape[:2]
    require(x.held.numel(), "an empty normalisation")
    grouped = batch, call.attributes.get("num_groups", channels), -1
    z = Standardised(call, x.held.reshape(grouped), None if x.is_exact else x.bound().reshape(grouped), [2])
    error = z.error.reshape(batch, call[1].held.numel(), -1)
    return _scaled(call, call.run(call.values)[0], error, (-1, 1))


@rule("MeanVarianceNormalization")
def mean_variance_normalisation(call: Call) -> Estimate:
    x = call[0]
    z = Standardised(call, x.held, x.allowance, sorted(a % x.held.ndim for a in call.attributes.get("axes", (0, 2, 3))))
    return call.result(call.run(call.values)[0], z.error, call.units(4), nan_is_open=True)


@rule("BatchNormalization")
def batch_normalisation(call: Call) -> Estimate:
    """Kernels compute x * k + (bias - mean * k), so x and the mean each bring their own rounding."""
    require(not call.attributes.get("training_mode"), "BatchNormalization in training mode")
    x = call[0]
    shape = (-1, *[1] * (x.held.ndim - 2)) if call[1].held.ndim == 1 else call[1].held.shape
    scale, bias, mean, variance = (item.held.reshape(shape) for item in call.given[1:])
    gain, share = scale.abs() * (variance + call.attributes.get("epsilon", 1e-5)).rsqrt(), call.units(12, 4)
    own = x.held.abs().add_(mean.abs()).mul_(share).add_(x.bound()).mul_(gain).add_(bias.abs() * share)
    value = call.run(call.values)[0]
    return call.result(value, total([own, sensitivity(call, value, range(1, 5))]))


@rule("LpNormalization")
def lp_normalisation(call: Call) -> Estimate:
    x, order = call[0], call.attributes.get("p", 2)
    axes = [call.attributes.get("axis", -1) % x.held.ndim]
    value, terms = call.run(call.values)[0], x.held.abs() ** order
    powers = sum_over(terms, axes)
    spread = value.abs() * (sum_error(call, terms, axes) / powers).nan_to_num_(0)
    if not x.is_exact:
        reach = torch.linalg.vector_norm(x.bound(), order, axes, keepdim=True)
        spread += (x.bound() + value.abs() * reach) / (powers ** (1 / order) - reach).clamp_min_(0)
    return call.result(value, spread, call.units(12, 4), nan_is_open=True)


@rule("LRN")
def local_response_normalisation(call: Call) -> Estimate:
    """A kernel may slide one running sum along the channels, which keeps the roundings, and NaNs, of all of them."""
    require(call.is_exact, "an allowance through LRN")
    x, options = call[0].held, {"alpha": 1e-4, "beta": 0.75, "bias": 1.0} | call.attributes
    value = call.run(call.values)[0]
    largest = x.square().amax(1, keepdim=True) * options["alpha"] + options["bias"]
    base = (x / value).nan_to_num_(1).pow_(1 / options["beta"])
    spread = value.abs() * (largest / base) * (options["beta"] * call.units(2 * random_units(2 * x.shape[1]), 2))
    return call.result(value, spread, call.units(32, 2), nan_is_open=True)


@rule("Softmax LogSoftmax")
def softmax(call: Call) -> Estimate:
    x = call[0]
    require(x.held.numel(), "an empty Softmax")
    seen, axis = softmax_layout(x.held.shape, call.attributes.get("axis"), call.node.version or 13)
    shape = math.prod(seen[:axis]), seen[axis], -1
    logits, value = x.held.reshape(shape), call.run(call.values)[0]
    count = logits.shape[1]
    # The error of the logarithm of the result: the relative error of the result itself.
    shares: list[torch.Tensor | None] = []
    share = call.units(_SOFTMAX_UNITS, 2)
    if count <= SHORT_SUM:
        share += call.units(random_units(count) + drift_units(count))
    else:
        terms = (logits - logits.amax(1, keepdim=True)).exp_()
        shares.append(sum_error(call, terms, [1]) / sum_over(terms, [1]))
    if call.units(0, 1):
        # A kernel may hold x - max in the half type.
        shares.append((logits.amax(1, keepdim=True) - logits).clamp_max_(28) * call.units(0, 1))
    if not x.is_exact:
        shares.append(_carried_log_error(logits, x.bound().reshape(shape)))
    error = total(shares)
    if error is not None:
        error = error.expand(logits.shape).reshape(value.shape)
    if call.node.op_type == "LogSoftmax":
        return call.result(value, error, call.units(8), share, nan_is_open=True)
    if error is not None:
        # Masked logits are so large that their allowance is too; their result stays 0.
        error = error.clamp_max(80).expm1_().mul_(value)
    return call.result(value, error, share, _SOFTMAX_FLOOR, nan_is_open=True)


def _carried_log_error(logits: torch.Tensor, bound: torch.Tensor) -> torch.Tensor:
    """Each logit's own allowance, plus the most that all of them move the logarithm of the denominator."""
    logs = logits.double().log_softmax(1)
    return bound + (logs + bound).logsumexp(1, keepdim=True).abs_().to(bound)
