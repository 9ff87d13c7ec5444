# mypy: ignore-errors
"""Preprocess: uint8 NHWC images to normalised float32 NCHW, stretched or letterboxed."""

from collections.abc import Sequence

from onnxscript import DOUBLE, FLOAT, INT64, script

from onnxval_models.functions.opsets import onnxval, op

RESIZES = ["stretch", "letterbox"]
CHANNELS = ["rgb", "bgr"]
WORDS = RESIZES + CHANNELS
STRETCH, LETTERBOX, RGB, BGR = range(len(WORDS))


@script(onnxval, default_opset=op)
def Preprocess(
    images,
    size: Sequence[int],
    resize: str,
    channels: str,
    divisor: float,
    mean: Sequence[float],
    std: Sequence[float],
    pad: Sequence[float],
):
    """images is [N, H, W, 3]; "bgr" reverses its channels. mean, std and pad are in the output's channel order."""
    # Before opset 19, Equal cannot compare strings. Unique numbers them in order, and ONNX Runtime folds it.
    chosen = op.Concat(
        op.Unsqueeze(op.Constant(value_string=resize), [0]),
        op.Unsqueeze(op.Constant(value_string=channels), [0]),
        axis=0,
    )
    _words, _first, numbers, _counts = op.Unique(op.Concat(op.Constant(value_strings=WORDS), chosen, axis=0), sorted=0)
    letterbox = op.Gather(numbers, -2) == LETTERBOX
    reverse = op.Gather(numbers, -1) == BGR

    # Sizes are [height, width]. They are rounded in float64, as Python pipelines round them.
    target = op.Constant(value_ints=size)
    source = op.Cast(op.Shape(images, start=1, end=3), to=DOUBLE.dtype)
    ratio = op.ReduceMin(op.Cast(target, to=DOUBLE.dtype) / source)
    content = op.Where(letterbox, op.Max(op.Cast(op.Round(source * ratio), to=INT64.dtype), 1), target)
    before = (target - content) / 2
    scale = op.Cast(content, to=FLOAT.dtype) / op.Cast(source, to=FLOAT.dtype)
    last = op.Cast(source, to=FLOAT.dtype) - 1.0

    rows = op.Cast(op.Range(0, op.Gather(content, 0), 1), to=FLOAT.dtype)
    y = op.Clip((rows + 0.5) / op.Gather(scale, 0) - 0.5, 0.0, op.Gather(last, 0))
    top = op.Gather(images, op.Cast(op.Floor(y), to=INT64.dtype), axis=1)
    bottom = op.Gather(images, op.Cast(op.Ceil(y), to=INT64.dtype), axis=1)
    columns = op.Cast(op.Range(0, op.Gather(content, 1), 1), to=FLOAT.dtype)
    x = op.Clip((columns + 0.5) / op.Gather(scale, 1) - 0.5, 0.0, op.Gather(last, 1))
    left = op.Cast(op.Floor(x), to=INT64.dtype)
    right = op.Cast(op.Ceil(x), to=INT64.dtype)

    # a + t·(b − a) keeps a solid colour exactly, which Resize's sum of four products does not.
    across = op.Unsqueeze(x - op.Floor(x), [1])
    top_left = op.Cast(op.Gather(top, left, axis=2), to=FLOAT.dtype)
    upper = top_left + across * (op.Cast(op.Gather(top, right, axis=2), to=FLOAT.dtype) - top_left)
    bottom_left = op.Cast(op.Gather(bottom, left, axis=2), to=FLOAT.dtype)
    lower = bottom_left + across * (op.Cast(op.Gather(bottom, right, axis=2), to=FLOAT.dtype) - bottom_left)
    levels = op.Transpose(upper + op.Unsqueeze(y - op.Floor(y), [1, 2]) * (lower - upper), perm=[0, 3, 1, 2])
    if reverse:
        levels = op.Gather(levels, [2, 1, 0], axis=1)
    if letterbox:
        unpadded = op.Constant(value_ints=[0, 0])
        margins = op.Concat(unpadded, before, unpadded, (target - content) - before, axis=0)
        # No level is negative, so −1 marks the padding, which has a colour for each channel.
        marked = op.Pad(levels, margins, -1.0)
        levels = op.Where(marked < 0.0, op.Reshape(op.Constant(value_floats=pad), [3, 1, 1]), marked)

    centred = levels / op.Constant(value_float=divisor) - op.Reshape(op.Constant(value_floats=mean), [3, 1, 1])
    return centred / op.Reshape(op.Constant(value_floats=std), [3, 1, 1])
