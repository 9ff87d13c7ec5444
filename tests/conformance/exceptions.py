"""The conformance cases whose stored results the table does not give, with reasons. docs/operators.md lists them."""

_ALIGN_CORNERS = "ONNX Runtime, like the table, aligns corners to the whole output length; the case uses length × scale"
_ABSORBED = "the expansion's own sum rounds 1 + ε to 1, on ONNX Runtime too; LogSoftmax as one node passes"
_NOISE = "the stored result has rounding noise of 2e-7 where the exact one, and the table's, is 0"
_TIE = "one value is a tie in float32 and not in float64, so it rounds to the next level"

# Patterns of names. These cases must give ONNX Runtime's results instead, whichever version of onnx has or mends them.
LIKE_ORT = {
    "test_resize_downsample_scales_linear_align_corners": _ALIGN_CORNERS,
    "test_resize_downsample_scales_cubic_align_corners": _ALIGN_CORNERS,
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "the case counts what `ceil_mode` adds beyond the padding; ONNX Runtime, like the table, does not"
    ),
    "test_logsoftmax_small_log_probability_*_expanded": _ABSORBED,
    "test_logsoftmax_small_log_probability_*_expanded_ver18": _ABSORBED,
}
IN_ANY_TYPE = {
    "test_dft_inverse": _NOISE,
    "test_dft_inverse_opset19": _NOISE,
    "test_attention_4d_causal_fp16_expanded": (
        "2 of 192 float16 values are two ULPs off: the case rounds inside Softmax, the table only after it"
    ),
}
IN_FLOAT64 = {"test_dynamicquantizelinear": _TIE, "test_dynamicquantizelinear_expanded": _TIE}
