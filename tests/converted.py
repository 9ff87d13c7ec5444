"""Small float32 models that float16 or int8 breaks, and their twins from ONNX Runtime's tools."""

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

from graphs import normal, parse

NORMALISED = """(float[1,16,6,6] x) => (float[1,16,6,6] y) {
    [conv] conv = Conv(x, w)
    [mean] mean = ReduceMean(conv, axis)
    [centred] centred = Sub(conv, mean)
    [square] square = Pow(centred, two)
    [variance] variance = ReduceMean(square, axis)
    [deviation] deviation = Sqrt(variance)
    [y] y = Div(centred, deviation)
}"""
HEAD = """(float[1,8,6,6] x) => (float[1,7,36] join) {
    [stem] stem = Conv(x, w)
    [relu] features = Relu(stem)
    [box_head] box_head = Conv(features, wb)
    [box_unit] box_unit = Sigmoid(box_head)
    [pixels] pixels = Mul(box_unit, size)
    [score_head] score_head = Conv(features, ws)
    [scores] scores = Sigmoid(score_head)
    [both] both = Concat<axis=1>(pixels, scores)
    [flat] join = Reshape(both, shape)
}"""


def normalised():
    """Its squares pass 65,504 for inputs of some hundreds."""
    return parse(NORMALISED, w=normal(16, 16, 1, 1) / 4, axis=np.array([1]), two=np.float32(2))


def pictures(*gains):
    return [{"x": normal(1, 16, 6, 6, seed=seed) * np.float32(gain)} for seed, gain in enumerate(gains, 1)]


def head():
    """Pixel coordinates and scores share a tensor."""
    weights = {"w": normal(8, 8, 1, 1) / 3, "wb": normal(4, 8, 1, 1, seed=1) / 4, "ws": normal(3, 8, 1, 1, seed=2) / 2}
    return parse(HEAD, size=np.float32(640), shape=np.array([1, 7, 36]), **weights)


FEATURES = {"x": normal(1, 8, 6, 6, seed=3)}


def half(model, **options):
    return convert_float_to_float16(onnx.ModelProto.FromString(model.SerializeToString()), **options)


def quantized(model, folder, inputs=None, form="QDQ", **options):
    """Unsigned throughout, which saturates on no CPU. Without `inputs`, dynamically."""

    class Calibration(quantization.CalibrationDataReader):
        samples = iter([inputs])

        def get_next(self):
            return next(self.samples, None)

    source, twin, unsigned = folder / "float.onnx", folder / "int8.onnx", quantization.QuantType.QUInt8
    onnx.save(model, source)
    if inputs is None:
        quantization.quantize_dynamic(source, twin, weight_type=unsigned, **options)
    else:
        options |= {"quant_format": quantization.QuantFormat[form], "activation_type": unsigned}
        quantization.quantize_static(source, twin, Calibration(), weight_type=unsigned, **options)
    return onnx.load(twin)
