"""What onnxval 0.1.0 saved stays usable. Its fixtures stand for users' files: never write them again.

The recordings are of `detector()` on INPUTS: on `cpu`, and on `triton` with a Mul kernel that halves its result.
The report is what JUDGE wrote.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from graphs import parse

FIXTURES = Path(__file__).with_name("fixtures")
JUDGE = "compare m.onnx --providers recorded:cpu.recording,recorded:wrong.recording"
# Every product and sum of these is exact, so that no machine rounds them differently.
INPUTS = [{"x": np.float32(values).reshape(1, 1, 2, 2)} for values in ([8, 4, 0, -8], [6, -2, 8, 7])]
# Sentences for people, which may be reworded.
PROSE = {"summary", "description", "assumed", "note", "notes", "origin"}


def detector():
    text = """(float[1,1,2,2] x) => (float[N,4] boxes, float[N] scores) {
        [conv] c = Conv(x, w)
        [relu] r = Relu(c)
        [flatten] f = Reshape(r, flat)
        [scale] s = Mul(f, gain)
        [cut] keep = Greater(s, threshold)
        [pick_boxes] boxes = Compress <axis = 0> (anchors, keep)
        [pick_scores] scores = Compress <axis = 0> (s, keep)
    }"""
    anchors = np.float32([[0, 0, 10, 10]]) + np.float32([[0], [20], [40], [60]])
    numbers = {"w": np.float32([[[[0.5]]]]), "gain": np.float32(0.25), "threshold": np.float32(0.375)}
    return parse(text, flat=[4], anchors=anchors, **numbers)


@pytest.fixture
def judged(command):
    onnx.save(detector(), "m.onnx")
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)

    def judge(line):
        result = command(f"{line} --json new.json")
        assert result.exit_code in (0, 1), result.output
        return json.loads(Path("new.json").read_text())

    return judge


def assert_holds(new, old, where="report"):
    """Every field of the old report is in the new one, with its type and value. Fields may be added."""
    if isinstance(old, dict):
        for key, value in old.items():
            if key in PROSE:
                assert value is None or type(new[key]) is type(value), f"{where}.{key}"
            else:
                assert_holds(new[key], value, f"{where}.{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_holds(*pair, f"{where}[{index}]")
    else:
        assert new == (pytest.approx(old) if isinstance(old, float) else old), where


def test_a_released_recording_is_judged_whole_against_a_live_run(judged):
    (found,) = judged("compare m.onnx --providers cpu,recorded:cpu.recording")["comparisons"]
    assert (found["verdict"], found["samples"]["total"]) == ("identical", 2)
    assert [node["status"] for node in found["nodes"]] == ["identical"] * 7


def test_released_recordings_give_the_released_report(judged):
    old = json.loads((FIXTURES / "report.json").read_text())
    assert (old["schema"], old["comparisons"][0]["faults"]) == (1, ["scale"])
    # That release took 1 against 0.5, at a cut of 0.375, for a near-flip.
    assert [(flip["reference"], flip["candidate"]) for flip in old["comparisons"][0]["near_flips"]] == [(1, 0.5)]
    old["comparisons"][0]["near_flips"] = []
    assert_holds(judged(JUDGE), old)
