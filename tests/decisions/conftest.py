import onnxruntime
import pytest

from graphs import parse
from onnxval.load.model import input_names, load_model


@pytest.fixture
def sides():
    """Run a one-node model on ORT twice: gives the node, then each side's inputs and outputs."""

    def run(text, reference, candidate, opset=18):
        proto = parse(text, opset)
        node = load_model(proto).graph[0]
        session = onnxruntime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
        values = [node]
        for feed in (reference, reference | candidate):
            values += [[feed.get(name) for name in input_names(node)], session.run(None, feed)]
        return values

    return run
