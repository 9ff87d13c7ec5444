"""Reading an ONNX file, refusing what cannot be used, and turning the rest into something that onnx_ir can hold."""

from __future__ import annotations

import logging
import math
import mmap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnxval.errors import InputError
from onnxval.load.folders import refuse_lfs_pointer
from onnxval.load.limits import MAX_NESTING, check_size

# onnx_ir has no map type, so a value that has one carries it in this entry of its metadata.
MAP_TYPE = "onnxval.map_type"

# What onnx_ir would warn of on stderr is refused here, with a remedy.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


def read_proto(path: Path) -> onnx.ModelProto:
    try:
        size = path.stat().st_size
        if size > onnx.checker.MAXIMUM_PROTOBUF:
            raise InputError(f"{path} is over the 2 GB that an ONNX file can hold: save it with external data")
        if not size:
            raise InputError(f"{path} is empty: export or download the model again")
        # Mapped, since the parser makes a copy of its own.
        with path.open("rb") as file:
            refuse_lfs_pointer(file, str(path))
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise InputError(f"cannot read the model {path}: {error.strerror}") from error
    try:
        with content, memoryview(content) as view:
            return onnx.ModelProto.FromString(view)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise InputError(f"{path} nests subgraphs more than {MAX_NESTING} deep") from error
        raise InputError(f"{path} is truncated or is not an ONNX model: export or download it again") from error


def check_proto(proto: onnx.ModelProto, label: str) -> None:
    if not proto.graph.output or not proto.opset_import:
        missing = "outputs" if not proto.graph.output else "opset"
        raise InputError(f"{label} is truncated or is not a complete ONNX model: it declares no {missing}")
    for graph, depth in _graphs(proto):
        if depth > MAX_NESTING:
            raise InputError(f"{label} nests subgraphs more than {MAX_NESTING} deep")
        for name, count in Counter(node.name for node in graph.node if node.name).items():
            if count > 1 and isinstance(graph, onnx.GraphProto):
                raise InputError(
                    f"{label} has duplicate node names ({count} nodes are called {name!r}), which ONNX Runtime "
                    "refuses: rename them, for example with onnx_ir.passes.common.NameFixPass"
                )


def locate_external_data(proto: onnx.ModelProto, path: Path | None) -> Path | None:
    """The folder in which the model's external data lies, once every file of it has been checked."""
    external = [tensor for tensor in _tensors(proto) if tensor.data_location == onnx.TensorProto.EXTERNAL]
    if path is None:
        if external:
            raise InputError("the model's external data is not loaded: pass its path, or use onnx.load's defaults")
        return None
    folder, real_folder = path.absolute().parent, path.resolve().parent
    locations = [entry for tensor in external for entry in tensor.external_data if entry.key == "location"]
    files = {entry.value: (folder / entry.value).resolve() for entry in locations}
    # A hub's cache links the model and its data into one folder of blobs.
    linked = path.is_symlink() and not all(file.is_relative_to(folder.resolve()) for file in files.values())
    root = real_folder if linked else folder.resolve()
    for location, file in files.items():
        if Path(location).is_absolute() or not file.is_relative_to(root):
            raise InputError(f"{path}: its external data {location!r} lies outside the model's folder: move it there")
        _check_data_file(file, f"{path}: its external data file {folder / location}")
    for tensor in external:
        _check_extent(tensor, files, path)
    if linked:
        for entry in locations:
            entry.value = str(files[entry.value].relative_to(root))
    return root if linked else folder


def deserialise(proto: onnx.ModelProto, label: str) -> ir.Model:
    """Sparse weights become dense, and unnamed nodes stay unnamed. `proto` is left as it was."""
    try:
        if has_foreign_parts(proto):
            proto = _without_foreign_parts(proto)
        model = ir.from_proto(proto)
    except InputError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise InputError(f"{label} is not a valid ONNX model: {str(cause)[:300]}") from error
    _clear_invented_names(model.graph, proto.graph)
    for function in proto.functions:
        _clear_invented_names(model.functions[function.domain, function.name, function.overload], function)
    return model


def serialise(model: ir.Model) -> onnx.ModelProto:
    proto = ir.to_proto(model)
    for info in _value_infos(proto):
        for entry in info.metadata_props:
            if entry.key == MAP_TYPE:
                info.type.ParseFromString(bytes.fromhex(entry.value))
    return proto


def has_foreign_parts(proto: onnx.ModelProto) -> bool:
    sparse = any(graph.sparse_initializer for graph in _plain_graphs(proto))
    return sparse or any(_holds_map(info.type) for info in _value_infos(proto))


def _without_foreign_parts(original: onnx.ModelProto) -> onnx.ModelProto:
    proto = onnx.ModelProto()
    proto.CopyFrom(original)
    for graph in _plain_graphs(proto):
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
    for info in _value_infos(proto):
        if _holds_map(info.type):
            info.metadata_props.add(key=MAP_TYPE, value=info.type.SerializeToString().hex())
            info.ClearField("type")
    return proto


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    check_size(f"the sparse weight {sparse.values.name!r}", math.prod(sparse.dims) * values.itemsize)
    dense = np.zeros(sparse.dims, values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    return numpy_helper.from_array(dense, sparse.values.name)


def _holds_map(kind: onnx.TypeProto) -> bool:
    case = kind.WhichOneof("value")
    if case in ("sequence_type", "optional_type"):
        return _holds_map(getattr(kind, case).elem_type)
    return case == "map_type"


def _check_data_file(file: Path, label: str) -> None:
    if not file.is_file():
        raise InputError(f"{label} is missing: copy it next to the model")
    if file.stat().st_nlink > 1:
        raise InputError(f"{label} is a hard link, which onnx refuses to read: replace it with a copy")
    try:
        with file.open("rb") as stream:
            refuse_lfs_pointer(stream, label)
    except OSError as error:
        raise InputError(f"{label} cannot be read: {error.strerror}") from error


def _check_extent(tensor: onnx.TensorProto, files: dict[str, Path], path: Path) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    try:
        file, offset = files[entries["location"]], int(entries.get("offset", 0))
        size = math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth // 8
    except (KeyError, ValueError, TypeError) as error:
        raise InputError(f"{path} is not a valid ONNX model: it does not say where {tensor.name!r} lies") from error
    if file.stat().st_size < offset + size:
        raise InputError(f"{path}: its external data file {file} is truncated: copy it again")


def _graphs(proto: onnx.ModelProto) -> Iterator[tuple[onnx.GraphProto | onnx.FunctionProto, int]]:
    """The main graph, the functions and every subgraph, each with its depth."""
    waiting = [(graph, 0) for graph in (proto.graph, *proto.functions)]
    while waiting:
        graph, depth = waiting.pop()
        yield graph, depth
        waiting += [(a.g, depth + 1) for node in graph.node for a in node.attribute if a.HasField("g")]


def _plain_graphs(proto: onnx.ModelProto) -> list[onnx.GraphProto]:
    return [graph for graph, _ in _graphs(proto) if isinstance(graph, onnx.GraphProto)]


def _value_infos(proto: onnx.ModelProto) -> Iterator[onnx.ValueInfoProto]:
    for graph in _plain_graphs(proto):
        yield from (*graph.input, *graph.output, *graph.value_info)


def _tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    attributes = [attribute for function in proto.functions for attribute in function.attribute_proto]
    for graph, _ in _graphs(proto):
        attributes += [attribute for node in graph.node for attribute in node.attribute]
        if isinstance(graph, onnx.GraphProto):
            yield from graph.initializer
            yield from (part for sparse in graph.sparse_initializer for part in (sparse.values, sparse.indices))
    for attribute in attributes:
        yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def _clear_invented_names(graph: ir.Graph | ir.Function, proto: onnx.GraphProto | onnx.FunctionProto) -> None:
    """onnx_ir names unnamed nodes by a scheme of its own."""
    for node, node_proto in zip(graph, proto.node, strict=True):
        node.name = node_proto.name
        for attribute in node_proto.attribute:
            if attribute.HasField("g"):
                _clear_invented_names(node.attributes[attribute.name].as_graph(), attribute.g)
