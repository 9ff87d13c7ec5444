import onnxruntime
import pytest

from graphs import parse
from onnxval.load.model import input_names, load_model
from onnxval.ops.flips import Observed


@pytest.fixture
def sides():
    """Run a one-node model on ORT twice: gives the node, then what was observed on each side."""

    def run(text, reference, candidate, opset=18):
        proto = parse(text, opset)
        node = load_model(proto).graph[0]
        session = onnxruntime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
        values = [node]
        for feed in (reference, reference | candidate):
            values.append(Observed([feed.get(name) for name in input_names(node)], session.run(None, feed)))
        return values

    return run
