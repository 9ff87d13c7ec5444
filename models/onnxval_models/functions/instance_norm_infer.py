# mypy: ignore-errors
"""InstanceNormInfer: instance normalisation with given statistics, computed in float32 and rounded once."""

from onnxscript import FLOAT, script

from onnxval_models.functions.opsets import onnxval, op


@script(onnxval, default_opset=op)
def InstanceNormInfer(x, mean, variance, gamma, beta, epsilon: float):
    """x is [N, C, ...]; mean and variance are [N, C]; gamma and beta are [C], or both empty."""
    planes = op.Concat(op.Shape(x, end=2), op.Pow(op.Shape(x, start=2), 0), axis=0)
    centred = op.Cast(x, to=FLOAT.dtype) - op.Reshape(op.Cast(mean, to=FLOAT.dtype), planes)
    deviation = op.Sqrt(op.Cast(variance, to=FLOAT.dtype) + op.Constant(value_float=epsilon))
    if op.Shape(gamma) + op.Shape(beta) == 0:
        y = centred / op.Reshape(deviation, planes)
    else:
        # Both pads add nothing here. They keep this branch well-formed in a call that takes the other one.
        missing = op.Concat(op.Constant(value_ints=[0]), op.Shape(x, start=1, end=2) - op.Shape(gamma), axis=0)
        gain = op.Pad(op.Cast(gamma, to=FLOAT.dtype), missing) / deviation
        shift = op.Expand(op.Pad(op.Cast(beta, to=FLOAT.dtype), missing), op.Shape(gain))
        y = centred * op.Reshape(gain, planes) + op.Reshape(shift, planes)
    return op.CastLike(y, x), op.Identity(mean), op.Identity(variance)
