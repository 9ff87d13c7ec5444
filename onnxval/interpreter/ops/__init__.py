"""The operators, a family a module. Importing this package fills `OPERATORS`."""

from onnxval.interpreter.ops import (  # noqa: F401
    activations,
    creation,
    custom,
    elementwise,
    grid_sample,
    indexing,
    linear,
    nms,
    normalization,
    pooling,
    quantization,
    quantized,
    reduction,
    resize,
    roi_align,
    sequences,
    shapes,
)
