"""What a twin changes in or at a Loop is a fault, just as it is outside one."""

import numpy as np
import pytest

import onnxval
from graphs import normal, parse
from scripted import Scripted

LOOP = """(float[8] x) => (float[8] y) {
    [loop] y = Loop(trips, yes, first) <body = body (int64 i, bool go, float[8] state) => (bool more, float[8] next) {
        more = Less(i, last)
        [squash] squashed = Tanh(state)
        STEP
    }>
}"""


def loop(step="[step] next = Add(squashed, x)", **changes):
    constants = {"trips": np.int64(9), "last": np.int64(2), "yes": np.array(True), "first": normal(8, seed=1)}
    return parse(LOOP.replace("STEP", step), gain=np.float32(1.001), one=np.float32(1), **constants | changes)


@pytest.mark.parametrize(
    ("twin", "blamed"),
    [
        (loop(first=normal(8, seed=1) * np.float32(1.01)), "loop"),
        (loop(trips=np.int64(2)), "loop"),
        (loop("[scale] scaled = Mul(squashed, gain) [step] next = Add(scaled, x)"), "loop/scale"),
        (loop("both = Add(squashed, x) [step] next = Add(both, state)"), "loop/step"),
        (loop(trips=np.int64(99)), ""),
        (loop("up = Add(squashed, one) down = Sub(x, one) next = Add(up, down)"), ""),
    ],
    ids=["first state", "fewer trips", "gain", "other tensor", "limit not reached", "same sum"],
)
def test_a_change_at_a_loop(twin, blamed):
    report = onnxval.compare(loop(), [Scripted()], {"x": normal(8)}, against=twin)
    found = report.comparisons[0]
    assert report.exit_code == (blamed != "")
    if blamed:
        assert found.first_divergent.cause == "model" and blamed in found.first_divergent.region
