"""Running one node on ONNX Runtime's CPU provider, with its optimizers off."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxval.errors import ProviderError
from onnxval.load.model import Value, input_names, output_names, subgraphs
from onnxval.load.partial import input_for, model_header, partial_model

_OLDEST_OPSET = 7
# Every supported ONNX Runtime takes these, and does not hold a model's element types against its IR version.
_IR_VERSION, _OPSET_BESIDE_OTHER_DOMAINS = 9, 20
# `InferenceSession.run` cannot return these.
_NARROW_OUTPUTS = ("bfloat16", "float8", "float4", "int4", "int2")


def replay(
    node: ir.Node,
    inputs: Sequence[Value],
    captured: Mapping[str, Value] | None = None,
    functions: Iterable[ir.Function] = (),
    libraries: Sequence[str] = (),
) -> list[Value]:
    """One value for each output of the node; ProviderError if ONNX Runtime cannot run it.

    `captured` holds what the node's subgraphs read from outside, and `functions` the local functions that it calls.
    """
    import onnxruntime as ort

    values = {name: value for name, value in zip(input_names(node), inputs, strict=True) if name} | dict(captured or {})
    # Types that NumPy itself lacks cannot be fed, so they are stored in the model.
    stored = {name: value for name, value in values.items() if _is_narrow(value)}
    fed = {name: np.asarray(v) if isinstance(v, np.generic) else v for name, v in values.items() if name not in stored}
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        for library in libraries:
            options.register_custom_ops_library(library)
        model = _model_of(node, fed, stored, list(functions))
        session = ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        if any(narrow in output.type for output in session.get_outputs() for narrow in _NARROW_OUTPUTS):
            feeds = {name: ort.OrtValue.ortvalue_from_numpy(np.array(value, order="C")) for name, value in fed.items()}
            results = [_read(result) for result in session.run_with_ort_values(None, feeds)]
        else:
            results = session.run(None, fed)
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        missing = any(sign in str(error) for sign in ("NOT_IMPLEMENTED", "not a registered", "No Op registered"))
        raise ProviderError(
            f"ONNX Runtime's CPU provider cannot run the node {node.name!r} ({node.op_type}): {error}",
            kind="unsupported" if missing else "error",
            node=node.name,
        ) from error
    remaining = iter(results)
    return [next(remaining) if name else None for name in output_names(node)]


def _is_narrow(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.type.__module__ == "ml_dtypes"


def _model_of(
    node: ir.Node, fed: Mapping[str, Value], stored: Mapping[str, Value], functions: list[ir.Function]
) -> onnx.ModelProto:
    declared = {value.name: value for value in node.inputs if value is not None}
    opsets = {"": _OPSET_BESIDE_OTHER_DOMAINS}
    for function in functions:
        opsets |= function.opset_imports
    inner = [inner for subgraph in subgraphs(node) for inner in subgraph.all_nodes()]
    opsets |= {each.domain: each.version or 1 for each in [*inner, node]}
    if not node.domain and not inner and not functions and onnx.defs.has(node.op_type, opsets[""]):
        # The same operator at its own opset, which ONNX Runtime may know even if the model's is too new for it.
        since = onnx.defs.get_schema(node.op_type, opsets[""]).since_version
        opsets[""] = min(opsets[""], max(since, _OLDEST_OPSET))
    inputs = (_input_info(name, value, declared.get(name)) for name, value in fed.items())
    header = model_header(_IR_VERSION, opsets, map(ir.serde.serialize_function, functions))
    return partial_model([ir.serde.serialize_node(node)], inputs, output_names(node), stored, header)


def _input_info(name: str, value: Value, declared: ir.Value | None) -> onnx.ValueInfoProto:
    if isinstance(value, np.ndarray) or (isinstance(value, list) and value and isinstance(value[0], np.ndarray)):
        return input_for(name, value, fixed_shape=True)
    if declared is None or declared.type is None:
        raise ValueError(f"the model does not declare the type of {name!r}")
    return ir.serde.serialize_value(declared)


def _read(value: Any) -> Value:
    """Copy an OrtValue out by its bytes; onnx unpacks the types that are narrower than one."""
    size = value.tensor_size_in_bytes() if math.prod(value.shape()) else 0
    content = ctypes.string_at(value.data_ptr(), size) if size else b""
    return onnx.numpy_helper.to_array(
        onnx.TensorProto(dims=value.shape(), data_type=value.element_type(), raw_data=content)
    )
