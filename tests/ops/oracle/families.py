"""One healthy case for each allowance, alone and fused. Each takes the float type to build it in."""

import numpy as np
from ops.oracle.judging import Case

from graphs import normal


def uniform(*shape, low=0.0, high=1.0, seed=0):
    return np.random.default_rng(seed).uniform(low, high, shape).astype(np.float32)


def floats(*values):
    return np.array(values, np.float32)


def rois(count, extent):
    corners = uniform(count, 2, low=-8, high=extent)
    return np.concatenate([corners, corners + uniform(count, 2, low=2, high=extent / 2, seed=1)], 1)


IMAGE = normal(2, 16, 20, 24)
WEIGHTS = normal(16, 16, 3, 3, seed=1) / 12
CHANNEL = uniform(16, low=0.5, high=2)
SHIFT = normal(16, seed=2)
WIDE = np.concatenate([normal(2000) * 8, normal(2000, seed=1), normal(500, seed=2) / 1000])
ROWS = normal(6, 12, 384)
ROW = uniform(384, low=0.5, high=2)
FUNCTIONS = """Relu Sigmoid Tanh Erf Gelu Softplus Softsign Elu Selu HardSigmoid HardSwish Mish LeakyRelu
    Sin Cos Tan Atan Asinh Floor Round"""
LAYER_NORM = """m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) s = Pow(d, two) v = ReduceMean<axes=[-1]>(s)
    e = Add(v, epsilon) r = Sqrt(e) z = Div(d, r) g = Mul(z, w) y = Add(g, b)"""

# The body, then its inputs. Only float32 inputs named x, w, b, m or v take the type under test.
_CASES = {
    **{op: (f"y = {op}(x, w)", {"x": WIDE, "w": WIDE[::-1] + 0.01}) for op in ("Add", "Sub", "Mul", "Max", "PRelu")},
    **{
        op: (f"y = {op}(x)", {"x": WIDE, "opset": 20})
        for op in [
            "Relu",
            "Sigmoid",
            "Tanh",
            "Erf",
            "Gelu",
            "Softplus",
            "Softsign",
            "Elu",
            "Selu",
            "HardSigmoid",
            "HardSwish",
            "Mish",
            "LeakyRelu",
            "Sin",
            "Cos",
            "Tan",
            "Atan",
            "Asinh",
            "Floor",
            "Round",
        ]
    },
    **{op: (f"y = {op}(x)", {"x": np.abs(WIDE) + 0.01}) for op in ("Sqrt", "Log", "Reciprocal")},
    **{op: (f"y = {op}(x)", {"x": WIDE / 4}) for op in ("Exp", "Sinh")},
    **{
        op: (f"y = {op}(x, axes)", {"x": ROWS + 1, "axes": [0, -1]})
        for op in ("ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum")
    },
    **{op: (f"y = {op}(x)", {"x": ROWS * 6}) for op in ("Softmax", "LogSoftmax")},
    "Div": ("y = Div(x, w)", {"x": WIDE, "w": np.abs(WIDE[::-1]) + 0.01}),
    "Pow": ("y = Pow(x, w)", {"x": uniform(999, low=0.1, high=9), "w": normal(999)}),
    "Sum": ("y = Sum(x, w, b)", {"x": ROWS, "w": ROW, "b": -ROWS}),
    "ReduceLogSumExp": ("y = ReduceLogSumExp(x, axes)", {"x": ROWS * 4, "axes": [-1]}),
    "ReduceProd": ("y = ReduceProd(x, axes)", {"x": uniform(9, 20, low=0.5, high=1.5), "axes": [-1]}),
    "CumSum": ("y = CumSum(x, axis)", {"x": np.abs(ROWS), "axis": 2}),
    "long Softmax": ("y = Softmax(x)", {"x": normal(2, 50_000)}),
    "long positive mean": ("y = ReduceMean(x, axes)", {"x": uniform(100_000, 3), "axes": [0]}),
    "GlobalAveragePool": ("y = GlobalAveragePool(x)", {"x": uniform(1, 16, 80, 80)}),
    "AveragePool": ("y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", {"x": IMAGE}),
    "MaxPool": ("y = MaxPool<kernel_shape=[3,3], strides=[2,2]>(x)", {"x": IMAGE}),
    "LRN": ("y = LRN<size=3>(x)", {"x": IMAGE}),
    "Transpose": ("y = Transpose<perm=[0,2,3,1]>(x)", {"x": IMAGE}),
    "Conv": ("y = Conv<pads=[1,1,1,1]>(x, w, b)", {"x": IMAGE, "w": WEIGHTS, "b": SHIFT}),
    "depthwise Conv": ("y = Conv<group=16>(x, w)", {"x": IMAGE, "w": WEIGHTS[:, :1]}),
    "Conv with an outlier": (
        "y = Conv<pads=[1,1,1,1]>(x, w)",
        {"x": normal(1, 64, 32, 32) * np.where(uniform(32, 32) > 0.99, 1000, 1), "w": normal(64, 64, 3, 3) / 99},
    ),
    "long positive Conv": ("y = Conv(x, w)", {"x": uniform(1, 512, 7, 7), "w": uniform(16, 512, 3, 3)}),
    "ConvTranspose": ("y = ConvTranspose<strides=[2,2]>(x, w, b)", {"x": IMAGE, "w": WEIGHTS, "b": SHIFT}),
    "MatMul": ("y = MatMul(x, w)", {"x": ROWS, "w": normal(384, 64, seed=1)}),
    "long positive MatMul": ("y = MatMul(x, w)", {"x": uniform(4, 32768), "w": uniform(32768, 8, seed=1)}),
    "constant MatMul": ("y = MatMul(x, w)", {"x": np.full((8, 4096), 0.1), "w": np.full((4096, 8), 0.7)}),
    "Gemm": ("y = Gemm<alpha=-0.5, transB=1>(x, w, b)", {"x": ROWS[0], "w": normal(16, 384, seed=1), "b": SHIFT}),
    "Einsum": ('y = Einsum<equation="bik,bjk->bij">(x, w)', {"x": ROWS, "w": ROWS[::-1]}),
    "BatchNormalization": (
        "y = BatchNormalization(x, w, b, m, v)",
        {"x": IMAGE + 9, "w": CHANNEL, "b": SHIFT, "m": SHIFT + 9, "v": CHANNEL},
    ),
    "InstanceNormalization": ("y = InstanceNormalization(x, w, b)", {"x": IMAGE + 2, "w": CHANNEL, "b": SHIFT}),
    "large InstanceNormalization": (
        "y = InstanceNormalization(x, w, b)",
        {"x": (uniform(1, 2, 400, 400) * 255).round() / 255, "w": CHANNEL[:2], "b": SHIFT[:2]},
    ),
    "GroupNormalization": (
        "y = GroupNormalization<num_groups=4>(x, w, b)",
        {"x": IMAGE, "w": CHANNEL, "b": SHIFT, "opset": 21},
    ),
    "LayerNormalization": ("y = LayerNormalization(x, w, b)", {"x": ROWS + 2, "w": ROW, "b": ROW}),
    "LpNormalization": ("y = LpNormalization(x)", {"x": ROWS}),
    **{
        f"Resize {mode} {way}": (
            f'y = Resize<mode="{mode}", coordinate_transformation_mode="{way}">(x, "", "", sizes)',
            {"x": IMAGE, "sizes": [2, 16, 47, 14], "opset": 18},
        )
        for mode in ("nearest", "linear", "cubic")
        for way in ("half_pixel", "asymmetric", "align_corners")
    },
    "Resize antialias": (
        'y = Resize<mode="cubic", antialias=1>(x, "", "", sizes)',
        {"x": IMAGE, "sizes": [2, 16, 7, 9], "opset": 18},
    ),
    "Resize 1080p": (
        'y = Resize<mode="linear">(x, "", "", sizes)',
        {"x": normal(1, 1, 108, 1920), "sizes": [1, 1, 64, 650], "opset": 18},
    ),
    "Resize crop": (
        'y = Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize">(x, roi, "", sizes)',
        {"x": IMAGE, "roi": floats(0, 0, 0.13, -0.1, 1, 1, 1, 0.9), "sizes": [2, 16, 13, 31], "opset": 18},
    ),
    **{
        f"GridSample {mode} {padding}": (
            f'y = GridSample<mode="{mode}", padding_mode="{padding}">(x, w)',
            {"x": IMAGE, "w": uniform(2, 12, 12, 2, low=-1.3, high=1.3), "opset": 16},
        )
        for mode, padding in [("bilinear", "zeros"), ("bicubic", "reflection"), ("nearest", "border")]
    },
    **{
        f"RoiAlign {mode} {ratio}": (
            f'y = RoiAlign<mode="{mode}", sampling_ratio={ratio}, spatial_scale=0.3, output_height=7, output_width=7>'
            "(x, w, images)",
            {"x": IMAGE, "w": rois(20, 70), "images": np.arange(20) % 2, "opset": 16},
        )
        for mode, ratio in [("avg", 2), ("avg", 0), ("max", 2)]
    },
    "fused Conv BatchNormalization Add Relu": (
        "c = Conv<pads=[1,1,1,1]>(x, w) n = BatchNormalization(c, v, b, m, v) s = Add(n, x) y = Relu(s)",
        {"x": IMAGE, "w": WEIGHTS, "b": SHIFT, "m": -SHIFT, "v": CHANNEL, "constants": "w b m v"},
    ),
    "fused Conv SiLU": (
        "c = Conv(x, w) s = Sigmoid(c) y = Mul(c, s)",
        {"x": IMAGE * 4, "w": WEIGHTS, "constants": "w"},
    ),
    "fused MatMul Gelu": (
        "p = MatMul(x, w) a = Add(p, b) d = Div(a, root) e = Erf(d) f = Add(e, one) g = Mul(a, f) y = Mul(g, half)",
        {"x": ROWS, "w": normal(384, 16) / 8, "b": SHIFT, "root": 2**0.5, "one": 1.0, "half": 0.5}
        | {"constants": "w b root one half"},
    ),
    "fused LayerNorm": (
        LAYER_NORM,
        {"x": ROWS + 1, "w": ROW, "b": ROW, "two": 2.0, "epsilon": 1e-5, "constants": "w b two epsilon", "opset": 17},
    ),
    "fused masked attention": (
        "t = Transpose<perm=[0,2,1]>(x) s = MatMul(x, t) a = Add(s, m) p = Softmax(a) y = MatMul(p, v)",
        {"x": ROWS[..., :16] / 2, "m": np.where(np.arange(12) < 9, 0, -np.inf), "v": ROWS},
    ),
}
NAMES = list(_CASES)


def build(name, dtype=np.float32):
    body, inputs = _CASES[name]

    def typed(key, value):
        is_data = key not in ("roi", "opset", "constants") and np.asarray(value).dtype.kind == "f"
        return np.ascontiguousarray(value, dtype).reshape(np.shape(value)) if is_data else value

    return Case(body, **{key: typed(key, value) for key, value in inputs.items()})
