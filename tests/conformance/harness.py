"""ONNX's conformance cases, run through any layers of the interpreter.

cases = load_cases(request.config)
outcome = run_case(cases[name], [("triton", table), ("torch", OPERATORS)], device)
"""

import fcntl
import functools
import json
import warnings
import zipfile
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import numpy as np
import onnx
from conformance.exceptions import LIKE_ORT
from onnx import numpy_helper

from onnxval.errors import ProviderError
from onnxval.interpreter.run import Interpreter
from onnxval.load.model import load_model


@dataclass
class Case:
    """`op_types` are those of the top-level nodes. The model and its data are read on demand."""

    name: str
    op_types: list
    rtol: float
    atol: float
    layout: list
    archive: zipfile.ZipFile = field(repr=False)

    def model(self):
        return onnx.load_model_from_string(self.archive.read(self.name))

    def data_sets(self):
        """Pairs of inputs and expected outputs."""
        return self._restore(self.layout)

    def _restore(self, item):
        if isinstance(item, list):
            return [self._restore(each) for each in item]
        return item and numpy_helper.to_array(onnx.load_tensor_from_string(self.archive.read(item)))


@dataclass
class Outcome:
    """`status` is `passed`, `failed` or `uncovered` (some node is in none of the layers)."""

    status: str
    detail: str = ""
    labels: frozenset = frozenset()


def load_cases(config):
    """The cases by name. Generating them takes half a minute, so they are kept in pytest's cache."""
    return _open_archive(config.cache.mkdir("conformance") / f"onnx-{onnx.__version__}.zip")


@functools.cache
def _open_archive(path):
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # other test processes wait for the first
        if not path.exists():
            _generate(path.with_suffix(".part"))
            path.with_suffix(".part").rename(path)
    archive = zipfile.ZipFile(path)
    return {entry["name"]: Case(**entry, archive=archive) for entry in json.loads(archive.read("index"))}


def _generate(path):
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    with zipfile.ZipFile(path, "w") as archive:

        def store(item, key):
            if isinstance(item, list | tuple):
                return [store(each, f"{key}/{index}") for index, each in enumerate(item)]
            if item is None:
                return None
            tensor = item if isinstance(item, onnx.TensorProto) else numpy_helper.from_array(np.asarray(item))
            archive.writestr(key, tensor.SerializeToString())
            return key

        index = []
        for case in cases:
            archive.writestr(case.name, case.model.SerializeToString())
            op_types = [node.op_type for node in case.model.graph.node]
            layout = store(case.data_sets, case.name)
            index.append(
                {"name": case.name, "op_types": op_types, "rtol": case.rtol, "atol": case.atol, "layout": layout}
            )
        archive.writestr("index", json.dumps(index))


class _WithoutFallback(Interpreter):
    def _replay(self, node, inputs, scope, name):
        raise ProviderError(node.op_type, kind="unsupported", node=name)


def run_case(case, layers, device="cpu"):
    """Compare at the case's own tolerance, and check that no input was written to."""
    model = load_model(case.model())
    interpreter = _WithoutFallback(model, device, layers)
    try:
        for (inputs, expected), (originals, _) in zip(case.data_sets(), case.data_sets(), strict=True):
            feeds = {value.name: given for value, given in zip(model.graph.inputs, inputs, strict=False)}
            if any(fnmatchcase(case.name, pattern) for pattern in LIKE_ORT):
                # With no layers, every node runs on ONNX Runtime.
                expected = list(Interpreter(model, layers=[]).run(feeds).values())
            results = interpreter.run(feeds)
            _assert_close([results[spec.name] for spec in model.outputs], expected, case.rtol, case.atol)
            _assert_close(inputs, originals, 0, 0)
    except ProviderError as error:
        return Outcome("uncovered" if error.kind == "unsupported" else "failed", str(error))
    except AssertionError as error:
        return Outcome("failed", str(error), frozenset(interpreter.ran_on.values()))
    return Outcome("passed", labels=frozenset(interpreter.ran_on.values()))


def _assert_close(actual, expected, rtol, atol):
    if expected is None:
        assert actual is None, "an optional should be empty"
    elif isinstance(expected, list):
        assert isinstance(actual, list) and len(actual) == len(expected), "sequences differ in length"
        for pair in zip(actual, expected, strict=True):
            _assert_close(*pair, rtol, atol)
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
            f"{actual.dtype}{list(actual.shape)} should be {expected.dtype}{list(expected.shape)}"
        )
        if "float" not in expected.dtype.name:
            np.testing.assert_array_equal(actual, expected)
            return
        if expected.dtype.name == "bfloat16" and rtol:
            rtol = max(rtol, 2**-6)  # as ONNX's own runner does
        with np.errstate(invalid="ignore"):  # widening a signalling NaN
            np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol, atol)
