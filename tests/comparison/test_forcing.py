"""Forcing decisions: how few sessions and traces it takes, and that the savings change no answer."""

import numpy as np
import pytest

import onnxval
from graphs import parse
from onnxval.pairing import trace
from scripted import Scripted, one_ulp_up


def is_forced(model):
    return any(spec.name.endswith("/forced") for spec in model.inputs)


def one_ulp_down(value, call=0):
    return -one_ulp_up(-value)


def compare(model, inputs, candidate):
    return onnxval.compare(model, [Scripted("plain"), candidate], inputs).comparisons[0]


@pytest.mark.parametrize("deciding", range(4))
def test_one_session_finds_the_deciding_choice_among_several_that_flip(deciding):
    """Each stage masks with a flipped test, but only one has anything at the flipped place."""
    stages = " ".join(
        f"[cut{i}] passes{i} = Greater(roots{i}, half)  kept{i} = Where(passes{i}, value{i}, zero) "
        f"total{i + 1} = Add(total{i}, kept{i})"
        for i in range(4)
    )
    roots = " ".join(f"roots{i} = Sqrt(x{i})" for i in range(4))
    given = ", ".join(f"float[2] x{i}, float[2] value{i}" for i in range(4))
    text = f"({given}, float[2] total0) => (float[2] total4) {{ {roots} {stages} }}"
    inputs = {"total0": np.float32([1, 1])}
    for i in range(4):
        inputs |= {f"x{i}": np.float32([0.25, 1]), f"value{i}": np.float32([i == deciding, 1])}
    loaded = []
    candidate = Scripted(
        changes={f"roots{i}": one_ulp_up for i in range(4)},
        refuses=lambda action, runtime, model: action == "load" and is_forced(model) and loaded.append(model),
    )
    found = compare(parse(text, half=np.float32(0.5), zero=np.float32(0)), inputs, candidate)
    assert (found.verdict, found.first_divergent.node) == ("flip", f"cut{deciding}")
    assert found.first_divergent.confirmed and len(loaded) == 1


@pytest.mark.parametrize("hides", [(), {"scaled"}])
def test_a_rounding_behind_another_is_judged_once_that_is_undone(hides):
    """As it comes, the second Floor's inputs are half a step apart, which is no close call."""
    text = """(float[2] x) => (float[2] y) {
        roots = Sqrt(x)
        [first] whole = Floor(roots)
        eighths = Mul(whole, eighth)
        scaled = Mul(eighths, roots)
        [second] y = Floor(scaled)
    }"""
    candidate = Scripted(changes={"roots": one_ulp_down}, hides=hides)
    found = compare(parse(text, eighth=np.float32(0.125)), {"x": np.float32([16, 2])}, candidate)
    assert [(flip.node, flip.close) for flip in found.flips] == [("first", True), ("second", True)]
    assert (found.verdict, found.first_divergent.node, found.first_divergent.confirmed) == ("flip", "second", True)


@pytest.mark.parametrize("can_force", [True, False])
def test_a_branch_behind_a_flip_is_traced_once(can_force, monkeypatch):
    text = """(float[2] x, bool go) => (float[2] y) {
        roots = Sqrt(x)
        [cut] passes = Greater(roots, half)
        kept = Where(passes, roots, zero)
        [branch] y = If(go) <then_branch = yes () => (float[2] a) { [inner] a = Neg(kept) },
                             else_branch = no () => (float[2] b) { b = Identity(kept) }>
    }"""
    entered, visit = [], trace._Tracer._visit_bodies
    monkeypatch.setattr(trace._Tracer, "_visit_bodies", lambda *given: (entered.append(given[1]), visit(*given)))
    candidate = Scripted(
        changes={"roots": one_ulp_up}, refuses=lambda action, runtime, model: is_forced(model) and not can_force
    )
    model = parse(text, half=np.float32(0.5), zero=np.float32(0))
    found = compare(model, {"x": np.float32([0.25, 1]), "go": np.array(True)}, candidate)
    assert (found.verdict, found.first_divergent.node, found.first_divergent.confirmed) == ("flip", "cut", can_force)
    inner = next(node for node in found.nodes if node.name == "branch/inner")
    assert entered == ["branch"] and (inner.accumulated.max_abs < 1e-6) == can_force


RANKS = """(float[{lead}4] x, float[4] squares, bool go) => (float[{lead}4] y) {{
    ranked = Exp(x)
    [proposals] top, order = TopK(ranked, four)
    roots = Sqrt(squares)
    picked = Gather(roots, order)
    {rest}
}}"""


def with_a_swap(rest, opset=18, lead="", squares=(4, 4, 2, 3), **scripted):
    """The candidate swaps the first two rows, and has every root one ULP higher."""
    model = parse(RANKS.format(rest=rest, lead=lead), opset, four=np.int64([4]))
    x = np.float32([0, 0, -1, -2]).reshape([1, 4] if lead else [4])
    changes = {"ranked": lambda value, call: value.where(value.cumsum(-1) != 2, one_ulp_up(value)), "roots": one_ulp_up}
    inputs = {"x": x, "squares": np.float32(squares), "go": np.array(True)}
    return compare(model, inputs, Scripted(changes=changes, **scripted))


def blame(found):
    return found.verdict, found.first_divergent.node, found.first_divergent.confirmed


@pytest.mark.parametrize("lead", ["", "1,"])
@pytest.mark.parametrize("opset", [10, 11])
def test_a_top_k_is_forced_with_or_without_gather_elements(opset, lead):
    found = with_a_swap("[up] whole = Ceil(picked) y = Add(whole, top)", opset, lead)
    assert (blame(found), found.notes) == (("flip", "up", True), [])


def test_a_runtime_that_refuses_the_switches_is_forced_without_them():
    def refuses(action, runtime, model):
        return any(node.op_type == "If" for node in model.graph)

    assert blame(with_a_swap("[up] y = Ceil(picked)", refuses=refuses)) == ("flip", "up", True)


def in_a_branch(inner):
    return f"""[branch] y = If(go) <then_branch = yes () => (float[4] a) {{ {inner} }},
                                    else_branch = no () => (float[4] b) {{ b = Identity(picked) }}>"""


def test_a_rounding_in_a_branch_is_not_hidden_by_a_swap_before_it():
    assert blame(with_a_swap(in_a_branch("[up] a = Ceil(picked)"))) == ("flip", "branch/up", False)


def test_a_top_k_flips_although_only_its_indices_are_seen():
    found = with_a_swap("y = Identity(picked)", hides={"top"})
    assert [flip.node for flip in found.flips] == ["proposals"]


def nodes_after_a_swap(rest, **scripted):
    return {node.name: node for node in with_a_swap(rest, squares=(2, 5, 7, 11), **scripted).nodes}


def test_a_branch_is_traced_although_realigning_makes_its_outputs_agree():
    nodes = nodes_after_a_swap(in_a_branch("[inner] negative = Neg(picked) a = Floor(negative)"))
    assert (nodes["branch"].accumulated.differing, nodes["branch/inner"].accumulated.max_ulps) == (0, 1)


def test_no_gap_is_shown_between_rows_that_are_out_of_step(monkeypatch):
    """Here the forced run does not show a tensor that the plain one does."""
    hidden = set()
    candidate = {"refuses": lambda action, runtime, model: is_forced(model) and hidden.add("negative")}
    monkeypatch.setattr(Scripted, "hides", property(lambda self: hidden, lambda self, value: None), raising=False)
    nodes = nodes_after_a_swap("[first] negative = Neg(picked) [second] y = Neg(negative)", **candidate)
    assert nodes["first"].accumulated is None and nodes["second"].accumulated.max_ulps == 1


def test_a_flip_that_cannot_be_forced_does_not_excuse_a_drift_beside_it():
    text = """(float[2] x, float[2] z, bool go) => (float[2] y) {
        roots = Sqrt(x)
        whole = If(go) <then_branch = yes () => (float[2] a) { a = Ceil(roots) },
                        else_branch = no () => (float[2] b) { b = Identity(roots) }>
        near = Exp(z)
        cancelled = Sub(near, one)
        grown = Mul(cancelled, big)
        y = Add(whole, grown)
    }"""
    model = parse(text, one=np.float32(1), big=np.float32(1e7))
    inputs = {"x": np.float32([4, 2]), "z": np.float32([1e-6, 1e-6]), "go": np.array(True)}
    sides = [Scripted("plain"), Scripted(changes={"roots": one_ulp_up, "near": one_ulp_up})]
    report = onnxval.compare(model, sides, inputs, allow_flips=True)
    assert (report.comparisons[0].verdict, report.exit_code) == ("drift", 1)
