"""Healthy nodes of the operators that are made of several steps."""

import numpy as np
from ops.oracle.auditing import one_node

MS = "com.microsoft."
_random = np.random.default_rng(0)


def real(*shape, scale=1.0):
    return (_random.standard_normal(shape) * scale).astype(np.float32)


def levels(*shape, dtype=np.uint8):
    """Signed levels have seven bits, which no processor saturates."""
    return _random.integers(*((0, 256) if dtype == np.uint8 else (-64, 64)), shape).astype(dtype)


def i32(*values):
    return np.array(values, np.int32)


def recurrent(op, steps=6, batch=3, size=16, gain=1.0, full=False, only_last=False, **attributes):
    """`full` adds lengths, initial states and peepholes. From a `gain` of about 6, the recurrence is chaotic."""
    sides, gates = 1 + (attributes.get("direction") == "bidirectional"), {"RNN": 1, "GRU": 3, "LSTM": 4}[op] * size
    inputs = [
        real(steps, batch, 12),
        real(sides, gates, 12, scale=0.3),
        real(sides, gates, size, scale=gain / size**0.5),
    ]
    inputs.append(real(sides, 2 * gates, scale=0.3))
    if full:
        inputs += [i32(steps, 2, 0)[:batch], real(sides, batch, size)]
        inputs += [real(sides, batch, size), real(sides, 3 * size, scale=0.3)] * (op == "LSTM")
    model, feeds = one_node(op, *inputs, outputs=2 + (op == "LSTM"), hidden_size=size, **attributes)
    if only_last:
        model.graph.node[0].output[0] = ""
        del model.graph.output[0]
    return model, feeds


def quantized_lstm(steps=6, batch=1, size=16, sides=1, **attributes):
    w, r = (levels(sides, rows, 4 * size, dtype=np.int8) for rows in (12, size))
    scales = np.abs(real(sides, 4 * size, scale=0.002)) + 0.004, np.zeros((sides, 4 * size), np.int8)
    inputs = real(steps, batch, 12), w, r, real(sides, 8 * size), *[None] * 4, *scales, *scales
    return one_node(MS + "DynamicQuantizeLSTM", *inputs, outputs=3, hidden_size=size, **attributes)


def packed_attention(*more, length=6, hidden=64, **attributes):
    inputs = real(2, length, hidden), real(hidden, 3 * hidden, scale=hidden**-0.5), real(3 * hidden)
    return one_node(MS + "Attention", *inputs, *more, num_heads=hidden // 16, **attributes)


def grouped(length, past, last_keys, rotary=False, sinks=None, **attributes):
    inputs = [real(len(last_keys), length, heads * 16) for heads in (4, 2, 2)]
    inputs += [real(len(last_keys), 2, past, 16) for _ in "kv"] + [i32(*last_keys), np.int32(max(last_keys) + 1)]
    inputs += [real(20, 8), real(20, 8)] * rotary
    inputs = inputs if sinks is None else [*inputs, None, None, sinks]
    return one_node(
        MS + "GroupQueryAttention", *inputs, outputs=3, num_heads=4, kv_num_heads=2, do_rotary=int(rotary), **attributes
    )


def heads(length, count=2):
    return real(2, count, length, 16)


def attention(*inputs, **attributes):
    return one_node("Attention", *inputs, opset=24, **attributes)


def multi_head(*inputs, **attributes):
    return one_node(MS + "MultiHeadAttention", *inputs, num_heads=2, **attributes)


ROWS, ROW, SCALE = real(2, 6, 32), real(32), np.float32(0.02)
PADDING = np.array([[1] * 6, [1] * 4 + [0] * 2], np.int32)
IDS = i32(3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8).reshape(2, 6)
WEIGHTS = levels(32, 96, dtype=np.int8)

NODES = {
    **{op: recurrent(op) for op in ("RNN", "GRU", "LSTM")},
    **{f"{op} in full": recurrent(op, full=True, direction="bidirectional") for op in ("RNN", "GRU", "LSTM")},
    **{
        f"{op}, last state only": recurrent(op, 25, only_last=True, direction="reverse")
        for op in ("RNN", "GRU", "LSTM")
    },
    "chaotic LSTM": recurrent("LSTM", 120, 1, 32, gain=8),
    "GRU, reset late": recurrent("GRU", linear_before_reset=1, clip=1.5),
    "LSTM, coupled": recurrent(
        "LSTM",
        input_forget=1,
        activations=["HardSigmoid", "Softsign", "ScaledTanh"],
        activation_alpha=[0.25, 1.5],
        activation_beta=[0.5, 0.7],
    ),
    "DynamicQuantizeLSTM": quantized_lstm(10, sides=2, direction="bidirectional"),
    "Attention": attention(heads(5, 4), heads(9), heads(9), real(5, 9), softcap=4.0),
    "Attention, long": attention(heads(8), heads(3000), heads(3000) + 1),
    "Attention, cached": attention(
        *(real(2, 3, 32) for _ in "qkv"),
        real(3, 7) > -1,
        heads(4),
        heads(4),
        outputs=4,
        is_causal=1,
        q_num_heads=2,
        kv_num_heads=2,
        qk_matmul_output_mode=2,
    ),
    "RotaryEmbedding": one_node(
        "RotaryEmbedding",
        ROWS,
        real(10, 4),
        real(10, 4),
        IDS.astype(np.int64),
        opset=23,
        num_heads=2,
        rotary_embedding_dim=8,
        interleaved=1,
    ),
    "contrib RotaryEmbedding": one_node(MS + "RotaryEmbedding", ROWS, np.array([2]), real(10, 8), real(10, 8)),
    "packed Attention": packed_attention(PADDING, None, real(1, 4, 6, 6)),
    "packed Attention, wide": packed_attention(i32(24, 20, 0, 3), length=24, hidden=384),
    "packed Attention, cached": packed_attention(None, real(2, 2, 4, 3, 16), outputs=2, unidirectional=1),
    "QAttention": one_node(
        MS + "QAttention",
        levels(2, 6, 32),
        WEIGHTS,
        real(96),
        SCALE,
        SCALE / 5,
        i32(6, 4),
        np.uint8(120),
        np.int8(0),
        num_heads=2,
    ),
    "MultiHeadAttention": multi_head(ROWS, real(2, 6, 32), real(2, 6, 16), real(80), PADDING, scale=0.3),
    "MultiHeadAttention, cached": multi_head(
        ROWS, -ROWS, ROWS, real(96), None, real(2, 1, 6, 9), heads(3), heads(3), outputs=3, unidirectional=1
    ),
    "MultiHeadAttention, across": multi_head(ROWS, heads(9), heads(9)),
    "GroupQueryAttention, prompt": grouped(6, 0, [5, 3], rotary=True, local_window_size=3),
    "GroupQueryAttention, one token": grouped(1, 7, [7, 4], rotary=True, rotary_interleaved=1, softcap=3.0),
    "GroupQueryAttention, smooth": grouped(6, 0, [5, 3], rotary=True, smooth_softmax=1),
    "GroupQueryAttention, sinks": grouped(1, 7, [7, 4], rotary=True, sinks=real(4), softcap=3.0),
    "SkipLayerNormalization": one_node(MS + "SkipLayerNormalization", ROWS, real(6, 32), ROW, -ROW, real(32)),
    "SkipSimplifiedLayerNormalization": one_node(MS + "SkipSimplifiedLayerNormalization", ROWS, real(2, 6, 32), ROW),
    "SimplifiedLayerNormalization": one_node("SimplifiedLayerNormalization", ROWS, ROW),
    "EmbedLayerNormalization": one_node(
        MS + "EmbedLayerNormalization",
        IDS,
        IDS % 2,
        real(10, 32),
        real(8, 32),
        real(2, 32),
        ROW,
        -ROW,
        PADDING,
        outputs=3,
    ),
    "QEmbedLayerNormalization": one_node(
        MS + "QEmbedLayerNormalization",
        IDS,
        IDS % 2,
        levels(10, 32),
        levels(8, 32),
        levels(2, 32),
        levels(32),
        levels(32),
        PADDING,
        *[SCALE] * 5,
        *levels(5),
        outputs=2,
    ),
    "BiasGelu": one_node(MS + "BiasGelu", ROWS, ROW),
    "FastGelu": one_node(MS + "FastGelu", ROWS, ROW),
    "FusedConv": one_node(
        MS + "FusedConv",
        real(1, 4, 6, 6),
        real(8, 4, 3, 3),
        real(8),
        real(1, 8, 4, 4),
        activation="Clip",
        activation_params=[0.0, 6.0],
    ),
    "FusedGemm": one_node(
        MS + "FusedGemm", ROWS[0], real(8, 32), real(8), transB=1, activation="LeakyRelu", activation_alpha=0.1
    ),
    "FusedMatMul": one_node(MS + "FusedMatMul", real(6, 2, 32), real(2, 5, 32), alpha=0.3, transB=1, transBatchA=1),
    "MatMulIntegerToFloat": one_node(
        MS + "MatMulIntegerToFloat", levels(6, 32), WEIGHTS, SCALE, real(96), np.uint8(99), None, real(96)
    ),
    "DynamicQuantizeMatMul": one_node(MS + "DynamicQuantizeMatMul", ROWS, WEIGHTS, SCALE, np.int8(3), real(96)),
    "MatMulBnb4": one_node(MS + "MatMulBnb4", ROWS, levels(128), real(16), K=32, N=8, block_size=16, quant_type=1),
    "MatMulNBits": one_node(MS + "MatMulNBits", ROWS, levels(8, 2, 8), real(16), K=32, N=8, block_size=16),
    "GatherBlockQuantized": one_node(MS + "GatherBlockQuantized", levels(10, 16), IDS, real(10, 2), block_size=16),
    "DeformConv": one_node(
        "DeformConv",
        real(2, 4, 9, 8),
        real(6, 2, 3, 2),
        real(2, 24, 5, 8, scale=3),
        real(6),
        real(2, 12, 5, 8),
        group=2,
        offset_group=2,
        pads=[1] * 4,
        strides=[2, 1],
        dilations=[1, 2],
    ),
    "Col2Im": one_node(
        "Col2Im", real(2, 12, 16), np.array([7, 6]), np.array([3, 2]), pads=[1, 0] * 2, strides=[2, 1], dilations=[1, 2]
    ),
    "DFT": one_node("DFT", real(2, 64, 2), inverse=1),
    "STFT": one_node("STFT", real(1, 200, 1), np.int64(5), np.hanning(20).astype(np.float32)),
}
