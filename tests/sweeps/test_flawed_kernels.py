"""Each typical mistake is caught by the case that is named for it, and the same kernel without it passes."""

from functools import partial

import pytest
from sweeps import flawed_dense_kernels as dense
from sweeps import flawed_kernels as flawed

from onnxval.sweeps.sweep import sweep
from onnxval.testing import assert_agree, cases

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")

FLAWS = [
    (flawed.roi_align, "epsilon clamp", "RoiAlign/zero-size-roi-output-half-pixel"),
    (flawed.roi_align, "epsilon clamp", "RoiAlign/roi-under-one-pixel-output-half-pixel"),
    (flawed.roi_align, "clamp before the bounds test", "RoiAlign/roi-off-map-half-pixel"),
    (flawed.roi_align, "clamp before the bounds test", "RoiAlign/roi-partly-off-map-half-pixel"),
    (flawed.roi_align, "ignored batch index", "RoiAlign/second-image"),
    (flawed.resize, "aligned corners", "Resize/linear-double"),
    (flawed.crop_and_resize, "clamp before the bounds test", "CropAndResize/linear-partly-outside"),
    (flawed.grid_sample, "border for reflection", "GridSample/bilinear-reflection"),
    (flawed.warp_perspective, "reflect for reflect-101", "WarpPerspective/linear-reflect101-1ch-wide"),
    (flawed.warp_perspective, "reflect for reflect-101", "WarpPerspective/nearest-reflect101-3ch-tall"),
    (flawed.instance_norm, "unbiased variance", "InstanceNormalization/two-values"),
    (flawed.instance_norm, "unbiased variance", "InstanceNormalization/odd-long-plane"),
    (flawed.instance_norm, "epsilon outside the root", "InstanceNormalization/tiny-variance"),
    (flawed.instance_norm, "mean of squares", "InstanceNormalization/large-mean"),
    (flawed.instance_norm_infer, "folded mean", "InstanceNormInfer/large-mean"),
    (flawed.non_max_suppression, ">= on the IoU", "NonMaxSuppression/iou-on-threshold"),
    (flawed.non_max_suppression, ">= on the IoU", "NonMaxSuppression/touching-boxes-threshold-zero"),
    (flawed.non_max_suppression, ">= on the score", "NonMaxSuppression/score-on-threshold"),
    (flawed.top_k, "keys in float32", "TopK/int64-beyond-float32"),
    (flawed.preprocess, "ignored channel order", "Preprocess/letterbox-bgr"),
    (dense.softmax, "masked with zero", "Softmax/rows-short-of-a-block"),
    (dense.softmax, "mask off by one", "Softmax/rows-short-of-a-block"),
    (dense.softmax, "no maximum subtracted", "Softmax/large-values"),
    (dense.softmax, "one block for a row", "Softmax/rows-longer-than-a-block"),
    (dense.softmax, "axis ignored", "Softmax/middle-axis"),
    (dense.layer_norm, "padding in the variance", "LayerNormalization/rows-short-of-a-block"),
    (dense.layer_norm, "mean of squares", "LayerNormalization/large-mean"),
    (dense.matmul, "no mask on the inner axis", "MatMul/smaller-than-a-tile"),
    (dense.matmul, "no mask on the rows", "MatMul/rows-past-a-tile"),
    (dense.matmul, "grid rounded down", "MatMul/columns-past-a-tile"),
    (dense.matmul, "sums in the tensor's type", "MatMul/sums-overflow-float16"),
    (dense.add, "broadcast by remainder", "Add/broadcast-channels"),
    (dense.tanh, "exponentials overflow", "Tanh/large-and-special-values"),
    (dense.where, "blended", "Where/large-and-special-values"),
    (dense.reduce_max, "masked with zero", "ReduceMax/all-negative"),
    (dense.conv, "pads in torch's order", "Conv/uneven-padding"),
]


@pytest.mark.parametrize(("kernel", "flaw", "name"), FLAWS, ids=[f"{flaw} in {name}" for _, flaw, name in FLAWS])
def test_a_flaw_is_a_fault_in_its_case(kernel, flaw, name):
    (case,) = cases(name)
    op_type = case.operator.op_type
    assert_agree(case, kernels={op_type: kernel})
    (result,) = sweep([name], kernels={op_type: partial(kernel, flaw=flaw)}).results
    assert (result.outcome, result.blamed) == ("fault", "triton"), result.description


@pytest.mark.parametrize("flaw", ["epsilon clamp", "clamp before the bounds test", "ignored batch index"])
def test_an_ordinary_case_would_miss_the_flaw(flaw):
    (case,) = cases("RoiAlign/several-rois-half-pixel")
    assert_agree(case, kernels={"RoiAlign": partial(flawed.roi_align, flaw=flaw)})


def test_an_edge_on_the_last_pixel_is_a_flip_and_binary_fractions_agree():
    kernels = {"Resize": flawed.crop_and_resize}
    report = sweep(["CropAndResize/linear-binary-fractions", "CropAndResize/linear-edge-on-last-row"], kernels=kernels)
    exact, edge = (result.outcome for result in report.results)
    assert exact in ("identical", "rounding")
    assert edge == "flip"
    (case,) = cases("CropAndResize/linear-edge-on-last-row")
    assert_agree(case, kernels=kernels, allow_flips=True)
    with pytest.raises(AssertionError, match="flip"):
        assert_agree(case, kernels=kernels)
