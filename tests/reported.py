"""Divergences reported against ONNX Runtime and onnx.reference, each as a node among harmless ones."""

import numpy as np
import onnxruntime as ort
import pytest
from onnx.reference import ReferenceEvaluator

from fusions import floats, graph, grids
from graphs import normal, parse


def run_plainly(provider, model, inputs):
    """Without onnxval, to see whether the installed version has the bug at all."""
    if provider == "reference":
        return ReferenceEvaluator(model).run(None, inputs)[0]
    options = ort.SessionOptions()
    options.log_severity_level = 3
    if provider == "cpu:opt=none":
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if provider == "cuda":
        ort.preload_dlls()
    name = "CUDAExecutionProvider" if provider == "cuda" else "CPUExecutionProvider"
    return ort.InferenceSession(model.SerializeToString(), options, providers=[name]).run(None, inputs)[0]


def require_difference(providers, model, inputs, at_least=1e-3):
    first, second = (run_plainly(provider, model, inputs) for provider in providers.split(","))
    if first.shape == second.shape and np.allclose(first, second, rtol=0, atol=at_least, equal_nan=True):
        pytest.skip(
            f"{providers} agree here, with ONNX Runtime {ort.__version__}: the installed versions lack this bug"
        )


def double_qdq_removal():
    """microsoft/onnxruntime#25259"""
    body = """[q1] a = QuantizeLinear(x, s, s_zero)
        [dq1] b = DequantizeLinear(a, s, s_zero)
        [q2] c = QuantizeLinear(b, t, t_zero)
        [dq2] y = DequantizeLinear(c, t, t_zero)"""
    return graph(body, normal(4, 32), **grids(np.uint8, s=(0.25, 128), t=(0.02, 128)))


def layernorm_keepdims0_fusion():
    """microsoft/onnxruntime#31144"""
    body = """[mean] m = ReduceMean<axes=[-1], keepdims=0>(x)
        [centre] d = Sub(x, m)
        [square] s = Pow(d, two)
        [variance] v = ReduceMean<axes=[-1], keepdims=0>(s)
        [guard] e = Add(v, epsilon)
        [root] r = Sqrt(e)
        [divide] n = Div(d, r)
        [scale] t = Mul(n, g)
        [shift] y = Add(t, b)"""
    return graph(body, normal(6, 6), 17, **floats(two=2, epsilon=1e-5, g=normal(6, seed=1), b=normal(6, seed=2)))


def _padded(pool, x, opset):
    return graph(f"[pad] p = Pad(x, pads)\n[pool] y = {pool}(p)", x, opset, pads=np.int64([0, 0, 1, 1, 0, 0, 1, 1]))


def pad_maxpool_fusion():
    """microsoft/onnxruntime#24737"""
    return _padded("MaxPool<kernel_shape=[3,3], strides=[2,2]>", normal(1, 3, 8, 8) - 2, 19)


def pad_avgpool_fusion():
    """microsoft/onnxruntime#22177"""
    return _padded("AveragePool<count_include_pad=0, kernel_shape=[3,3], pads=[1,1,1,1]>", normal(1, 3, 8, 8) + 2, 17)


def qdq_avgpool_off_by_one():
    """microsoft/onnxruntime#32132"""
    body = """a = QuantizeLinear(x, s, s_zero)
        [dequantize] b = DequantizeLinear(a, s, s_zero)
        [pool] c = AveragePool<kernel_shape=[2,2], strides=[2,2]>(b)
        [quantize] d = QuantizeLinear(c, s, s_zero)
        y = DequantizeLinear(d, s, s_zero)"""
    return graph(body, normal(1, 8, 16, 16), **grids(np.uint8, s=(0.03, 127)))


def lpnorm_l1_signed():
    """onnx/onnx#8427"""
    return graph("[suspect] y = LpNormalization<axis=1, p=1>(x)", normal(4, 8), 22)


def resize_cubic_to_one_pixel():
    """microsoft/onnxruntime#11496"""
    body = '[suspect] y = Resize<mode="cubic", coordinate_transformation_mode="pytorch_half_pixel">(x, "", "", sizes)'
    return graph(body, normal(1, 2, 4, 4), 13, sizes=np.int64([1, 2, 1, 1]))


def resize_cubic_antialias():
    """microsoft/onnxruntime#25264"""
    body = '[suspect] y = Resize<mode="cubic", antialias=1, cubic_coeff_a=-0.5>(x, "", "", sizes)'
    return graph(body, np.abs(normal(1, 1, 48, 48)), 18, sizes=np.int64([1, 1, 20, 20]))


def cast_negative_to_uint32():
    """microsoft/onnxruntime#25207"""
    return graph("[suspect] u = Cast<to=12>(x)\ny = Cast<to=1>(u)", normal(2, 16) * 3, 17)


def instancenorm_fp16():
    """microsoft/onnxruntime#10079"""
    x = (normal(2, 4, 16, 16) * 40 + 300).astype(np.float16)
    weights = floats(np.float16, g=[1, 0.5, 2, 1.5], b=[0, 1, -1, 0.25])
    return graph("[suspect] y = InstanceNormalization(x, g, b)", x, 17, **weights)


def matmul_tf32():
    """microsoft/onnxruntime#19288"""
    return graph("[suspect] y = MatMul(x, w)", normal(64, 128), 17, w=normal(128, 64, seed=1))


def nms_tied_scores():
    """pytorch/vision#2157"""
    text = """(float[1,48,4] boxes, float[1,1,48] scores) => (float[N,3] y) {
        [suspect] kept = NonMaxSuppression(boxes, scores, most, iou, cut)
        y = Cast<to=1>(kept)
    }"""
    corners = np.repeat(np.arange(12) * 18, 4)[:, None] + np.random.default_rng(0).integers(0, 3, (48, 2))
    boxes = np.float32([np.hstack([corners, corners + 24])])
    model = parse(text, 11, most=np.int64([20]), iou=np.float32([0.5]), cut=np.float32([0.1]))
    return model, {"boxes": boxes, "scores": np.full((1, 1, 48), 0.75, np.float32)}


def reducemin_all_inf():
    """microsoft/onnxruntime#31163"""
    x = np.random.default_rng(0).integers(1, 4, (3, 8, 16)).astype(np.float32)
    x[1] = 0
    return graph("r = Reciprocal(x)\n[suspect] y = ReduceMin<axes=[-1], keepdims=0>(r)", x, 11)


def scatternd_duplicate_indices():
    """microsoft/onnxruntime#18048"""
    indices = np.random.default_rng(0).integers(0, 8, (512, 1))
    return graph("[suspect] y = ScatterND(data, indices, x)", normal(512, 2), 16, data=normal(8, 2), indices=indices)


def topk_long_rows_ties():
    """microsoft/onnxruntime#3391"""
    x = np.random.default_rng(0).integers(0, 64, (2, 7175)).astype(np.float32) / 64
    return graph("[suspect] v, i = TopK(x, k)\nf = Cast<to=1>(i)\ny = Concat<axis=0>(v, f)", x, 11, k=np.int64([5]))
