"""The conformance cases that the table is known to fail, each with its reason. docs/operators.md lists them."""

_ALIGN_CORNERS = "ONNX Runtime, like the table, aligns corners to the whole output length; the case uses length × scale"
_TIE = "one value is a tie in float32 and not in float64, so it rounds to the next level"

IN_ANY_TYPE = {
    "test_resize_downsample_scales_linear_align_corners": _ALIGN_CORNERS,
    "test_resize_downsample_scales_cubic_align_corners": _ALIGN_CORNERS,
    "test_attention_4d_causal_fp16_expanded": (
        "2 of 192 float16 values are two ULPs off: the case rounds inside Softmax, the table only after it"
    ),
}
IN_FLOAT64 = {"test_dynamicquantizelinear": _TIE, "test_dynamicquantizelinear_expanded": _TIE}
