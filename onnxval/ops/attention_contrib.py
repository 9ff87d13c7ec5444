"""ONNX Runtime's own attention operators, which differ in how they pack their inputs, masks and caches."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onnxval.ops.attention import (
    additive,
    attend,
    key_distances,
    merge_heads,
    rotary_embedding,
    rotated,
    rows_at,
    split_heads,
)
from onnxval.ops.composite import Bounded, composite, joined
from onnxval.ops.core.element_types import require
from onnxval.ops.core.geometry import ints, pad_ends
from onnxval.ops.core.record import MICROSOFT, Trait
from onnxval.ops.fused import matmul_integer_to_float


def _unpadded(mask: Tensor, batch: int, keys: int) -> Tensor:
    """From a mask of zeros and ones, or from each row's length, which its first key may follow."""
    require(mask.ndim in (2, 3) or mask.shape in ((batch,), (2 * batch,)), "this layout of an attention mask")
    if mask.ndim > 1:
        return (mask > 0).reshape(batch, 1, -1, keys)
    ends, *starts = mask.reshape(-1, batch, 1, 1, 1)
    places = torch.arange(keys, device=mask.device)
    return (places < ends) & (places >= (starts[0] if starts else 0))


def _attend_unpadded(
    q: Bounded,
    k: Bounded,
    v: Bounded,
    mask: Tensor | None,
    bias: Bounded | None,
    past_length: int,
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Bounded:
    is_causal = unidirectional and q.shape[2] > 1
    require(not is_causal or past_length + q.shape[2] == k.shape[2], "unidirectional attention across two sequences")
    visible = key_distances(q, k, past_length) <= (0 if is_causal else math.inf)
    penalties = additive(visible, q)
    if mask is not None:
        unpadded = _unpadded(mask, q.shape[0], k.shape[2])
        penalties = q.exact(penalties.value + additive(unpadded, q, mask_filter_value).value)
        visible = visible & unpadded
    y, _ = attend(q, k, v, penalties + bias, scale)
    # Kernels disagree on a query that sees only padding.
    return merge_heads(y.open_where(~visible.any(-1, keepdim=True)))


def _require_known(given: dict[str, Any]) -> None:
    """Takes out the switches that are off."""
    for name in given.keys() - {"mask_filter_value", "scale", "unidirectional"}:
        require(not given.pop(name), f"attention with {name}")


def _self_attention(
    projected: Bounded,
    mask: Tensor | None,
    past: Bounded | None,
    bias: Bounded | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: list[int] | None = None,
    **given: Any,
) -> tuple[Bounded, Bounded | None]:
    _require_known(given)
    q, k, v = (split_heads(x, num_heads) for x in projected.split(qkv_hidden_sizes or 3))
    if past is not None:
        k, v = joined([past[0], k], 2), joined([past[1], v], 2)
    y = _attend_unpadded(q, k, v, mask, bias, k.shape[2] - q.shape[2], **given)
    return y, joined([k[None], v[None]], 0) if k.shape == v.shape else None


def packed_attention(
    x: Bounded,
    weights: Bounded,
    bias: Bounded | None = None,
    mask: Tensor | None = None,
    past: Bounded | None = None,
    attention_bias: Bounded | None = None,
    **attributes: Any,
) -> tuple[Bounded, Bounded | None]:
    projected = x.step("MatMul", weights)
    return _self_attention(projected.step("Add", bias) if bias else projected, mask, past, attention_bias, **attributes)


def quantized_attention(
    x: Bounded,
    weights: Bounded,
    bias: Bounded,
    x_scale: Bounded,
    weight_scale: Bounded,
    mask: Tensor | None = None,
    x_zero_point: Bounded | None = None,
    weight_zero_point: Bounded | None = None,
    past: Bounded | None = None,
    **attributes: Any,
) -> tuple[Bounded, Bounded | None]:
    projected = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero_point, weight_zero_point, bias)
    return _self_attention(projected, mask, past, None, **attributes)


def _unpacked(x: Bounded) -> list[Bounded]:
    """From [batch, sequence, heads, 2 or 3, channels]."""
    return [part.moved(lambda x: x.flatten(2)) for part in x.split(x.shape[3], 3)]


def multi_head_attention(
    q: Bounded,
    k: Any = None,
    v: Any = None,
    bias: Bounded | None = None,
    mask: Tensor | None = None,
    attention_bias: Bounded | None = None,
    past_key: Bounded | None = None,
    past_value: Bounded | None = None,
    *,
    num_heads: int,
    **given: Any,
) -> tuple[Bounded, Bounded, Bounded]:
    _require_known(given)
    if v is None:
        q, k, v = _unpacked(q) if k is None else [q, *_unpacked(k)]
    if bias is not None:
        biases = bias.split([q.shape[2], q.shape[2], bias.shape[0] - 2 * q.shape[2]])
        # Keys and values that already have heads come from a cache, with their bias.
        q, k, v = (x + part if len(x.shape) == 3 else x for x, part in zip((q, k, v), biases, strict=True))
    q, k, v = (split_heads(x, num_heads) for x in (q, k, v))
    k, v = joined([past_key, k], 2), joined([past_value, v], 2)
    return _attend_unpadded(q, k, v, mask, attention_bias, past_key.shape[2] if past_key else 0, **given), k, v


def group_query_attention(
    q: Bounded,
    k: Any,
    v: Any,
    past_key: Bounded | None,
    past_value: Bounded | None,
    last_keys: Tensor,
    total_length: Tensor,
    cos: Any = None,
    sin: Any = None,
    positions: Tensor | None = None,
    attention_bias: Bounded | None = None,
    head_sink: Bounded | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> tuple[Bounded, ...]:
    """Each row of the batch has its own number of keys, at the start of a cache that may be longer."""
    if head_sink is None and smooth_softmax == 1:
        head_sink = q.exact(q.value.new_zeros(num_heads))
    if k is None:
        q, k, v = split_heads(q, num_heads + 2 * kv_num_heads).split([num_heads, kv_num_heads, kv_num_heads], 1)
    q, k, v = split_heads(q, num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    length, device = q.shape[2], q.value.device
    is_prompt, capacity = length == int(total_length), max(int(total_length), past_key.shape[2] if past_key else 0)
    rows = []
    for row, last in enumerate(ints(last_keys)):
        one, start = slice(row, row + 1), 0 if is_prompt else last + 1 - length
        query, key, places = q[one], k[one], torch.arange(start, start + length, device=device)[None]
        if do_rotary:
            require(positions is None or torch.equal(positions[one], places), "positions that do not count the keys")
            query, key = (
                rotated(x, rows_at(cos, places), rows_at(sin, places), rotary_interleaved) for x in (query, key)
            )
        key, value = (
            joined([past and past[one, :, :start], x], 2) for past, x in ((past_key, key), (past_value, v[one]))
        )
        distances = key_distances(query, key, start)
        allowed = (distances <= 0) & (distances > (-local_window_size if local_window_size >= 0 else -math.inf))
        bias = attention_bias and attention_bias[row % attention_bias.shape[0], ..., : key.shape[2]]
        y, _ = attend(query, *_with_sink(key, value, additive(allowed, q) + bias, head_sink), scale, softcap)
        y = merge_heads(y.open_where(places.mT > last))
        rows.append([y, *(_cache(x, capacity, last) for x in (key, value))])
    return tuple(joined(parts, 0) for parts in zip(*rows, strict=True))


def _with_sink(k: Bounded, v: Bounded, bias: Bounded, sink: Bounded | None) -> tuple[Bounded, Bounded, Bounded]:
    """A sink is one more key, with a fixed score for each head and a value of zero."""
    if sink is None:
        return k, v, bias
    rows = 1, sink.shape[0], bias.shape[-2], -1
    k, v = (x.moved(lambda x: pad_ends(x, [0, 0], [1, 0])) for x in (k, v))
    return k, v, joined([x.moved(lambda x: x.expand(rows)) for x in (bias, sink[:, None, None])], 3)


def _cache(x: Bounded, capacity: int, last: int) -> Bounded:
    padded = x.moved(lambda x: pad_ends(x, [0, 0], [capacity - x.shape[2], 0]))
    return padded.open_where(torch.arange(capacity, device=x.value.device)[:, None] > last)


def contrib_rotary_embedding(
    x: Bounded,
    positions: Tensor,
    cos: Bounded,
    sin: Bounded,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Bounded:
    require(scale == 1 and not is_packed_batching, "a scaled or packed rotary embedding")
    if positions.numel() == 1:  # the first of consecutive positions
        positions = positions.reshape(1, 1) + torch.arange(x.shape[-2], device=positions.device)
    heads = num_heads if rotary_embedding_dim else x.shape[-1] // (2 * cos.shape[1])
    layout = {"interleaved": interleaved, "num_heads": heads, "rotary_embedding_dim": rotary_embedding_dim}
    return rotary_embedding(x, cos, sin, positions, **layout)


_attention = partial(composite, domain=MICROSOFT, traits=Trait.PRODUCT)

OPS = [
    _attention("Attention", packed_attention),
    _attention("QAttention", quantized_attention, traits=Trait.PRODUCT | Trait.QUANTIZED),
    _attention("MultiHeadAttention", multi_head_attention),
    _attention("GroupQueryAttention", group_query_attention),
    composite("RotaryEmbedding", contrib_rotary_embedding, domain=MICROSOFT),
]
