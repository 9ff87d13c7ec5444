"""What ONNX Runtime's own tools make of a model. Each reads `source`, with its inputs beside it, and writes `path`."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort


def float16(source: Path, path: Path) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), path)


def static_int8(source: Path, path: Path, form: str) -> None:
    """With 7-bit weights, since full-range ones saturate on x86 without VNNI."""
    from onnxruntime import quantization

    class OneSample(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self._samples = iter([dict(np.load(source.with_suffix(".npz")))])

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self._samples, None)

    quantization.quantize_static(
        source,
        path,
        OneSample(),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType["QInt8" if form == "QDQ" else "QUInt8"],
        op_types_to_quantize=["Conv", "Relu", "Add", "Sigmoid"],
        reduce_range=True,
    )


def dynamic_int8(source: Path, path: Path, operators: list[str] | None = None) -> None:
    """With 7-bit weights, as in `static_int8`."""
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(source)
    # The quantizer infers shapes again, and trips over those that an exporter stored.
    del model.graph.value_info[:]
    untyped = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(model, path, op_types_to_quantize=operators, reduce_range=True, extra_options=untyped)


def four_bits(source: Path, path: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def bert_optimized(source: Path, path: Path, multi_head: bool = False) -> None:
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_model

    options = FusionOptions("bert")
    options.use_multi_head_attention = multi_head
    optimize_model(str(source), "bert", optimization_options=options).save_model_to_file(str(path))


def onnxscript_fused(source: Path, path: Path) -> None:
    """The optimizer for what PyTorch's dynamo exporter writes."""
    import onnx_ir as ir
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    ir.save(optimize_for_ort(ir.load(source))[0], path)


def saved_by_ort(source: Path, path: Path, level: str = "EXTENDED") -> None:
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    ort.InferenceSession(source.read_bytes(), options, providers=["CPUExecutionProvider"])
