"""Whether a runtime keeps the promises that a comparison relies on."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx

from onnxval.arithmetic import FORMATS
from onnxval.audit.findings import Right, Scope, Unknown
from onnxval.errors import ProviderError
from onnxval.load.model import Model, load_model
from onnxval.runtimes import Arrays, Provider, Run, Runtime, Side
from onnxval.workers import open_provider
from onnxval.workers.auditing import audit_run

_BUDGET = 1 << 26
_HEADER = '<ir_version: 8, opset_import: ["": 13, "onnxval.nowhere": 1]>'
# Only operators that any runtime for vision has, with the fusions that most make.
_NETWORK = """network (float[1, 4, 8, 8] image) => (float[1, 4, 4, 4] features, float[1, 6] scores) {
    [stem] a = Conv<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(image, filters, bias)
    [norm] b = BatchNormalization(a, scale, bias, bias, scale)
    [relu] c = Relu(b)
    [block] d = Conv<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(c, filters)
    [residual] e = Add(d, c)
    [pool] features = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(e)
    [flatten] f = Flatten(features)
    [head] scores = Gemm<transB=1>(f, weights, offsets)
}"""
_WEIGHTS = {"filters": (4, 4, 3, 3), "bias": (4,), "scale": (4,), "weights": (6, 64), "offsets": (6,)}
_UNKNOWN = "unknown (float[1, 4, 8, 8] image) => (float[1, 4, 8, 8] y) { y = onnxval.nowhere.NoSuchOperator(image) }"


def conformance_problems(runtime: Runtime) -> list[str]:
    """Raises ProviderError if the runtime cannot start, or cannot run a small convolutional network."""
    model = _network()
    with open_provider(runtime) as provider:
        info = provider.info()
        problems = [f"info() gives {key!r} as no string" for key, value in info.items() if not isinstance(value, str)]
        problems += _running(provider, model)
        for each in filter(None, [runtime, runtime.unoptimized(), runtime.in_full_precision()]):
            problems += (f"on {each}, {problem}" for problem in _judging(provider, Side(model, each)))
        return [*problems, *_refusing(provider)]


def _network() -> Model:
    model, random = onnx.parser.parse_model(_HEADER + _NETWORK), np.random.default_rng(0)
    for name, shape in _WEIGHTS.items():
        values = random.uniform(0.5 if name == "scale" else -1, 1, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return load_model(model)


def _sample(seed: int) -> Arrays:
    return {"image": np.random.default_rng(seed).standard_normal((1, 4, 8, 8), np.float32)}


def _running(provider: Provider, model: Model) -> Iterator[str]:
    with provider.load(model) as session:
        first = session.run(inputs := _sample(1))
        kept = {name: np.array(value) for name, value in first.items()}
        second = session.run(_sample(2))
        if not np.array_equal(inputs["image"], _sample(1)["image"]):
            yield "a run changes its inputs"
        for spec in model.outputs:
            given = first.get(spec.name)
            if not isinstance(given, np.ndarray) or (given.dtype, given.shape) != (spec.dtype, spec.shape):
                yield f"the output {spec.name!r} is not a {spec.dtype} array of the shape {spec.shape}"
            elif not np.array_equal(given, kept[spec.name]):
                yield f"the next run overwrites the output {spec.name!r}"
            elif np.array_equal(given, second[spec.name]):
                yield f"the output {spec.name!r} is the same for other inputs"


def _judging(provider: Provider, side: Side) -> Iterator[str]:
    with provider.load(side.model, side.runtime) as session:
        inputs = _sample(3)
        found = audit_run(Run(side, provider, session, inputs, session.run(inputs)), Scope(_BUDGET))
    if found.failure is not None:
        yield f"tapping fails: {found.failure.message}"
        return
    for finding in {each.region: each for each in map(found.of, found.ran_on)}.values():
        nodes = " + ".join(finding.region.nodes)
        if isinstance(finding, Unknown):
            yield f"{nodes} is not judged: {finding.reason}"
        elif not isinstance(finding, Right):
            yield f"{nodes} is wrong: {finding.description}"
        elif finding.own is not None and finding.own.undeclared:
            yield f"{nodes} is computed in {FORMATS[finding.own.format or '']}, which the runtime does not declare"


def _refusing(provider: Provider) -> Iterator[str]:
    try:
        with provider.load(load_model(onnx.parser.parse_model(_HEADER + _UNKNOWN))) as session:
            session.run(_sample(1))
    except ProviderError as error:
        if error.kind == "crash":
            yield "it crashes on an operator that it does not know"
    else:
        yield "it runs a model with an operator that does not exist, instead of refusing it"
