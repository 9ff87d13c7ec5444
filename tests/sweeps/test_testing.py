import contextlib

import numpy as np
import pytest
import torch
from sweeps.flawed_kernels import instance_norm, instance_norm_infer

import onnxval
from graphs import normal, parse
from onnxval.errors import InputError
from onnxval.ops import Unsupported
from onnxval.testing import UnsupportedCase, assert_agree, cases
from onnxval_ops.roi_align import roi_align

SQUARE = parse("(float[2,50] x) => (float[2,50] y) { y = Mul(x, x) }")
X = {"x": normal(2, 50)}


def square_with_gain(gain):
    return {"Mul": lambda a, b: a * b * gain}


@pytest.mark.parametrize("case", cases("InstanceNormalization/*float16", "InstanceNormalization/random-0"))
def test_a_users_kernel_in_five_lines(case, request):
    assert_agree(case, kernels={"InstanceNormalization": instance_norm})
    assert request.node.callspec.id == case.id


def test_a_kernel_can_ask_for_the_opset():
    def by_opset(*inputs, opset, **attributes):
        attributes.setdefault("coordinate_transformation_mode", "half_pixel" if opset >= 16 else "output_half_pixel")
        return roi_align(*inputs, **attributes)

    for case in cases("RoiAlign/opset-10", "RoiAlign/second-image"):
        assert_agree(case, kernels={"RoiAlign": by_opset}, exact=True)
    with pytest.raises(AssertionError, match="RoiAlign is wrong on triton"):
        assert_agree(*cases("RoiAlign/opset-10"), kernels={"RoiAlign": roi_align})


def test_the_default_policy_reports_the_worst_element():
    assert_agree(SQUARE, inputs=X, kernels=square_with_gain(1))
    worst = r"100 of 100 elements of y .* at \[\d+, \d+\], [\d.e-]+ on triton should be [\d.e-]+ \(±[\d.e-]+ allowed\)"
    with pytest.raises(AssertionError, match=worst):
        assert_agree(SQUARE, inputs=X, kernels=square_with_gain(1.0001))


def test_exact_fails_on_rounding():
    (case,) = cases("InstanceNormalization/rank-4-float32")
    with pytest.raises(AssertionError, match=r"tensor y: \d+ of 210 elements differ; worst at .* allowance 0"):
        assert_agree(case, kernels={"InstanceNormalization": instance_norm}, exact=True)
    with pytest.raises(AssertionError, match=r"rounding.*\n.*allowance 0"):
        assert_agree(case.model, inputs=case.inputs, kernels={"InstanceNormalization": instance_norm}, exact=True)
    assert_agree(SQUARE, ["cpu", "cpu:opt=none"], X, exact=True)


@pytest.mark.parametrize(("gain", "rtol", "verdict"), [(1.0001, 2e-4, "fault"), (1, 0, "identical")])
def test_a_tolerance_gives_the_verdict_of_the_command(gain, rtol, verdict):
    options = {"inputs": X, "kernels": square_with_gain(gain), "rtol": {"y": rtol}}
    assert onnxval.compare(SQUARE, "cpu,triton", **options).verdict == verdict
    with pytest.raises(AssertionError, match="Mul_0 is wrong") if verdict == "fault" else contextlib.nullcontext():
        assert_agree(SQUARE, **options)


def test_a_tolerance_takes_the_options_for_inputs_and_providers():
    assert_agree(SQUARE, ["cpu", "reference"], atol=0, iterations=2, val_range=(1, 2), timeout=60)
    with pytest.raises(Exception, match=r"missing\.so"):
        assert_agree(SQUARE, ["cpu", "cpu:opt=none"], X, atol=0, custom_op_libraries=["missing.so"])


def test_a_tolerance_applies_to_a_twin():
    twin = parse("(float16[2,50] x) => (float16[2,50] y) { y = Mul(x, x) }")
    assert_agree(SQUARE, ["cpu"], X, against=twin, rtol=2e-3, atol=1e-7)
    with pytest.raises(AssertionError, match="outside"):
        assert_agree(SQUARE, ["cpu"], X, against=twin, rtol=1e-5)


def test_levels_on_a_case():
    # ONNX Runtime truncates what onnx.reference rounds.
    (case,) = cases("Resize/linear-uint8")
    assert_agree(case, ["cpu", "reference"], levels=1, mean_levels=0.6)
    with pytest.raises(AssertionError, match="the mean difference is"):
        assert_agree(case, ["cpu", "reference"], levels=1)


def test_cross_check_measures_against_float64():
    model = parse("(float[4,3000] x) => (float[4,1] y) { y = ReduceSum(x, axes) }", axes=np.int64([1]))
    inputs = {"x": 1 + normal(4, 3000)}

    def summing_in(dtype):
        return {"ReduceSum": lambda x, axes: x.to(dtype).sum(1, keepdim=True).float()}

    assert_agree(model, inputs=inputs, kernels=summing_in(torch.float64), cross_check="strict")
    with pytest.raises(AssertionError, match="cross-check at 10/2/2"):
        assert_agree(model, inputs=inputs, kernels=summing_in(torch.float16), cross_check="loose")


def test_instance_norm_infer_is_also_held_to_its_cross_check():
    def two_ulps_high(*inputs, epsilon):
        y, mean, variance = instance_norm_infer(*inputs, epsilon=epsilon)
        return y * (1 + 2**-22), mean, variance

    (case,) = cases("InstanceNormInfer/no-gamma-and-beta-float32")
    with pytest.raises(AssertionError, match=r"cross-check at 5/1\.5/1\.5"):
        assert_agree(case, kernels={"InstanceNormInfer": two_ulps_high})


@pytest.mark.parametrize("policy", [{}, {"atol": 1}])
def test_nothing_passes_without_the_kernel_running(policy):
    def declines(*inputs, **attributes):
        raise Unsupported

    with pytest.raises(AssertionError, match="never ran"):
        assert_agree(SQUARE, inputs=X, kernels={"Add": torch.add}, **policy)
    with pytest.raises(UnsupportedCase, match="fell back to torch"):
        assert_agree(*cases("TopK/largest"), ["cpu", "triton"], **policy)
    with pytest.raises(UnsupportedCase, match="fell back to triton"):
        assert_agree(*cases("RoiAlign/second-image"), kernels={"RoiAlign": declines}, **policy)
    with pytest.raises(UnsupportedCase, match="no kernel was given"):
        assert_agree(*cases("RoiAlign/second-image"), kernels={"Resize": declines}, **policy)


@pytest.mark.parametrize("policy", [{}, {"atol": 1}])
def test_a_kernel_that_raises_or_has_the_wrong_shape_fails(policy):
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        assert_agree(SQUARE, inputs=X, kernels={"Mul": lambda a, b: 1 / 0}, **policy)
    with pytest.raises(AssertionError, match="shape"):
        assert_agree(SQUARE, inputs=X, kernels={"Mul": lambda a, b: (a * b)[:1]}, **policy)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exact": True, "atol": 1}, "choose one policy"),
        ({"mean_levels": 1}, "give levels too"),
        ({"levels": -1}, "0 or more"),
        ({"atol": {"z": 1}}, "outputs are y"),
        ({"cross_check": 2}, "three positive ratios"),
        ({"levels": 1, "score_threshold": 0.5}, "leave out score_threshold"),
        ({"atol": 1, "timeout": -1}, "not a number of seconds"),
    ],
)
def test_a_senseless_policy_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        assert_agree(SQUARE, ["cpu", "reference"], X, **options)
