"""Audits in the test's own process."""

import functools

import numpy as np
import onnx
from onnx import helper

from onnxval.audit.findings import Scope
from onnxval.audit.side import audit
from onnxval.load.model import load_model
from onnxval.runtimes import Provider, Run, Side, parse_provider


@functools.cache
def _ort_cpu():
    return Provider(parse_provider("cpu:threads=1"))


def audited(proto, feeds, runtime=None):
    """On ONNX Runtime's CPU provider, with its optimizers on, unless another runtime is given."""
    provider, model = Provider(runtime) if runtime else _ort_cpu(), load_model(proto)
    with provider.load(model) as session:
        return audit(Run(Side(model, provider.runtime), provider, session, feeds, session.run(feeds)), Scope(1 << 28))


def one_node(name, *inputs, opset=19, outputs=1, **attributes):
    """A model whose outputs are y0, y1 and so on, and its inputs. `name` may start with a domain."""
    domain, _, op_type = name.rpartition(".")
    names = ["" if value is None else f"x{index}" for index, value in enumerate(inputs)]
    feeds = {name: np.asarray(value) for name, value in zip(names, inputs, strict=True) if name}
    results = [f"y{index}" for index in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, "node", domain=domain, **attributes)],
        op_type,
        [helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for k, v in feeds.items()],
        [onnx.ValueInfoProto(name=name) for name in results],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), feeds


def finding(model_and_feeds, runtime=None):
    return audited(*model_and_feeds, runtime).of("node")
