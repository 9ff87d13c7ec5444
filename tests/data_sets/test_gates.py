"""Gates let changes pass, and nothing else."""

import numpy as np
import pytest
import torch
from grid_detector import compare, sample

import onnxval
from graphs import normal, parse
from onnxval.comparison.gate import Gate
from onnxval.detections import choose_reader
from onnxval.load.model import load_model
from onnxval.ops import oracle
from onnxval.views.rows import comparison_rows, outcome
from scripted import Scripted, as_tf32, gain

TF32 = {"tf32": {"all_scores": as_tf32}}


@pytest.mark.parametrize(
    ("gates", "code"),
    [
        ({"max_changed": 0.2}, 0),
        ({"max_changed": "20%"}, 0),
        ({"max_changed": "19.9 %"}, 1),
        ({"min_recall": 0.9}, 0),
        ({"min_recall": 0.91}, 1),
        ({"max_map_drop": 0.1}, 0),
        ({"max_map_drop": 0.05}, 1),
        ({"box_iou": 0.5}, 1),
        ({"max_changed": 0.2, "min_recall": 0.9}, 0),
        ({"max_changed": 0.2, "min_recall": 0.91}, 1),
        ({"max_changed": 0.1, "min_recall": 0.9}, 1),
        ({"max_changed": 1, "exact": True}, 1),
        ({"max_changed": 1, "strict": True}, 3),
    ],
)
def test_all_gates_must_hold(gates, code):
    assert compare(inspect=0, **gates).exit_code == code


def test_a_pass_names_its_gate_and_figure():
    report = compare(max_changed="25%")
    (found,) = report.comparisons
    assert (found.verdict, found.accepted, outcome(report, found)) == ("flip", True, "PASS (FLIP)")
    assert ("gate", "--max-changed 0.25 holds: 2 of 10 samples changed (20%)") in comparison_rows(report, found, 3)


def test_no_gate_lets_a_fault_pass():
    report = compare(script={"changes": {"all_scores": gain(1.001)}}, max_changed=1, min_recall=0)
    assert (report.verdict, report.exit_code, report.comparisons[0].accepted) == ("fault", 1, False)


def test_no_gate_lets_a_doubt_pass(monkeypatch):
    monkeypatch.setattr(oracle, "estimate", lambda *_: 1 / 0)
    assert [compare(max_changed=share).exit_code for share in (0, 1)] == [1, 3]


def test_no_gate_lets_a_failure_pass():
    runs = iter(range(1000))
    script = TF32 | {"refuses": lambda action, *_: action == "run" and next(runs) == 6}
    report = compare(script=script, max_changed=1)
    assert (report.verdict, report.exit_code, report.comparisons[0].samples.total) == ("error", 2, 6)


@pytest.mark.parametrize("gate", ["min_recall", "max_map_drop"])
def test_a_gate_with_nothing_to_measure_is_inconclusive(gate):
    report = compare([sample({})] * 2, inspect=0, detections="boxes", **{gate: 0.5})
    assert report.exit_code == 3 and "cannot be checked" in report.comparisons[0].summary


def test_a_gate_on_detections_does_not_speak_for_another_output():
    model = parse("""(float[3,4] b, float[3] s, float[2,8] e) => (float[3,4] boxes, float[3] scores, float[2,8] style) {
        boxes = Abs(b)  scores = Abs(s)  style = Neg(e) }""")
    inputs = {"b": BOXES, "s": np.float32([0.9, 0.8, 0.7]), "e": normal(2, 8)}
    sides = [Scripted(), Scripted(changes={"style": gain(1.1), "scores": gain(1.1)})]
    alone, both = (onnxval.compare(model, sides, inputs, inspect=0, min_recall=1, min_cosine=x) for x in (None, 0.99))
    assert (alone.exit_code, both.exit_code) == (1, 0) and alone.comparisons[0].notes[0].startswith("style changed")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_changed": 2}, "--max-changed takes a number from 0 to 1"),
        ({"min_recall": "most"}, "not 'most'"),
        ({"min_cosine": float("nan")}, "not 'nan'"),
        ({"box_iou": 0}, "any two boxes"),
        ({"min_cosine": 0.9}, "needs a float output"),
        ({"min_recall": 0.9, "detections": "none"}, "needs detections or classes"),
        ({"box_iou": 0.9, "detections": "none"}, "--box-iou needs boxes"),
    ],
)
def test_a_gate_that_cannot_apply_is_refused(options, cause):
    with pytest.raises(onnxval.InputError, match=cause):
        compare(**options)


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda rows: rows * 1.2, 0),
        (lambda rows: torch.cat([rows[:-1], rows[-1:].flip(-1)]), 1),
        (lambda rows: torch.cat([rows[:-1], rows[-1:] * 0]), 1),
        (lambda rows: torch.cat([rows[:-1], rows[-1:] * torch.nan]), 1),
    ],
    ids=["scaled", "one row turned", "one row zero", "one row NaN"],
)
def test_cosine_is_gated_row_by_row(change, code):
    model = parse("(float[500,16] x) => (float[500,16] output) { output = Neg(x) }")
    sides = [Scripted(), Scripted(changes={"output": lambda rows, call: change(rows)})]
    report = onnxval.compare(model, sides, {"x": normal(500, 16)}, inspect=0, min_cosine=0.99)
    assert report.exit_code == code and report.comparisons[0].gates[0].holds == (not code)


BOXES = np.float32([[0, 0, 20, 20], [100, 100, 200, 200], [300, 0, 340, 40]])
MASKS = np.tile(np.float32(np.arange(16) < 8), (3, 16, 1))
PARTS = {"boxes": BOXES, "scores": np.float32([0.9, 0.8, 0.7]), "masks": MASKS, "points": BOXES[:, :2].repeat(3, 1) + 9}
INSTANCES = """(float[3,4] b, float[3] s, float[3,16,16] m, float[3,6] p, bool[3] keep)
    => (float[N,4] boxes, float[N] scores, float[N,16,16] masks, float[N,6] points) {
    boxes = Compress<axis=0>(b, keep)  scores = Compress<axis=0>(s, keep)
    masks = Compress<axis=0>(m, keep)  points = Compress<axis=0>(p, keep)
}"""


def gated(box_iou, shift, **first_row):
    """The first detection is moved to the right, and has its other parts changed as given."""
    candidate = {name: value.copy() for name, value in PARTS.items()}
    candidate["boxes"][0, ::2] += shift
    for name, value in first_row.items():
        candidate[name][0] = value
    return Gate(choose_reader(load_model(parse(INSTANCES)), {}, PARTS, box_iou=box_iou)).compare({}, PARTS, candidate)


@pytest.mark.parametrize(
    ("box_iou", "shift", "kinds"),
    [
        (None, 1.3, ["moved"]),
        (0.85, 1.3, []),
        (0.9, 1.3, ["moved"]),
        (None, 0.5, []),
        (0.99, 0.5, ["moved"]),
        (0.5, 9, ["dropped", "added"]),
        (0.3, 9, []),
    ],
)
def test_box_iou_says_when_a_box_has_moved(box_iou, shift, kinds):
    results = gated(box_iou, shift)
    report = results.outcome.report
    assert [change.kind for change in report.changes] == kinds and results.changed == bool(kinds)
    assert report.matched == 3 - bool(kinds)


@pytest.mark.parametrize("part", [{"scores": 0.6}, {"masks": 1}, {"points": 90}])
def test_a_box_that_has_not_moved_excuses_nothing_else(part):
    assert gated(0.85, 1.3, **part).changed


def test_with_box_iou_a_box_that_moved_further_does_not_survive():
    script = {"changes": {"all_boxes": lambda boxes, call: boxes + torch.tensor([0, 0, 2, 0])}}
    codes = [compare(script=script, inspect=0, min_recall=1, box_iou=least).exit_code for least in (None, 0.85, 0.9)]
    assert codes == [0, 0, 1]


CLASSIFIER = "(float[1,5] x) => (float[1,5] logits) { logits = Neg(x) }"


@pytest.mark.parametrize("damage", [lambda row: row * torch.nan, lambda row: row[:, :3]], ids=["NaN", "shape"])
def test_scores_without_a_top_class_do_not_agree(damage):
    sides = [Scripted(), Scripted(changes={"logits": lambda row, call: damage(row) if call else row})]
    inputs = [{"x": np.float32([[-9, 1, 2, 3, 4]])}] * 2
    assert onnxval.compare(parse(CLASSIFIER), sides, inputs, inspect=0, min_recall=0.9).exit_code == 1


def test_a_failure_with_every_gate_holding_is_explained():
    report = compare(inspect=0, box_iou=0.5)
    assert "--max-changed lets some pass" in list(comparison_rows(report, report.comparisons[0], 3))[-1][1]


def test_a_second_run_does_not_clear_the_first(tmp_path):
    inputs = [{"x": normal(1, 5, seed=seed)} for seed in range(3)]

    def run(wrong_calls):
        sides = [Scripted("healthy"), Scripted(changes={"logits": gain(1.5, lambda call: call in wrong_calls)})]
        return onnxval.compare(parse(CLASSIFIER), sides, inputs, max_changed=1, checkpoint=tmp_path)

    assert [run(calls).verdict for calls in ({2}, ())] == ["inconclusive"] * 2


def test_a_file_that_does_not_fit_costs_only_itself(tmp_path):
    (tmp_path / "more").mkdir()
    for name, length in (("0", 5), ("1", 4), ("2", 5), ("more/3", 5)):
        np.savez(tmp_path / f"{name}.npz", x=normal(1, length))
    report = onnxval.compare(parse(CLASSIFIER), [Scripted(), Scripted()], tmp_path, inspect=0)
    samples = report.comparisons[0].samples
    assert (report.exit_code, samples.total, list(samples.unreadable)) == (2, 2, ["1.npz"])
    assert report.notes[0].startswith("left out 'more'")
