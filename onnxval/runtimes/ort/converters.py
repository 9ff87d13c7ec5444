"""ONNX Runtime's own tools for making float16 and int8 models, and the form in which they take nodes to leave alone."""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx

from onnxval.errors import InputError, ProviderError
from onnxval.load.model import Model, load_model, save_model
from onnxval.runtimes.ort.float16 import drop_declarations_of_weights

if TYPE_CHECKING:
    from onnxval.runtimes.session import Arrays

_FIRST_OPSET_WITH_AXIS = 13
# Levels of ORT's log. The first is its default.
_WARNINGS, _ERRORS = 2, 3


@functools.cache
def quantizable_operators() -> frozenset[str]:
    from onnxruntime.quantization.registry import QDQRegistry, QLinearOpsRegistry

    return frozenset([*QDQRegistry, *QLinearOpsRegistry])


def to_float16(model: Model, path: Path) -> Model:
    """Inputs and outputs stay float32."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    with _converting(model, "float16 converter") as source:
        proto = onnx.load(source, load_external_data=False)
        drop_declarations_of_weights(proto.graph)
        onnx.save(proto, source)
        converted = convert_float_to_float16(str(source), keep_io_types=True)
        # It casts a tensor once for each float32 reader, every time under the same name.
        made: set[tuple[str, ...]] = set()
        for index, node in reversed(list(enumerate(converted.graph.node))):
            if tuple(node.output) in made:
                del converted.graph.node[index]
            else:
                made.add(tuple(node.output))
        return load_model(save_model(load_model(converted).onnx, path))


def int8_options(model: Model) -> dict[str, bool]:
    """The keywords for `quantize_static`. Its defaults are QDQ nodes, int8 throughout, and ranges by their extremes."""
    opset = model.onnx.opset_imports.get("", _FIRST_OPSET_WITH_AXIS)
    return {"per_channel": opset >= _FIRST_OPSET_WITH_AXIS, "reduce_range": int8_products_saturate()}


def to_int8(model: Model, samples: Iterable[Arrays], path: Path) -> Model:
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        remaining = map(dict, samples)

        def get_next(self) -> Arrays | None:
            return next(self.remaining, None)

    with _converting(model, "quantizer") as source:
        is_large = source.with_name(f"{source.name}.data").exists()
        quantization.quantize_static(source, path, Reader(), use_external_data_format=is_large, **int8_options(model))
        return load_model(path)


@functools.cache
def int8_products_saturate() -> bool:
    """On an x86 CPU without VNNI, ORT sums pairs of uint8 by int8 products in 16 bits."""
    import onnxruntime as ort

    header = '<ir_version: 8, opset_import: ["": 13]>'
    graph = "probe (uint8[1,64] a, int8[64,16] b) => (int32[1,16] y) { y = MatMulInteger(a, b) }"
    session = ort.InferenceSession(
        onnx.parser.parse_model(header + graph).SerializeToString(), providers=["CPUExecutionProvider"]
    )
    (sums,) = session.run(None, {"a": np.full((1, 64), 255, np.uint8), "b": np.full((64, 16), 127, np.int8)})
    return bool((sums != 64 * 255 * 127).any())


@contextlib.contextmanager
def _converting(model: Model, tool: str) -> Iterator[Path]:
    """A copy of the model, since the tools write beside their input. Their advice and progress are not shown."""
    import onnxruntime as ort

    copy = model.onnx.clone()
    # They infer shapes again, and trip over those that an exporter stored.
    for value in (value for node in copy.graph for value in node.outputs if not value.is_graph_output()):
        value.shape = None
    silenced = logging.root.manager.disable
    logging.disable(logging.WARNING)
    ort.set_default_logger_severity(_ERRORS)
    try:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            source = save_model(copy, Path(folder, "model.onnx"))
            try:
                yield source
            except (MemoryError, OSError):
                raise
            except Exception as error:  # The tools' exceptions share no base class.
                cause = " ".join(str(error).split())[:300]
                reason = cause if isinstance(error, InputError) else f"{type(error).__name__}: {cause}"
                raise ProviderError(
                    f"ONNX Runtime's {tool} failed on {model.name} ({reason}): convert it in another way, "
                    "and give the result to --against"
                ) from error
    finally:
        logging.disable(silenced)
        ort.set_default_logger_severity(_WARNINGS)
