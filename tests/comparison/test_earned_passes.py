"""A pass is earned: what was not checked, or could not be, never reads as right."""

import numpy as np
import pytest
import torch

import onnxval
from graphs import normal, parse
from onnxval.audit import bodies
from onnxval.ops import oracle
from onnxval.testing import assert_agree
from scripted import Scripted, as_tf32, gain, one_ulp_up

CHAIN = """(float[16,64] x) => (float[16,64] y) {
    [product] a = MatMul(x, w)
    [squash] b = Tanh(a)
    [scale] y = Mul(b, x)
}"""
X = {"x": normal(16, 64)}
LOOP = """(float[8] x) => (float[8] y) {
    [loop] y = Loop(trips, yes, x) <body = body (int64 i, bool go, float[8] state) => (bool more, float[8] next) {
        more = Identity(go)
        [count] position = Cast<to=1>(i)
        [squash] squashed = Tanh(position)
        [step] next = Add(squashed, state)
    }>
}"""
BRANCH = """(float[8] x, bool go) => (float[8] y) {
    [branch] y = If(go) <
        then_branch = then () => (float[8] t) { [squash] t = Tanh(x) },
        else_branch = else () => (float[8] e) { e = Neg(x) }>
}"""


def chain():
    return parse(CHAIN, w=normal(64, 64, seed=1) / 8)


def compare(candidate, model=None, inputs=X, **options):
    return onnxval.compare(model or chain(), [Scripted("healthy"), candidate], inputs, **options)


def failing_oracle(monkeypatch, op_type, error):
    estimate = oracle.estimate

    def failing(node, *arguments):
        if node.op_type == op_type:
            raise error
        return estimate(node, *arguments)

    monkeypatch.setattr(oracle, "estimate", failing)


@pytest.mark.parametrize(
    "error", [RuntimeError("no such kernel"), MemoryError(), torch.OutOfMemoryError("full"), KeyError(1)]
)
def test_an_oracle_that_fails_clears_nothing(monkeypatch, error):
    failing_oracle(monkeypatch, "Tanh", error)
    report = compare(Scripted(changes={"b": gain(1.00005)}))
    (found,) = report.comparisons
    assert (found.verdict, report.exit_code, found.coverage.judged) == ("inconclusive", 3, 2)
    assert type(error).__name__ in found.summary and found.nodes[1].status == "unjudged"


def test_a_failure_of_the_oracle_inside_a_branch_counts(monkeypatch):
    failing_oracle(monkeypatch, "Tanh", RuntimeError())
    assert compare(Scripted(), parse(BRANCH), {"x": normal(8), "go": np.array(True)}).verdict == "inconclusive"


@pytest.mark.parametrize("action", ["load", "tap"])
def test_a_branch_that_cannot_be_judged_is_inconclusive(action):
    candidate = Scripted(refuses=lambda tried, runtime, model: tried == action and len(model.inputs) == 1)
    (found,) = compare(candidate, parse(BRANCH), {"x": normal(8), "go": np.array(True)}).comparisons
    assert found.verdict == "inconclusive" and "its subgraph" in found.summary


def test_a_fault_in_the_last_of_many_iterations_is_found():
    def late(value, call):
        return value * 1.0001 if late.position == 99 else value

    def remember(value, call):
        late.position = value.item()
        return value

    model = parse(LOOP, trips=np.int64(100), yes=np.array(True))
    candidate = Scripted(changes={"position": remember, "squashed": late})
    (found,) = compare(candidate, model, {"x": normal(8)}, explain=False).comparisons
    assert found.faults == ["loop/squash"] and found.first_divergent.description.endswith("in iteration 99")


def test_a_loop_whose_condition_is_folded_is_judged_without_running_each_iteration_twice(monkeypatch):
    untouched, runs = bodies.untouched, []
    monkeypatch.setattr(bodies, "untouched", lambda body: runs.append(body) or untouched(body))
    model = parse(LOOP.replace("Identity(go)", "Not(no)"), trips=np.int64(20), yes=np.array(True), no=np.array(False))
    (found,) = onnxval.compare(model, "cpu,cpu", {"x": normal(8)}, timeout=60).comparisons
    assert (found.verdict, found.coverage.judged) == ("identical", found.coverage.nodes) and len(runs) == 2


def test_ort_cpu_does_not_vouch_for_an_operator_that_the_oracle_lacks():
    model = parse("(float[1,1,4,4] x) => (float[1,4,9] y) { a = Relu(x) [odd] y = com.microsoft.Inverse(a) }")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    inputs = {"x": np.float32(np.eye(4) + 0.1)[None, None]}
    report = onnxval.compare(model, "cpu:opt=none,cpu", inputs)
    (found,) = report.comparisons
    assert (report.exit_code, vars(found.coverage)) == (
        0,
        {"nodes": 2, "judged": 1, "agreed": 1, "samples": 1, "samples_judged": 1},
    )
    assert found.nodes[1].status == "unjudged" and "no definition of Inverse" in found.not_inspected[0]
    assert onnxval.compare(model, "cpu:opt=none,cpu", inputs, strict=True).exit_code == 3


@pytest.mark.parametrize("repeat", [1, 5])
@pytest.mark.parametrize("period", [2, 3, 7])
def test_a_kernel_that_is_wrong_on_some_calls_is_caught(period, repeat):
    candidate = Scripted(changes={"b": gain(1.0001, lambda call: call % period == 0)})
    first = compare(candidate, repeat=repeat).comparisons[0].first_divergent
    assert (first.node, first.cause) == ("squash", "nondeterminism")


def test_repeating_finds_a_bad_call_after_good_ones():
    def bad_later():
        return Scripted(changes={"b": gain(1.0001, lambda call: call == 7)})

    assert [compare(bad_later(), repeat=repeat).exit_code for repeat in (1, 5)] == [0, 1]


def test_a_right_tapped_run_does_not_clear_a_different_untouched_one():
    (found,) = compare(Scripted(changes={"b": gain(1.0001, lambda call: call == 0)})).comparisons
    assert (found.verdict, found.coverage.judged) == ("inconclusive", 0)
    assert "the results changed when the model was run again" in found.summary


def test_variation_within_the_allowances_passes():
    def jitter(value, call):
        noise = torch.rand(value.shape, generator=torch.Generator().manual_seed(call))
        return torch.where(noise < 0.5, one_ulp_up(value), value)

    (found,) = compare(Scripted(changes={"b": jitter}), repeat=3).comparisons
    assert found.verdict == "rounding" and "varies from run to run" in found.notes[0]


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (lambda x: x.tanh_(), "overwrote its input a"),
        (lambda x: x.double().tanh(), "returned float64 for b, which the node declares as float32"),
        (lambda x: x.tanh().half(), "returned float16 for b"),
    ],
)
def test_a_kernel_that_would_corrupt_a_real_run_is_wrong(kernel, words):
    (found,) = onnxval.compare(chain(), "cpu,triton", X, kernels={"Tanh": kernel}).comparisons
    assert found.faults == ["squash"] and words in found.first_divergent.description


def test_a_bug_that_both_sides_share_is_no_pass():
    sides = [Scripted(name, changes={"b": gain(1.001)}) for name in ("one", "other")]
    assert "both sides depart from the float64" in onnxval.compare(chain(), sides, X).comparisons[0].summary
    kernels = {"Tanh": lambda x: x.tanh() * 1.001}
    assert onnxval.compare(chain(), "triton,triton", X, kernels=kernels).comparisons[0].faults == ["squash"]


@pytest.mark.parametrize("refused", [None, "load", "tap"])
def test_an_experiment_that_cannot_judge_a_region_leaves_it_wrong(refused):
    def refuses(action, runtime, model):
        return action == refused and bool(runtime.options)

    first = compare(Scripted(fused={"b": gain(1.001)}, hides={"a"}, refuses=refuses)).comparisons[0].first_divergent
    assert first.region == ["product", "squash"]
    assert (first.cause, first.confirmed, first.optimizers) == (
        ("kernel", False, []) if refused else ("optimizer", True, ["Fuse"])
    )


def test_two_fusion_faults_before_operators_that_carry_no_allowance_both_stand():
    text = "(float[4,4] x) => (float p, float q) { [first] a = Exp(x) p = Det(a) [second] b = Tanh(x) q = Det(b) }"
    candidate = Scripted(fused={"a": gain(1.001), "b": gain(1.001)})
    (found,) = compare(candidate, parse(text), {"x": normal(4, 4)}).comparisons
    assert (found.faults, found.first_divergent.cause) == (["first", "second"], "optimizer")


def test_a_tensor_that_only_lends_its_name_is_cleared_by_judging_without_it():
    text = "(float[8] x) => (float[8] y) { a = Exp(x) y = Neg(a) }"
    candidate = Scripted(fused={"a": gain(2), "y": gain(0.5)})
    assert [compare(candidate, parse(text), {"x": normal(8)}, explain=on).exit_code for on in (False, True)] == [1, 0]


def test_a_fault_that_tf32_hides_is_found_with_it_off():
    (found,) = compare(Scripted(changes={"a": gain(1.0001)}, tf32={"a": as_tf32})).comparisons
    assert (found.faults, found.first_divergent.cause) == (["product"], "kernel")
    first = compare(Scripted(tf32={"a": as_tf32})).comparisons[0].first_divergent
    assert (first.node, first.cause, first.confirmed) == ("product", "tf32", True)


def test_a_twin_that_has_lost_an_output_is_wrong():
    model = parse("(float[8] x) => (float[8] y, float[8] z) { y = Exp(x) [lost] z = Neg(x) }")
    twin = parse("(float[8] x) => (float[8] y) { y = Exp(x) }")
    first = onnxval.compare(model, [Scripted()], against=twin).comparisons[0].first_divergent
    assert (first.node, first.cause, first.description) == ("lost", "model", "the second model lacks the output z")


def test_coverage_leaves_out_constants_shape_arithmetic_and_unused_nodes():
    text = """(float[2,8] x) => (float[2,8] y) {
        one = Constant<value=float {1}>()  two = Add(one, one)  unused = Exp(x)
        shape = Shape(x)  sizes = Abs(shape)  same = Reshape(x, sizes)  y = Mul(same, two)
    }"""
    report = onnxval.compare(parse(text), "cpu,triton", strict=True)
    assert (report.comparisons[0].coverage.nodes, report.comparisons[0].coverage.judged, report.exit_code) == (2, 2, 0)


@pytest.mark.parametrize(
    ("inspect", "judged", "code"), [(0, 0, 3), (1, 1, 3), (6, 6, 3), (7, 7, 0), (50, 7, 0), ("all", 7, 0)]
)
def test_exactly_the_samples_asked_for_are_judged(inspect, judged, code):
    report = compare(Scripted(), inputs=None, iterations=7, inspect=inspect, strict=True)
    (found,) = report.comparisons
    assert (found.coverage.samples, found.coverage.samples_judged, report.exit_code) == (7, judged, code)
    assert (len(found.samples.inspected), found.coverage.nodes) == (judged, 3)


def test_a_random_node_is_unjudged_by_design():
    text = "(float[64] x) => (float[64] y) { [noise] n = RandomUniformLike(x) m = Mul(n, small) y = Add(x, m) }"
    quiet, loud = (onnxval.compare(parse(text, small=np.float32(size)), "cpu,reference") for size in (1e-5, 1))
    assert (quiet.exit_code, quiet.comparisons[0].nodes[0].note, loud.verdict) == (0, "random", "inconclusive")


DETECTOR = """(float[4] raw, float[4,4] anchors) => (float[N,4] boxes, float[N] scores) {
    [quantize] levels = QuantizeLinear(raw, step)  all_scores = DequantizeLinear(levels, step)
    [cut] keep = Greater(all_scores, half)
    boxes = Compress<axis=0>(anchors, keep)  scores = Compress<axis=0>(all_scores, keep)
}"""


@pytest.mark.parametrize(("score", "step", "verdict"), [(0.897, 2, "drift"), (0.501, 1 / 128, "flip")])
def test_only_a_close_call_is_a_flip(score, step, verdict):
    exact = DETECTOR.replace("[quantize] levels = QuantizeLinear(raw, step) ", "").replace(
        "DequantizeLinear(levels, step)", "Abs(raw)"
    )
    model, twin = parse(exact, half=np.float32(0.5)), parse(DETECTOR, half=np.float32(0.5), step=np.float32(step))
    inputs = {
        "raw": np.float32([score, 0, 0, 0]),
        "anchors": np.float32([[0, 0, 50, 50]]) + 60 * np.float32([[0], [1], [2], [3]]),
    }
    (found,) = onnxval.compare(model, "cpu", inputs, against=twin).comparisons
    assert (found.verdict, found.detections.dropped) == (verdict, 1)
    if verdict == "flip":
        assert_agree(model, "cpu", inputs, against=twin, allow_flips=True)
    else:
        with pytest.raises(AssertionError, match="drift"):
            assert_agree(model, "cpu", inputs, against=twin, allow_flips=True)


def test_a_kernel_that_is_slightly_wrong_on_one_sample_of_200_is_blamed_there():
    def wrong_when_large(value, call):
        return value * 1.00005 if value.abs().max() > 50 else value

    model = parse("(float[8] x) => (float[8] y) { [double] a = Add(x, x) [sign] y = Sign(a) }")
    samples = [{"x": normal(8, seed=index) * (100 if index == 137 else 1)} for index in range(200)]
    (found,) = compare(Scripted(changes={"a": wrong_when_large}), model, samples, inspect="all").comparisons
    assert (found.verdict, found.first_divergent.node, found.coverage.samples_judged) == ("fault", "double", 200)
    assert found.first_divergent.sample == "sample 137"


@pytest.mark.parametrize(("conditions", "notes"), [([True], 1), ([True, False], 0)])
def test_a_branch_that_no_sample_takes_is_named(conditions, notes):
    inputs = [{"x": normal(8), "go": np.array(go)} for go in conditions]
    found = compare(Scripted(), parse(BRANCH), inputs).comparisons[0]
    assert sum("ran 1 node in branches or loops (branch/Neg" in note for note in found.notes) == notes


def test_a_lost_output_that_no_node_makes_is_a_fault():
    model = parse("(float[8] x) => (float[8] y, float[2] priors) { y = Neg(x) }", priors=normal(2))
    twin = parse("(float[8] x) => (float[8] y) { y = Neg(x) }")
    report = onnxval.compare(model, [Scripted()], {"x": normal(8)}, against=twin, max_changed=1)
    assert (report.exit_code, report.comparisons[0].faults) == (1, ["priors"])


def test_a_flip_excuses_no_drift_beside_it_even_without_explaining():
    text = "(float[4] x) => (float[4] y) { e = Exp(x) f = Floor(e) h = Mul(e, big) s = Sin(h) y = Add(f, s) }"
    candidate = Scripted(changes={"e": lambda e, call: torch.nextafter(e, 0 * e)})
    model, inputs = parse(text, big=np.float32(1e7)), {"x": np.float32([0, 0.2, 0.3, 0.4])}
    assert compare(candidate, model, inputs, allow_flips=True, explain=False).exit_code == 1


def test_repeats_that_would_not_be_made_are_refused():
    with pytest.raises(onnxval.InputError, match="--inspect 0 leaves none"):
        compare(Scripted(), repeat=5, inspect=0)
