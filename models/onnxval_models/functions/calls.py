"""Calling the functions: from a graph of one's own, or as a whole model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxval_models.functions.instance_norm_infer import InstanceNormInfer
from onnxval_models.functions.opsets import DOMAIN, IR_VERSION, OPSET
from onnxval_models.functions.preprocess import CHANNELS, RESIZES, Preprocess
from onnxval_models.functions.warp_perspective import BORDERS, INTERPOLATIONS, LAYOUTS, WarpPerspective


@dataclass(frozen=True)
class Signature:
    script: Any
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # Every attribute with its default; None where there is none.
    attributes: Mapping[str, Any]
    # The inputs that may be absent, with the type of the empty tensor that then stands for them.
    optional: Mapping[str, type[np.generic]] = field(default_factory=dict)


SIGNATURES = {
    "InstanceNormInfer": Signature(
        InstanceNormInfer,
        ("x", "mean", "variance", "gamma", "beta"),
        ("y", "mean_out", "variance_out"),
        {"epsilon": 1e-5},
        {"gamma": np.float32, "beta": np.float32},
    ),
    "WarpPerspective": Signature(
        WarpPerspective,
        ("images", "matrices", "index"),
        ("y",),
        {
            "size": None,
            "interpolation": "linear",
            "border": "constant",
            "border_value": 0.0,
            "layout": "NCHW",
            "zero_point": 0,
        },
        {"index": np.int64},
    ),
    "Preprocess": Signature(
        Preprocess,
        ("images",),
        ("y",),
        {
            "size": None,
            "resize": "stretch",
            "channels": "rgb",
            "divisor": 255.0,
            "mean": (0.0, 0.0, 0.0),
            "std": (1.0, 1.0, 1.0),
            "pad": (114.0, 114.0, 114.0),
        },
    ),
}
_CHOICES = {
    "interpolation": INTERPOLATIONS,
    "border": BORDERS,
    "layout": LAYOUTS,
    "resize": RESIZES,
    "channels": CHANNELS,
}


def call_nodes(
    op_type: str, inputs: Sequence[str], outputs: Sequence[str], name: str, **attributes: Any
) -> list[onnx.NodeProto]:
    """The call, last, after an empty constant for each input that is "" or left off.

    An ONNX function has no optional inputs, so an empty tensor stands for an absent one.
    """
    signature = _signature(op_type)
    given = {formal: actual for formal, actual in zip(signature.inputs, inputs, strict=False) if actual}
    absent = [formal for formal in signature.inputs if formal not in given]
    if len(inputs) > len(signature.inputs) or not set(absent) <= set(signature.optional):
        raise ValueError(f"{op_type} takes the inputs {', '.join(signature.inputs)}, not {list(inputs)}")
    if ("gamma" in given) != ("beta" in given):
        raise ValueError(f"{op_type} takes gamma and beta together, or neither")
    nodes = []
    for formal in absent:
        given[formal] = f"{name}_no_{formal}"
        empty = onnx.numpy_helper.from_array(np.empty(0, signature.optional[formal]))
        nodes.append(helper.make_node("Constant", [], [given[formal]], given[formal], value=empty))
    actuals = [given[formal] for formal in signature.inputs]
    return [*nodes, helper.make_node(op_type, actuals, outputs, name, domain=DOMAIN, **_complete(op_type, attributes))]


def attach_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Add the definition of each onnxval operator that the main graph calls, and the opsets that those need."""
    called = {node.op_type for node in model.graph.node if node.domain == DOMAIN}
    defined = {function.name for function in model.functions if function.domain == DOMAIN}
    for op_type in sorted(called - defined):
        function = _signature(op_type).script.to_function_proto()
        model.functions.append(function)
        imported = {opset.domain: opset.version for opset in model.opset_import}
        if imported.get("", OPSET) < OPSET:
            raise ValueError(f"{op_type} needs opset {OPSET} or later, and the model has {imported['']}")
        needed = [*function.opset_import, helper.make_opsetid(DOMAIN, 1)]
        model.opset_import.extend(opset for opset in needed if opset.domain not in imported)
    return model


def call_model(op_type: str, inputs: Mapping[str, np.ndarray], **attributes: Any) -> onnx.ModelProto:
    """A model that is one call, typed and shaped after `inputs`, whose keys are the operator's input names."""
    signature = _signature(op_type)
    if unknown := set(inputs) - set(signature.inputs):
        raise ValueError(f"{op_type} has no input {min(unknown)!r}: it takes {', '.join(signature.inputs)}")
    names = [name if name in inputs else "" for name in signature.inputs]
    nodes = call_nodes(op_type, names, signature.outputs, op_type, **attributes)
    results = _results(op_type, inputs, _complete(op_type, attributes))
    graph = helper.make_graph(
        nodes,
        op_type,
        [_declare(name, inputs[name].dtype, inputs[name].shape) for name in names if name],
        [_declare(name, *result) for name, result in zip(signature.outputs, results, strict=True)],
    )
    model = helper.make_model(graph, ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", OPSET)])
    return attach_functions(model)


def _signature(op_type: str) -> Signature:
    if op_type not in SIGNATURES:
        raise ValueError(f"{op_type} is not an onnxval operator: choose from {', '.join(SIGNATURES)}")
    return SIGNATURES[op_type]


def _complete(op_type: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Every attribute, checked, in the type that the function expects."""
    defaults = SIGNATURES[op_type].attributes
    if unknown := set(given) - set(defaults):
        raise ValueError(f"{op_type} has no attribute {min(unknown)!r}: it takes {', '.join(defaults)}")
    complete = {}
    for name, default in defaults.items():
        value = given.get(name, default)
        if name in _CHOICES and value not in _CHOICES[name]:
            raise ValueError(f"{op_type}: {name} is {value!r}: choose from {', '.join(_CHOICES[name])}")
        if name == "size":
            if value is None or len(value) != 2 or min(value) < 1:
                raise ValueError(f"{op_type}: size must be a positive (height, width), not {value}")
            complete[name] = [int(side) for side in value]
        elif isinstance(default, tuple):
            complete[name] = np.broadcast_to(np.asarray(value, float), 3).tolist()
        else:
            complete[name] = type(default)(value)
    return complete


def _results(
    op_type: str, inputs: Mapping[str, np.ndarray], attributes: Mapping[str, Any]
) -> list[tuple[np.dtype[Any], Sequence[int]]]:
    if op_type == "InstanceNormInfer":
        return [(inputs[name].dtype, inputs[name].shape) for name in ("x", "mean", "variance")]
    images, size = inputs["images"], attributes["size"]
    if op_type == "Preprocess":
        return [(np.dtype(np.float32), (len(images), 3, *size))]
    each = (images.shape[1], *size) if attributes["layout"] == "NCHW" else (*size, images.shape[3])
    return [(images.dtype, (len(inputs["matrices"]), *each))]


def _declare(name: str, dtype: np.dtype[Any], shape: Sequence[int]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
