import numpy as np
import onnx
import pytest

from onnxval.detections import choose_reader
from onnxval.load.model import load_model


@pytest.fixture
def reader_of():
    """The reader for a model that only hands over the given outputs, so that names and values are all the evidence."""

    def choose(outputs, spec=None, inputs=None, metadata=None, **thresholds):
        def declare(prefix):
            return [onnx.helper.make_empty_tensor_value_info(prefix + name) for name in outputs]

        nodes = [onnx.helper.make_node("Identity", [f"raw_{name}"], [name]) for name in outputs]
        model = onnx.helper.make_model(onnx.helper.make_graph(nodes, "outputs", declare("raw_"), declare("")))
        onnx.helper.set_model_props(model, metadata or {})
        return choose_reader(load_model(model), inputs or {}, outputs, spec, **thresholds)

    return choose


@pytest.fixture
def compared(reader_of):
    """Compare outputs with those in which some are replaced, for a 640 × 480 image."""

    def compare(reference, candidate, spec=None, **thresholds):
        image = {"image": np.zeros((1, 3, 480, 640), np.uint8)}
        return reader_of(reference, spec, **thresholds).compare(image, reference, reference | candidate)

    return compare
