"""The trained models of docs/models.md. A maker writes a model to a path and returns inputs for it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from real_models import speech, text, variants, vision
from real_models.sources import Inputs

Maker = Callable[[Path], Inputs]


def make(name: str, folder: Path) -> None:
    np.savez(folder / f"{name}.npz", **MAKERS[name](folder / f"{name}.onnx"))


def _from(source: str, convert: Callable[[Path, Path], None]) -> Maker:
    """A variant of another row, which is made first if it is not in the folder."""

    def maker(path: Path) -> Inputs:
        inputs = path.with_name(f"{source}.npz")
        if not inputs.exists():
            make(source, path.parent)
        convert(inputs.with_suffix(".onnx"), path)
        return dict(np.load(inputs))

    return maker


MAKERS: dict[str, Maker] = {
    "centerface_nms": vision.centerface,
    "centerface_fp16": _from("centerface_nms", variants.float16),
    "centerface_qdq": _from("centerface_nms", partial(variants.static_int8, form="QDQ")),
    "centerface_qoperator": _from("centerface_nms", partial(variants.static_int8, form="QOperator")),
    "centerface_fused": _from("centerface_nms", variants.saved_by_ort),
    "ppocr": vision.text_detector,
    "ppocr_reader": vision.text_reader,
    "ppocr_orientation": vision.text_orientation,
    "resnet50": vision.resnet50,
    "detr": partial(vision.detr, 800),
    "detr_int8": _from("detr", partial(variants.dynamic_int8, operators=["MatMul"])),
    "detr_256": partial(vision.detr, 256),
    "detr_256_int8": _from("detr_256", partial(variants.dynamic_int8, operators=["MatMul"])),
    "dinov2": vision.dinov2,
    "dinov2_fp16": _from("dinov2", variants.float16),
    "minilm": partial(text.minilm, "onnx/model.onnx"),
    "minilm_int8": partial(text.minilm, "onnx/model_quantized.onnx"),
    "minilm_int8_fused": _from("minilm_int8", variants.saved_by_ort),
    "minilm_4bit": _from("minilm", variants.four_bits),
    "minilm_bert": _from("minilm", variants.bert_optimized),
    "minilm_bert_mha": _from("minilm", partial(variants.bert_optimized, multi_head=True)),
    "minilm_bert_fp16": _from("minilm_bert", variants.float16),
    "minilm_bert_int8": _from("minilm_bert", variants.dynamic_int8),
    "t5_encoder": text.t5_encoder,
    "distilgpt2": partial(text.language_model, "distilbert/distilgpt2", 18),
    "smollm2_opset23": partial(text.language_model, "HuggingFaceTB/SmolLM2-135M-Instruct", 23),
    "whisper_encoder": speech.whisper_encoder,
    "whisper_encoder_fused": _from("whisper_encoder", variants.onnxscript_fused),
    "wav2vec2": speech.wav2vec2,
    "silero_vad": speech.silero_step,
    "silero_vad_sequence": speech.silero_sequence,
    "silero_vad_int8": _from("silero_vad_sequence", partial(variants.dynamic_int8, operators=["LSTM"])),
    "piper": speech.piper,
    "kokoro_int8": speech.kokoro,
}
