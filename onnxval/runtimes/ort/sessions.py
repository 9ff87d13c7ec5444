"""Building and running ORT sessions, with no silent fall-back and with errors that a user can act on."""

from __future__ import annotations

import contextlib
import ctypes
import math
import re
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from onnxval.errors import InputError, ProviderError
from onnxval.load.values import Value
from onnxval.runtimes.ort import engine
from onnxval.runtimes.ort.foreign import ForeignSession
from onnxval.runtimes.ort.runtime import OrtRuntime
from onnxval.runtimes.session import Arrays

EXTERNAL_DATA_FOLDER = engine.EXTERNAL_DATA_FOLDER
_NARROW_TYPES = ("bfloat16", "float8", "float4", "int4", "int2")
_NO_KERNEL = ("NOT_IMPLEMENTED", "not a registered function/op", "No Op registered")
_TOO_NEW = ("Unsupported model IR version", "is under development", "official support for domain")
_SOURCE_PLACE = re.compile(r"\S+\.(?:cc|h|cu|cpp):\d+ .*?\)(?: const)?(?: \[with .*?\])? ")
_FATAL_ONLY = 4


def session_options(runtime: OrtRuntime, config: Mapping[str, str]) -> SimpleNamespace:
    """Plain data, since the session may be in another process. Any attribute of SessionOptions can be set on it."""
    return SimpleNamespace(
        provider=(runtime.execution_provider, runtime.execution_options),
        level=runtime.level_name,
        disabled=runtime.disabled_passes,
        libraries=runtime.libraries,
        # Idle threads would otherwise spin, and starve the other providers and the oracle.
        config={"session.intra_op.allow_spinning": "0", **config, **runtime.session_config},
        log_severity_level=_FATAL_ONLY,
        intra_op_num_threads=runtime.threads,
    )


def create(model: str | bytes, options: SimpleNamespace, runtime: OrtRuntime) -> Any:
    with explained_errors(runtime.engine.version):
        session = runtime.engine.create(model, vars(options))
    if runtime.execution_provider not in session.get_providers():
        raise ProviderError(f"ONNX Runtime could not start {runtime.execution_provider}", "unavailable")
    return session


def probe(runtime: OrtRuntime) -> None:
    """Raises ProviderError, with ORT's own explanation, unless a one-node model runs."""
    options = session_options(runtime, {})
    for library in runtime.libraries:
        try:
            runtime.engine.check_library(library)
        except Exception as error:
            raise InputError(f"cannot load the custom operator library {library}: {_shorten(error)}") from error
    lines = runtime.engine.log_of(probe_model(), vars(options), runtime.needs_cuda)
    try:
        run(create(probe_model(), options, runtime), {"x": np.ones(2, np.float32)})
    except ProviderError as error:
        if "option" in str(error).lower():
            raise InputError(f"{runtime}: {error}") from error
        cause = next((line[line.find("Failed to") :] for line in lines if "Failed to load" in line), str(error))
        raise ProviderError(f"cannot start: {cause[:300]}{runtime.how_to_start()}", "unavailable") from error


def run(session: Any, inputs: Arrays, free_memory: bool = False) -> dict[str, Value]:
    """`free_memory` makes ORT hand back its host arena afterwards, which the next run must then grow again."""
    is_foreign = isinstance(session, ForeignSession)
    options = free_memory if is_foreign else engine.run_options(free_memory)
    accepted = {info.name for info in [*session.get_inputs(), *session.get_overridable_initializers()]}
    feeds = {name: value for name, value in inputs.items() if name in accepted}
    outputs = session.get_outputs()
    # `run` returns only NumPy's own types, and `run_with_ort_values` only tensors.
    narrow = [info.name for info in outputs if _is_narrow(info.type)]
    raw = narrow and [info.name for info in outputs if info.type.startswith("tensor")]
    plain = [info.name for info in outputs if info.name not in raw]
    results: dict[str, Value] = {}
    if is_foreign or not hasattr(ort.OrtValue, "tensor_size_in_bytes"):
        for info in (each for each in [*session.get_inputs(), *outputs] if _is_narrow(each.type)):
            how = "with python=" if is_foreign else f"by ONNX Runtime {ort.__version__}"
            raise ProviderError(f"{info.name!r} is a {info.type}, which cannot be handed over {how}", "unsupported")
    with explained_errors():
        if raw:
            wrapped = {name: _to_ort(value) for name, value in feeds.items()}
            results.update(zip(raw, map(_from_ort, session.run_with_ort_values(raw, wrapped, options)), strict=True))
        if plain:
            narrow = [info.name for info in session.get_inputs() if _is_narrow(info.type)]
            feeds |= {name: _to_ort(feeds[name]) for name in narrow}
            results.update(zip(plain, session.run(plain, feeds, options), strict=True))
    return {info.name: results[info.name] for info in outputs}


def _is_narrow(declared_type: str) -> bool:
    return any(narrow in declared_type for narrow in _NARROW_TYPES)


def _to_ort(value: Value) -> Any:
    if not isinstance(value, np.ndarray) or value.dtype == object:
        raise TypeError(
            "ONNX Runtime's Python API cannot take strings or sequences and return bfloat16, float8 or int4"
        )
    # The bytes as ORT wants them, which for 4-bit types is two elements to a byte.
    content = np.frombuffer(onnx.numpy_helper.from_array(value).raw_data, np.uint8)
    result = ort.OrtValue.ortvalue_from_shape_and_type(
        list(value.shape), onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    )
    if content.size:
        ctypes.memmove(result.data_ptr(), content.ctypes.data, content.size)
    return result


def _from_ort(value: Any) -> Value:
    if value.element_type() == onnx.TensorProto.STRING:
        return value.numpy()
    content = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()) if math.prod(value.shape()) else b""
    return onnx.numpy_helper.to_array(
        onnx.TensorProto(dims=value.shape(), data_type=value.element_type(), raw_data=content)
    )


@contextlib.contextmanager
def explained_errors(version: str = ort.__version__) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ORT's exceptions share no base class
        text, message = str(error), _shorten(error)
        node = re.search(r"Name:'([^']+)'|node with name '([^']+)'|Node \(([^)]+)\)", text)
        name = node and node[node.lastindex or 0]
        if any(sign in text for sign in _TOO_NEW):
            limit = re.search(r"Unsupported model IR version.*|Current official support .*?opset \d+", message)
            raise ProviderError(
                f"the model is newer than ONNX Runtime {version} accepts ({limit[0] if limit else message}): "
                "upgrade onnxruntime, or export with a lower opset and ir_version",
                "unsupported",
            ) from error
        if "not a registered function/op" in text:
            message += " (a custom operator needs --custom-op-library)"
        kind = "unsupported" if any(sign in text for sign in _NO_KERNEL) else "error"
        raise ProviderError(message, kind, name) from error


def _shorten(error: Exception) -> str:
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:", "", str(error))
    text = re.sub(
        r"Non-zero status code returned while running (\S+) node\. Name:'(.*?)' Status Message:",
        r"the node '\2' (\1) failed:",
        text,
    )
    return " ".join(_SOURCE_PLACE.sub("", text).split())[:400]


def probe_model() -> bytes:
    header = '<ir_version: 8, opset_import: ["": 13]>'
    return bytes(
        onnx.parser.parse_model(header + "probe (float[2] x) => (float[2] y) { y = Relu(x) }").SerializeToString()
    )
