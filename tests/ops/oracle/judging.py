"""Running small models on ONNX Runtime, and judging what comes out."""

import numpy as np
import onnx
import onnxruntime as ort

from graphs import parse
from onnxval.arithmetic import Arithmetic
from onnxval.load.model import load_model
from onnxval.numerics.convert import stored_array
from onnxval.ops.oracle import Estimate, check, estimate


class Case:
    """A graph body such as `y = Relu(x)` with its inputs; those named in `constants` become initializers."""

    def __init__(self, body, opset=19, outputs="y", constants="", **inputs):
        inputs = {name: np.asarray(value) for name, value in inputs.items()}
        self.feeds = {name: value for name, value in inputs.items() if name not in constants.split()}
        self.proto = parse(f"() => () {{ {body} }}", opset, **{name: inputs[name] for name in constants.split()})
        for name, value in self.feeds.items():
            element_type = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
            self.proto.graph.input.append(onnx.helper.make_tensor_value_info(name, element_type, value.shape))
        self.proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split())

    def run(self, provider="CPUExecutionProvider", **provider_options):
        """The outputs with every optimizer on."""
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        session = ort.InferenceSession(self.proto.SerializeToString(), options, [(provider, provider_options)])
        return session.run(None, self.feeds)

    def judge(self, *observed, device="cpu", **arithmetic):
        """The last node's own error, with all the nodes as one region of which nothing else was observed."""
        graph = load_model(self.proto).graph
        arrays = {name: stored_array(value.const_value) for name, value in graph.initializers.items()} | self.feeds
        known = {name: Estimate.exactly(array, device) for name, array in arrays.items()}
        for node in graph:
            inputs = [value and known[value.name] for value in node.inputs]
            estimates = estimate(node, inputs, Arithmetic(**arithmetic))
            known.update(zip((value.name for value in node.outputs), estimates, strict=True))
        return check(node, inputs, estimates, observed, "test")
