"""Scaled dot-product attention and rotary embeddings. Inside, tensors are [batch, heads, sequence, channels]."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from onnxval.ops.composite import Bounded, composite, joined, product_share, result_share
from onnxval.ops.core.call import Call
from onnxval.ops.core.choices import fits
from onnxval.ops.core.element_types import require
from onnxval.ops.core.estimates import Estimate
from onnxval.ops.core.geometry import chunk_elements, pad_ends
from onnxval.ops.core.readings import either
from onnxval.ops.core.record import Trait
from onnxval.ops.core.sums import drift_units, random_units
from onnxval.ops.indexing import gather

# The relative error of one exponential, as in Softmax.
_EXPONENTIAL_UNITS = 128
# No kernel adds up the exponentials in fewer lanes.
_LANES = 4
# The stages whose scores can be an output.
RAW, CAPPED, BIASED, PROBABILITIES = range(4)


def split_heads(x: Bounded, heads: int) -> Bounded:
    return x if len(x.shape) == 4 else x.moved(lambda x: x.unflatten(2, (heads, -1)).transpose(1, 2))


def merge_heads(x: Bounded) -> Bounded:
    return x.moved(lambda x: x.transpose(1, 2).flatten(2))


def additive(allowed: Tensor, like: Bounded, penalty: float = -math.inf) -> Bounded:
    return like.exact(torch.zeros_like(allowed, dtype=like.value.dtype).masked_fill_(~allowed, penalty))


def key_distances(q: Bounded, k: Bounded, offset: Tensor | int) -> Tensor:
    """How far each key lies after each query, when `offset` keys come before the first query."""
    queries, keys = (torch.arange(x.shape[2], device=x.value.device) for x in (q, k))
    return keys - (queries[:, None] + offset)


def attend(
    q: Bounded,
    k: Bounded,
    v: Bounded,
    bias: Bounded | None,
    scale: float | None,
    softcap: float = 0.0,
    stage: int | None = None,
) -> tuple[Bounded, Bounded | None]:
    """The result, and the scores at one stage. Query heads share key heads in groups."""
    batch, heads, length, channels = q.shape
    full = batch, heads, length, k.shape[2]
    require(math.prod(full), "attention over nothing")
    bias = bias and bias.moved(lambda x: x.expand(full))
    results, kept = [], []
    numbers = torch.arange(heads, device=q.value.device)
    for part in numbers.split(max(1, chunk_elements(numbers) * heads // math.prod(full))):
        shared = part // (heads // k.shape[1])
        stages = [_scores(q[:, part], k[:, shared]) * (scale or channels**-0.5)]
        stages.append((stages[RAW] * (1 / softcap)).monotonic(torch.tanh) * softcap if softcap > 0 else stages[RAW])
        stages.append(stages[CAPPED] + (bias and bias[:, part]))
        result, probabilities = _mixed(stages[BIASED], v[:, shared], stage == PROBABILITIES)
        results.append(result)
        kept.append(None if stage is None else [*stages, probabilities][stage])
    return joined(results, 1), None if stage is None else joined(kept, 1)


def _scores(q: Bounded, k: Bounded) -> Bounded:
    """The channels of q and k were rounded independently, so their errors add in squares.

    Their worst case, after that of the projections, would hide a gain of 1.001.
    """
    scores = replace(q, error=None) @ Bounded(k.value.mT)
    if scores.error is not None:
        for first, second in ((q.error, k.value), (q.value, k.error)):
            if first is not None and second is not None:
                scores.error.add_((first.square() @ second.square().mT).sqrt_())
    return scores


def _mixed(scores: Bounded, v: Bounded, wants_probabilities: bool) -> tuple[Bounded, Bounded | None]:
    """Softmax, then the product with v. A row whose keys are all masked gives zeros."""
    is_masked = scores.value.isneginf()
    logs = scores.value.log_softmax(-1).masked_fill_(is_masked.all(-1, keepdim=True), -math.inf)
    p = logs.exp()
    y = p @ v.value
    if (call := scores.call) is None:
        return Bounded(y), Bounded(p)
    keys = p.shape[-1]
    slack = scores.bound.masked_fill(is_masked, 0).add_(call.units(_EXPONENTIAL_UNITS, 4))
    # How much each weight may change before they are normalised again, and how small their sum may become.
    change = (logs + slack).exp_().sub_(p)
    least = (logs - slack).exp_().sum(-1, keepdim=True).masked_fill_(is_masked.all(-1, keepdim=True), 1)
    # A changed weight moves y towards its own v. By Cauchy and Schwarz, all of them move it by no more than this.
    mass = change.sum(-1, keepdim=True)
    scatter = change @ v.value.square() - 2 * y * (change @ v.value) + y.square() * mass
    carried = scatter.abs_().mul_(mass).sqrt_().div_(least)
    # Once a sum holds the few large terms, it drops the many tiny ones whole.
    share = product_share(call, keys) + call.units(keys / 8)
    denominator = call.units(random_units(keys) + drift_units(keys) / _LANES)
    own = p @ (v.value.abs() * share + v.bound) + y.abs() * (result_share(call, keys) + denominator)
    result = Bounded(y, carried + own, call)
    if not wants_probabilities:
        return result, None
    return result, Bounded(p, (change + p * mass) / least + p * denominator + 2.0**-40, call)


def attention(
    q: Bounded,
    k: Bounded,
    v: Bounded,
    mask: Any = None,
    past_key: Bounded | None = None,
    past_value: Bounded | None = None,
    key_counts: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = RAW,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    output_count: int = 1,
) -> tuple[Bounded | None, ...]:
    is_flat = len(q.shape) == 3
    q = split_heads(q, q_num_heads)
    k, v = (joined([past, split_heads(x, kv_num_heads)], 2) for past, x in ((past_key, k), (past_value, v)))
    offset: Any = 0 if past_key is None else past_key.shape[2]
    allowed = torch.ones(k.shape[2], dtype=torch.bool, device=k.value.device)
    if key_counts is not None:
        counts = key_counts.reshape(-1, 1, 1, 1)
        allowed = torch.arange(k.shape[2], device=counts.device) < counts
        offset = counts - q.shape[2] if past_key is None else offset
    distances = key_distances(q, k, offset)
    if is_causal or right_window_size >= 0:
        allowed = allowed & (distances <= (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        allowed = allowed & (distances >= -left_window_size)
    bias = additive(allowed, q)
    if mask is not None:
        require(isinstance(mask, Bounded) or mask.dtype == torch.bool, "a mask of integers")
        mask = mask if isinstance(mask, Bounded) else additive(mask, q)
        missing = [0], [k.shape[2] - mask.shape[-1]]
        error = None if mask.error is None else pad_ends(mask.bound, *missing)
        bias = Bounded(bias.value + pad_ends(mask.value, *missing, -math.inf), error, bias.call)
    y, scores = attend(q, k, v, bias, scale, softcap, qk_matmul_output_mode if output_count > 3 else None)
    return merge_heads(y) if is_flat else y, k, v, scores


def _chosen_mask_value(call: Call, estimates: Sequence[Estimate], observed: Sequence[Any]) -> list[Estimate]:
    """ONNX Runtime masks with the lowest finite number, which shows where the scores are an output."""
    if len(observed) < 4 or not fits(estimates[3], observed[3]):
        return list(estimates)
    scores = estimates[3]
    lowest = replace(scores, held=scores.held.clamp(min=torch.finfo(observed[3].dtype).min))
    return either(
        (estimates, "as the specification says, its masked scores are -inf"),
        ([*estimates[:3], lowest], "as ONNX Runtime does, it gives masked scores the lowest finite number"),
        observed,
    )


def rotated(x: Bounded, cos: Bounded, sin: Bounded, interleaved: int) -> Bounded:
    """`cos` and `sin` are [batch, sequence, pairs]. The channels beyond those pairs stay as they are."""
    cos, sin, pairs = cos[:, None], sin[:, None], cos.shape[-1]
    turning, rest = x.split([2 * pairs, x.shape[-1] - 2 * pairs])
    first, second = (turning[..., 0::2], turning[..., 1::2]) if interleaved else turning.split(2)
    turned = joined([first * cos - second * sin, first * sin + second * cos], -1)
    if interleaved:
        turned = turned.moved(lambda x: x.unflatten(-1, (2, pairs)).mT.flatten(-2))
    return joined([turned, rest], -1)


def rows_at(cache: Bounded, positions: Tensor | None) -> Bounded:
    return cache if positions is None else cache.moved(lambda x: gather(x, positions))


def rotary_embedding(
    x: Bounded,
    cos: Bounded,
    sin: Bounded,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Bounded:
    heads = split_heads(x, num_heads)
    pairs = (rotary_embedding_dim or heads.shape[-1]) // 2
    y = rotated(heads, rows_at(cos, positions)[..., :pairs], rows_at(sin, positions)[..., :pairs], interleaved)
    return merge_heads(y) if len(x.shape) == 3 else y


OPS = [
    composite("Attention", attention, since=23, choice=_chosen_mask_value, traits=Trait.PRODUCT),
    composite("RotaryEmbedding", rotary_embedding, since=23),
]
