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
