"""The answer for a whole set: totals, the worst sample, grouped causes, and the cure."""

import io

import numpy as np
import pytest
import torch
from grid_detector import ON_THE_CUT, compare, detector, sample, save_images, scenes
from PIL import Image
from rich.console import Console

import onnxval
from graphs import parse
from onnxval.comparison.totals import wilson_interval
from onnxval.pipeline import sampling, tracing
from onnxval.views import html
from onnxval.views.terminal import print_report
from scripted import Scripted, as_tf32, gain


def printed(report):
    console = Console(file=io.StringIO())
    print_report(report, console)
    return console.file.getvalue()


def test_the_headline_counts_every_sample():
    report = compare()
    (found,) = report.comparisons
    assert (found.verdict, report.exit_code) == ("flip", 1)
    assert found.summary == "2 of 10 samples changed (20%): of 22 detections, 2 lost"
    assert [(each.label, each.matched, each.dropped) for each in found.totals.classes] == [(0, 10, 2), (1, 10, 0)]
    assert found.totals.lowest_iou == 1 and 0 < found.totals.largest_score_change < 2**-11
    assert sum(sum(each.counts.values()) for each in found.margins) == 2
    lines = printed(report).splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) < 200


def test_a_cure_that_was_checked_on_one_sample_names_it():
    (found,) = compare(list(map(sample, scenes(close=(3,))))).comparisons
    assert found.cure.description == "turns TF32 off; all 3 detections match in sample 3"


def test_a_set_that_holds_counts_all_its_detections():
    (found,) = compare(list(map(sample, scenes(close=())))).comparisons
    assert found.summary == "the results hold in all 10 samples: all 20 detections match"


@pytest.mark.parametrize(("hits", "total"), [(0, 20), (11, 200), (20, 20)])
def test_the_interval_is_wilsons(hits, total):
    expected = {0: (0, 0.161125), 11: (0.030985, 0.095787), 20: (0.838875, 1)}[hits]
    assert wilson_interval(hits, total) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("given", ["list", "generator", "folder"])
def test_causes_are_grouped_and_the_cure_is_checked_on_samples_no_longer_in_memory(given, tmp_path):
    cells = scenes(close=(1, 4, 5, 8))
    inputs = {"list": list, "generator": iter}.get(given, lambda _: save_images(tmp_path / "in", cells))(
        map(sample, cells)
    )
    (found,) = compare(inputs).comparisons
    ((description, names),) = [(group.description, group.samples) for group in found.causes]
    assert description == "TF32, then a close call on a comparison in cut (Greater) went the other way"
    assert sorted(names) == found.samples.changed == found.samples.flipped and len(found.samples.inspected) == 1
    assert found.cure.description == "turns TF32 off; all 4 changed samples then match"
    assert all(each.changes[0].decision.node == "cut" for each in found.changed_samples)


def drifting(cell):
    """Scales the scores where this cell is lit, a little more than the gate allows."""
    return lambda scores, call: scores * 1.03 if scores[cell] > 0 else scores


def test_drift_outranks_flip_and_the_lost_box_is_still_shown():
    cells = scenes(5, close=(1, 2))
    cells[4][15] = 20
    script = {"tf32": {"all_scores": as_tf32}, "changes": {"red": drifting(15)}}
    (found,) = compare(list(map(sample, cells)), script).comparisons
    assert (found.verdict, found.first_divergent.sample) == ("drift", "sample 4")
    assert found.samples.shown in ("sample 1", "sample 2") and found.detections.dropped == 1
    assert [len(group.samples) for group in found.causes] == [2, 1]


def test_a_cure_is_not_claimed_for_a_sample_that_it_misses(monkeypatch):
    monkeypatch.setattr(tracing, "_MOST_TRACED", 0)
    cells = scenes(6, close=(1, 2))
    cells[4][15] = 20
    script = {"tf32": {"all_scores": as_tf32}, "changes": {"red": drifting(15)}}
    (found,) = compare(list(map(sample, cells)), script).comparisons
    assert (found.cure.samples_checked, found.cure.uncured) == (3, ["sample 4"])
    assert "2 of the 3 changed samples then match, but not sample 4" in found.cure.description
    causes = {each.name: each.cause for each in found.changed_samples}
    assert causes["sample 4"].startswith("the detections are the same")


def test_a_lost_box_is_worse_than_any_number_of_moved_ones():
    def grown(boxes, call):
        return boxes + torch.tensor([0, 0, 2, 2])

    many = dict.fromkeys(range(9), 240)
    script = {"tf32": {"all_scores": as_tf32}, "changes": {"all_boxes": grown}}
    (found,) = compare([sample(many), sample({0: ON_THE_CUT}), sample({1: 240})], script, inspect=0).comparisons
    assert [each.name for each in found.changed_samples] == ["sample 1", "sample 0", "sample 2"]
    assert found.samples.shown == "sample 1" and found.totals.moved == 10


def test_inspecting_nothing_taps_nothing_and_says_so():
    report = compare(
        script={"tf32": {"all_scores": as_tf32}, "refuses": lambda action, *_: action == "tap" and 1 / 0}, inspect=0
    )
    (found,) = report.comparisons
    assert (found.verdict, found.first_divergent, found.origin, found.cure) == ("drift", None, None, None)
    assert found.causes[0].description.startswith("not traced")
    assert "DRIFT (results only)" in printed(report) and "only the results were compared" in printed(report)
    assert "No node was checked" in (page := html.render(report)) and "found wrong" not in page


def test_more_samples_than_fit_in_memory_can_be_inspected(monkeypatch):
    monkeypatch.setattr(sampling, "_MOST_IN_MEMORY", 2)
    (found,) = compare(iter(map(sample, scenes(6))), inspect=5).comparisons
    assert found.coverage.samples_judged == 5 and "sample 3" in found.samples.inspected


def test_a_classifier_gets_its_top_1_agreement():
    model = parse("(float[1,3] x) => (float[1,3] logits) { logits = Abs(x) }")
    inputs = [{"x": np.float32([[1, 1 + gap, 0]])} for gap in (1e-4, 1, 2, 3)]
    sides = [Scripted(), Scripted(changes={"logits": gain(torch.tensor([1.001, 1, 1]))})]
    reports = [onnxval.compare(model, sides, inputs, inspect=0, min_recall=least) for least in (0.75, 0.76)]
    assert [report.exit_code for report in reports] == [0, 1]
    assert "top-1 agrees in 3 of 4 (75%)" in reports[0].comparisons[0].summary


@pytest.mark.parametrize(("broken", "verdict"), [(0, "flip"), (9, "flip"), (3, "error")])
def test_an_unreadable_image_is_named_and_the_others_are_reported(tmp_path, broken, verdict):
    folder = save_images(tmp_path / "in", scenes(close=(3,)))
    (folder / f"{broken}.png").write_bytes((folder / "1.png").read_bytes()[:60])
    report = compare(folder)
    (found,) = report.comparisons
    assert (report.exit_code, found.verdict, found.samples.total) == (2, verdict, 9)
    assert list(found.samples.unreadable) == [f"{broken}.png"] and found.summary.startswith("1 unreadable sample; ")
    assert f"{broken}.png: it is truncated" in printed(report).replace("\n" + " " * 13, " ")
    assert compare(folder, max_changed=1).exit_code == 2


def test_a_folder_of_which_nothing_can_be_read_is_an_error(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.png").write_text("no image")
    with pytest.raises(onnxval.InputError, match="nor can any of the other 1"):
        compare(tmp_path)


@pytest.mark.parametrize("channels", [(), (3,)])
def test_twelve_bits_in_a_16_bit_png_are_noted(tmp_path, channels):
    import cv2

    Image.new("RGB", (8, 8)).save(tmp_path / "0 black.png")
    for name, level in (("1 full.png", 65535), ("2 raw.png", 4095)):
        cv2.imwrite(str(tmp_path / name), np.full((8, 8, *channels), level, np.uint16))
    notes = onnxval.compare(detector(), [Scripted(), Scripted()], tmp_path, inspect=0, preprocess="stretch").notes
    assert len(notes) == 1 and notes[0].startswith("2 raw.png: this 16-bit image") and "nearly black" in notes[0]
