# mypy: ignore-errors
"""WarpPerspective: OpenCV's `warpPerspective` with `WARP_INVERSE_MAP`, over a batch of matrices."""

import math
from collections.abc import Sequence

from onnxscript import FLOAT, INT32, INT64, script

from onnxval_models.functions.opsets import onnxval, op

INTERPOLATIONS = ["nearest", "linear", "cubic", "lanczos4"]
BORDERS = ["constant", "replicate", "reflect", "reflect101", "wrap"]
LAYOUTS = ["NCHW", "NHWC"]
WORDS = INTERPOLATIONS + BORDERS + LAYOUTS
NEAREST, LINEAR, CUBIC, LANCZOS4, CONSTANT, REPLICATE, REFLECT, REFLECT101, WRAP, NCHW, NHWC = range(len(WORDS))

# Coordinates are held within ±2²⁴, so that the horizon's infinities and NaNs become integers alike everywhere.
FAR = 2.0**24
# Lanczos weights divide by the distance to a tap, so the fraction stays this far from 0 and 1.
NEAR = 2.0**-24
ALMOST_ONE = 1 - NEAR
QUARTER_PI = math.pi / 4


@script(onnxval, default_opset=op)
def WarpPerspective(
    images,
    matrices,
    index,
    size: Sequence[int],
    interpolation: str,
    border: str,
    border_value: float,
    layout: str,
    zero_point: int,
):
    """matrices is [M, 3, 3] and maps an output pixel to its source; index is [M], or empty for image i to matrix i."""
    # Before opset 19, Equal cannot compare strings. Unique numbers them in order, and ONNX Runtime folds it.
    chosen = op.Concat(
        op.Unsqueeze(op.Constant(value_string=interpolation), [0]),
        op.Unsqueeze(op.Constant(value_string=border), [0]),
        op.Unsqueeze(op.Constant(value_string=layout), [0]),
        axis=0,
    )
    _words, _first, numbers, _counts = op.Unique(op.Concat(op.Constant(value_strings=WORDS), chosen, axis=0), sorted=0)
    method = op.Gather(numbers, -3)
    edge = op.Gather(numbers, -2)
    planar = op.Gather(numbers, -1) == NCHW
    if planar:  # noqa: SIM108 (onnxscript has no conditional expression)
        interleaved = op.Transpose(images, perm=[0, 2, 3, 1])
    else:
        interleaved = op.Identity(images)

    # Both axes go together from here: coordinates are [2, M, height, width], x first.
    target = op.Constant(value_ints=size)
    rows = op.Unsqueeze(op.Cast(op.Range(0, op.Gather(target, 0), 1), to=FLOAT.dtype), [1])
    columns = op.Cast(op.Range(0, op.Gather(target, 1), 1), to=FLOAT.dtype)
    entries = op.Unsqueeze(op.Transpose(matrices, perm=[2, 1, 0]), [3, 4])
    upper = op.Gather(entries, [0, 1], axis=1)
    lower = op.Gather(entries, [2], axis=1)
    projected = (op.Gather(upper, 0) * columns + op.Gather(upper, 1) * rows) + op.Gather(upper, 2)
    divided = projected / ((op.Gather(lower, 0) * columns + op.Gather(lower, 1) * rows) + op.Gather(lower, 2))
    coordinates = op.Min(op.Where(divided > -FAR, divided, -FAR), FAR)

    # Offsets and weights gain a first axis: the K taps along one image axis.
    base = op.Floor(coordinates)
    fraction = coordinates - base
    if method == NEAREST:
        taps = op.Unsqueeze(op.Round(coordinates), [0])
        weights = op.Reshape(op.Constant(value_floats=[1.0, 1.0]), [1, 2, 1, 1, 1])
    elif method == LINEAR:
        taps = base + op.Reshape(op.Constant(value_floats=[0.0, 1.0]), [2, 1, 1, 1, 1])
        weights = op.Concat(op.Unsqueeze(1.0 - fraction, [0]), op.Unsqueeze(fraction, [0]), axis=0)
    elif method == CUBIC:
        four = op.Reshape(op.Constant(value_floats=[-1.0, 0.0, 1.0, 2.0]), [4, 1, 1, 1, 1])
        taps = base + four
        reach = op.Abs(fraction - four)
        # Keys' kernel with A = −0.75, factored so that it is exactly 0 at whole distances.
        inner = (reach - 1.0) * ((1.25 * reach - 1.0) * reach - 1.0)
        outer = (reach - 1.0) * ((-0.75 * (reach - 2.0)) * (reach - 2.0))
        weights = op.Where(reach <= 1.0, inner, outer)
    else:
        eight = op.Reshape(op.Constant(value_floats=[-3.0, -2.0, -1.0, 0.0, 1.0, 2.0, 3.0, 4.0]), [8, 1, 1, 1, 1])
        signs = op.Reshape(op.Constant(value_floats=[-1.0, 1.0, -1.0, 1.0, -1.0, 1.0, -1.0, 1.0]), [8, 1, 1, 1, 1])
        taps = base + eight
        distance = op.Clip(fraction, NEAR, ALMOST_ONE) - eight
        # sin(π·distance) is the same at every tap but for its sign, so normalising cancels it.
        window = (signs * op.Sin(QUARTER_PI * distance)) / (distance * distance)
        weights = window / op.ReduceSum(window, [0])

    shape = op.Shape(interleaved)
    extent = op.Cast(op.Reshape(op.Gather(shape, [2, 1]), [2, 1, 1, 1]), to=INT32.dtype)
    wanted = op.Cast(taps, to=INT32.dtype)
    if edge == REFLECT:
        turn = op.Mod(wanted, 2 * extent)
        found = op.Min(turn, (2 * extent - 1) - turn)
    elif edge == REFLECT101:
        period = op.Max(2 * extent - 2, 1)
        turn = op.Mod(wanted, period)
        found = op.Min(turn, period - turn)
    elif edge == WRAP:
        found = op.Mod(wanted, extent)
    else:
        found = op.Min(op.Max(wanted, 0), extent - 1)

    # Samples are [K, K, M, height, width, C], the row tap first.
    count = op.Shape(matrices, end=1)
    in_order = op.Range(0, op.Gather(count, 0), 1)
    source = op.Reshape(op.Slice(op.Concat(op.Cast(index, to=INT64.dtype), in_order, axis=0), [0], count), [-1, 1, 1])
    positions = op.Cast(found, to=INT64.dtype)
    row_starts = (source * op.Gather(shape, 1) + op.Gather(positions, [1], axis=1)) * op.Gather(shape, 2)
    gathered = op.Gather(op.Flatten(interleaved, axis=3), row_starts + op.Gather(positions, 0, axis=1))
    offset = op.Cast(op.Constant(value_int=zero_point), to=FLOAT.dtype)
    samples = op.Cast(gathered, to=FLOAT.dtype) - offset
    if edge == CONSTANT:
        within = op.Unsqueeze(op.Equal(found, wanted), [5])
        inside = op.And(op.Gather(within, [1], axis=1), op.Gather(within, 0, axis=1))
        samples = op.Where(inside, samples, op.Constant(value_float=border_value))

    shares = op.Unsqueeze(weights, [5])
    lines = op.ReduceSum(samples * op.Gather(shares, 0, axis=1), [1], keepdims=0)
    blended = op.ReduceSum(lines * op.Gather(shares, 1, axis=1), [0], keepdims=0)

    # A function cannot ask for its input's type, so see what that type makes of 0.5 and of −1.
    if op.Cast(op.CastLike(op.Constant(value_float=0.5), images), to=FLOAT.dtype) == 0.0:
        signed = op.Cast(op.CastLike(op.Constant(value_int=-1), images), to=FLOAT.dtype) < 0.0
        lowest = -128.0 * op.Cast(signed, to=FLOAT.dtype)
        blended = op.Clip(op.Round(blended) + offset, lowest, lowest + 255.0)
    warped = op.CastLike(blended, images)
    if planar:
        warped = op.Transpose(warped, perm=[0, 3, 1, 2])
    return warped
