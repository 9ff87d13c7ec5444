"""Each reported divergence gets its verdict, node, side, cause and cure. Those that were fixed raise no alarm."""

import numpy as np
import pytest

import onnxval
import reported
from reported import require_difference, run_plainly

OPTIMIZERS = "cpu:opt=none,cpu"
GPU = "cpu,cuda"


def judged(providers, model, inputs):
    return onnxval.compare(model, providers, inputs).comparisons[0]


def diverging(providers, case):
    require_difference(providers, *case())
    return judged(providers, *case())


@pytest.mark.parametrize(
    ("case", "region", "passes"),
    [
        (reported.double_qdq_removal, "q1 dq1 q2 dq2", "DoubleQDQPairsRemover"),
        (reported.pad_maxpool_fusion, "pad pool", "Pad_Fusion"),
        (
            reported.layernorm_keepdims0_fusion,
            "mean centre square variance guard root divide scale shift",
            "LayerNormFusionL1 LayerNormFusionL2 SimplifiedLayerNormFusion",
        ),
    ],
)
def test_a_wrong_fusion_is_blamed_whole_and_cured(case, region, passes):
    found = diverging(OPTIMIZERS, case)
    first = found.first_divergent
    assert (found.verdict, first.provider, first.cause, first.confirmed) == ("fault", "cpu", "optimizer", True)
    assert first.region == found.faults == region.split()
    assert first.optimizers and set(first.optimizers) <= set(passes.split())
    assert found.cure.provider == f"cpu:disable={'+'.join(first.optimizers)}"
    assert onnxval.compare(case()[0], ["cpu:opt=none", found.cure.provider], case()[1]).exit_code == 0


def test_a_fused_pool_that_rounds_ties_the_other_way_is_a_flip():
    found = diverging(OPTIMIZERS, reported.qdq_avgpool_off_by_one)
    assert (found.verdict, found.first_divergent.node, found.faults) == ("flip", "quantize", [])
    assert found.flips[0].kind == "round"
    assert found.cure.provider == "cpu:disable=QDQSelectorActionTransformer"


@pytest.mark.parametrize("case", [reported.lpnorm_l1_signed, reported.resize_cubic_to_one_pixel])
@pytest.mark.parametrize("providers", ["cpu,reference", "reference,cpu"])
def test_the_reference_is_blamed_on_either_side(case, providers):
    found = diverging(providers, case)
    first = found.first_divergent
    assert (found.verdict, found.faults, first.provider, first.cause) == ("fault", ["suspect"], "reference", "kernel")


@pytest.mark.parametrize(
    ("providers", "case", "tolerance", "verdicts"),
    [
        (OPTIMIZERS, reported.pad_avgpool_fusion, 1e-5, "identical rounding"),
        pytest.param(GPU, reported.instancenorm_fp16, 0.05, "identical rounding precision", marks=pytest.mark.cuda),
        pytest.param(GPU, reported.nms_tied_scores, 0, "identical", marks=pytest.mark.cuda),
        pytest.param(GPU, reported.topk_long_rows_ties, 0, "identical", marks=pytest.mark.cuda),
        pytest.param(GPU, reported.resize_cubic_antialias, 1e-5, "rounding", marks=pytest.mark.cuda),
    ],
)
def test_a_fixed_bug_raises_no_alarm(providers, case, tolerance, verdicts):
    if not np.allclose(*(run_plainly(each, *case()) for each in providers.split(",")), rtol=0, atol=tolerance):
        pytest.skip("the installed ONNX Runtime still has this bug")
    found = judged(providers, *case())
    assert found.verdict in verdicts.split()
    assert (found.faults, found.cure) == ([], None)


@pytest.mark.cuda
def test_tf32_is_precision_and_confirmed():
    found = diverging(GPU, reported.matmul_tf32)
    first = found.first_divergent
    assert (found.verdict, first.node, first.provider, first.cause) == ("precision", "suspect", "cuda", "tf32")
    assert first.confirmed


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("case", "cause", "undefined"),
    [
        (reported.cast_negative_to_uint32, "kernel", True),
        (reported.reducemin_all_inf, "kernel", False),
        (reported.scatternd_duplicate_indices, "nondeterminism", True),
    ],
)
def test_a_cuda_kernel_is_blamed_and_moved_to_the_cpu(case, cause, undefined):
    if cause == "nondeterminism" and len({run_plainly("cuda", *case()).tobytes() for _ in range(8)}) == 1:
        pytest.skip("CUDA does not vary from run to run here")
    found = diverging(GPU, case)
    first = found.first_divergent
    assert (found.verdict, found.faults, first.provider, first.cause) == ("fault", ["suspect"], "cuda", cause)
    assert bool(first.undefined) == undefined
    assert found.cure.provider == "cuda:cpu=suspect"


@pytest.mark.parametrize(
    "case",
    [
        reported.cast_negative_to_uint32,
        reported.instancenorm_fp16,
        reported.matmul_tf32,
        reported.nms_tied_scores,
        reported.reducemin_all_inf,
        reported.resize_cubic_antialias,
        reported.scatternd_duplicate_indices,
        reported.topk_long_rows_ties,
    ],
)
def test_the_cpu_is_cleared_in_the_cuda_cases(case):
    """Otherwise it would take CUDA's blame."""
    found = judged("cpu,cpu", *case())
    assert (found.verdict, found.coverage.judged) == ("identical", found.coverage.nodes)
