"""Which nodes a fused kernel replaces, and what the report then says."""

import numpy as np
import pytest
import torch
from onnxscript.rewriter.pattern import Pattern, PatternBase

import onnxval
from fused import between, compare, matching, replaced
from graphs import normal, parse
from onnxval.errors import InputError
from onnxval.ops import Unsupported
from scripted import Scripted, gain

X = {"x": normal(3, 4)}
PASSES = ("identical", "rounding")


def network():
    text = """(float[3,4] x) => (float[3,4] y) {
        [first] a = Neg(x)
        [two] k = Constant<value = float {2}>()
        [scale] b = Mul(a, w)
        [twice] c = Mul(b, k)
        [side] s = Abs(x)
        [shift] d = Add(c, s)
        [squash] e = Tanh(d)
        [last] y = Add(e, d)
    }"""
    return parse(text, w=normal(4, seed=1))


def shifted(a, w, s, error=0):
    return a * w * (2 + error) + s


@pytest.mark.parametrize("form", [lambda f: [f], lambda f: {"any name": f}, lambda f: f])
def test_the_nodes_between_tensors_are_replaced(form):
    found = compare(network(), X, form(between("a w s", "d", shifted)))
    assert found.verdict in PASSES and replaced(found) == ["scale", "twice", "shift"]
    assert found.coverage.judged == found.coverage.nodes == 7


def test_a_wrong_region_is_blamed_as_one_and_cured_on_the_cpu():
    kernels = [between("a w s", "d", shifted, error=1e-3)]
    found = compare(network(), X, kernels, explain=True)
    assert found.faults == found.first_divergent.region == ["scale", "twice", "shift"]
    assert found.cure.provider == "triton:cpu=scale+twice+shift"
    moved = compare(network(), X, kernels, "triton:cpu=twice")
    assert moved.verdict in PASSES and not replaced(moved)


@pytest.mark.parametrize("wrong", [None, "d", "e"])
def test_either_of_two_outputs_blames_the_whole_region_and_nothing_after_it(wrong):
    def both(c, s):
        return (c + s) * (1.001 if wrong == "d" else 1), (c + s).tanh() * (1.001 if wrong == "e" else 1)

    assert compare(network(), X, [between("c s", "d e", both)]).faults == (["shift", "squash"] if wrong else [])


def test_a_node_that_reads_an_early_output_waits_for_the_region():
    model = parse("(float[3,4] x) => (float[3,4] y) { a = Neg(x) b = Exp(a) c = Abs(x) d = Sqrt(c) y = Add(b, d) }")
    found = compare(model, X, [between("x c", "a d", lambda x, c: (-x, c.sqrt()))])
    assert found.verdict in PASSES and replaced(found) == ["Neg_0", "Sqrt_3"]


@pytest.mark.parametrize(
    ("regions", "message"),
    [
        ([("a w s", "dd")], r"no tensor called 'dd' \(the nearest is 'd'\)"),
        ([("a w", "d")], "also read 's', which its inputs lack"),
        ([("c s", "e")], "inner tensor 'd' is also read by last"),
        ([("a e", "b")], "input 'e' is not read"),
        ([("a", "x")], "not made by nodes"),
        ([("c s e", "d y")], "input 'e' is computed from one of its outputs"),
        ([("a", "c"), ("b s", "d")], "overlap: both replace twice"),
        ([("x b", "a c"), ("a c s", "b d")], "input 'b' is computed from one of its outputs"),
    ],
)
def test_a_bad_region_is_refused(regions, message):
    with pytest.raises(InputError, match=message):
        compare(network(), X, [between(*region, shifted) for region in regions])


def test_an_output_of_the_graph_cannot_be_inner_and_regions_cannot_wait_for_each_other():
    model = parse(
        "(float[3,4] x) => (float[3,4] a, float[3,4] c, float[3,4] d) { a = Neg(x) b = Abs(x) c = Exp(b) d = Exp(a) }"
    )
    with pytest.raises(InputError, match="'a' is an output of the graph"):
        compare(model, X, [between("x", "d", torch.exp)])
    with pytest.raises(InputError, match="cannot run in any order"):
        compare(model, X, [between("x b", "a c", shifted), between("x a", "b d", shifted)])


@pytest.mark.parametrize(
    "keywords", [{}, {"inputs": ["x"]}, {"inputs": [], "outputs": ["y"]}, {"op_type": "Neg", "pattern": print}]
)
def test_a_senseless_mark_is_refused(keywords):
    with pytest.raises(InputError, match=r"onnxval\.kernel needs"):
        onnxval.kernel(**keywords)


def test_a_list_needs_marked_functions():
    with pytest.raises(InputError, match="shifted is not marked"):
        compare(network(), X, [shifted])


def doubled(op, w, a):
    return op.Mul(a, w) * 2.0


class Doubled(PatternBase):
    def pattern(self, op, w, a):
        return doubled(op, w, a)


@pytest.mark.parametrize("pattern", [doubled, Pattern(doubled), Doubled()])
def test_a_patterns_parameters_become_the_arguments(pattern):
    found = compare(network(), X, {pattern: lambda w, a: a * w.view(1, 4) * 2})
    assert found.verdict in PASSES and replaced(found) == ["scale", "twice"]


def test_every_match_is_replaced_once_and_gets_its_attributes():
    model = parse(
        """(float[3,4] x) => (float[3,4] y) {
            a = Neg(x) b = Elu<alpha=2.0>(a) c = Neg(b) d = Elu<alpha=3.0>(c) e = Neg(d) f = Neg(e) y = Neg(f)
        }"""
    )
    kernels = [
        matching(lambda op, x, slope: op.Elu(op.Neg(x), alpha=slope), lambda x, a: torch.nn.functional.elu(-x, a)),
        matching(lambda op, x: op.Neg(op.Neg(x)), torch.clone),
    ]
    found = compare(model, X, kernels)
    assert found.verdict in PASSES and len(replaced(found)) == 6


@pytest.mark.parametrize(
    ("pattern", "why"),
    [
        (lambda op, x: op.Relu(x), "its pattern matches nothing"),
        (Pattern(doubled, lambda context, **values: False), "its pattern matches nothing"),
        (lambda op, c, s: op.Tanh(c + s), "matches at squash, but its inner tensor 'd' is also read by last"),
    ],
)
def test_a_pattern_that_matches_nothing_is_inconclusive(pattern, why):
    found = compare(network(), X, [matching(pattern, shifted)])
    assert found.verdict == "inconclusive" and "never ran" in found.summary and why in found.summary


def test_a_kernel_that_declines_never_ran_and_one_that_raises_is_an_error():
    def declines(*inputs):
        raise Unsupported

    assert "never ran" in compare(network(), X, [between("a s", "d", declines)]).summary
    assert "ZeroDivisionError" in compare(network(), X, [between("a s", "d", lambda a, s: 1 / 0)]).failure.message


def test_an_output_must_have_the_type_that_its_nodes_give():
    found = compare(network(), X, [between("a w s", "d", lambda *inputs: shifted(*inputs).double())])
    assert "returned float64 for d, which the graph declares as float32" in found.first_divergent.description


LOOP = """(float[3,4] x) => (float[3,4] y) {
    n = Constant<value = int64 {3}>()
    half = Constant<value = float {0.5}>()
    [outer] m = Neg(x)
    [loop] y = Loop(n, , m) <body = body (int64 i, bool go, float[3,4] v) => (bool on, float[3,4] u) {
        on = Identity(go)
        [add] s = Add(v, x)
        [halve] u = Mul(s, half)
    }>
}"""


@pytest.mark.parametrize("factor", [0.5, 0.5001])
@pytest.mark.parametrize(
    "mark", [lambda f: between("v x", "u", f), lambda f: matching(lambda op, v, x: (v + x) * 0.5, f)]
)
def test_a_region_inside_a_loop(mark, factor):
    found = compare(parse(LOOP), X, [between("x", "m", torch.neg), mark(lambda v, x: (v + x) * factor)], explain=True)
    assert replaced(found) == ["outer", "loop/add", "loop/halve"]
    if factor == 0.5:
        assert found.verdict in PASSES
    else:
        assert (found.faults, found.cure.provider) == (["loop/add", "loop/halve"], "triton:cpu=loop/add+loop/halve")


def test_a_kernel_that_the_audit_of_a_subgraph_does_not_meet_is_no_pass():
    # On its own, the body's inputs have no shapes.
    pattern = Pattern(lambda op, v, x: (v + x) * 0.5, lambda context, v, x: v.shape is not None)
    found = compare(parse(LOOP), X, [matching(pattern, lambda v, x: (v + x) * 0.5)])
    assert found.verdict == "inconclusive" and "when the subgraph of loop ran on its own" in found.summary


def test_a_region_that_cannot_be_judged_is_inconclusive():
    chain = " ".join(f"t{index + 1} = MatMul(t{index}, w)" for index in range(9))
    model = parse(f"(float[3,4] t0) => (float[3,4] t9) {{ {chain} }}", w=np.eye(4, dtype=np.float32))
    found = compare(model, {"t0": X["x"]}, [between("t0", "t9", torch.clone)])
    assert found.verdict == "inconclusive" and "could not be judged" in found.summary
    assert {node.status for node in found.nodes} == {"unjudged"}


def test_a_region_still_runs_while_the_decision_before_it_is_forced():
    model = parse(
        """(float[3] x) => (float[3] y) { a = Exp(x) [cut] k = Greater(a, t) f = Cast<to=1>(k) y = Add(f, t) }""",
        t=np.float32(1),
    )
    calls = []
    kernel = between("k", "y", lambda k: calls.append(k.tolist()) or k + 1.0)
    sides, inputs = [Scripted(changes={"a": gain(1 + 2**-23)}), "triton"], {"x": np.float32([0, -1, 1])}
    (found,) = onnxval.compare(model, sides, inputs, kernels=[kernel]).comparisons
    assert (found.verdict, found.first_divergent.node, found.first_divergent.confirmed) == ("flip", "cut", True)
    assert [True, False, True] in calls
