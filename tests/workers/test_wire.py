"""Values cross to a worker and back unchanged, through shared memory, the pipe, or both."""

import io
import os

import ml_dtypes
import numpy as np
import pytest

from graphs import normal
from onnxval.workers import wire

VALUES = [
    normal(3, 5),
    np.asfortranarray(normal(40, 9, dtype=np.float64)),
    np.array([True, False, True]),
    normal(300).astype(ml_dtypes.bfloat16),
    np.zeros((0, 4), np.int64),
    np.float32(2.5),
    np.array(["é", ""], object),
]


def two_ends(shared):
    pipe = io.BytesIO()
    return pipe, wire.Wire(None, pipe, shared and os.dup(shared)), wire.Wire(pipe, None, shared)


@pytest.mark.parametrize("room", [0, 100, 1000, 1 << 20])
def test_arrays_arrive_whole_and_outlast_the_next_message(monkeypatch, room):
    monkeypatch.setattr(wire, "_SHARED_BYTES", room)
    pipe, sender, receiver = two_ends(wire.shared_memory() if room else None)
    sender.send({"values": VALUES})
    pipe.seek(0)
    arrived = receiver.receive()["values"]
    assert pipe.read() == b""
    sender.send([np.full(25, 7, np.float32)])
    for expected, actual in zip(VALUES, arrived, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_a_message_cut_short_is_the_end_of_the_worker():
    pipe, sender, receiver = two_ends(None)
    sender.send([normal(100)])
    pipe.truncate(pipe.tell() - 1)
    pipe.seek(0)
    with pytest.raises(EOFError):
        receiver.receive()
