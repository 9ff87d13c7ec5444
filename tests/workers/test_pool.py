"""Workers are reused, but never shared, and never with stale code."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import onnxval
from graphs import normal, parse
from onnxval.load.model import load_model
from onnxval.workers import open_provider

NEGATION = parse("(float[8] x) => (float[8] y) { y = Neg(x) }")


def test_threads_get_their_own_results():
    def first_result(gain):
        model = load_model(parse("(float[1] x) => (float[1] y) { y = Mul(x, g) }", g=np.float32(gain)))
        with open_provider("cpu") as provider, provider.load(model) as session:
            return session.run({"x": np.ones(1, np.float32)})["y"].item()

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(first_result, range(30))) == list(range(30))


def test_comparisons_run_side_by_side():
    with ThreadPoolExecutor(2) as threads:
        reports = threads.map(lambda seed: onnxval.compare(NEGATION, "cpu,cpu:opt=none", seed=seed), range(8))
        assert {report.verdict for report in reports} == {"identical"}


def test_a_worker_is_reused_and_left_clean():
    with open_provider("cpu") as provider:
        provider.load(load_model(NEGATION)).run({"x": normal(8)})
        worker = provider.worker()
    provider.close()
    assert [file.name for file in worker.scratch.iterdir()] == ["node"]
    with open_provider("cpu") as first, open_provider("cpu") as second:
        assert first.worker() is worker and second.worker() is not worker


def test_an_edit_to_a_module_that_the_kernels_import_is_seen(tmp_path):
    kernels, gains = tmp_path / "kernels.py", tmp_path / "gains.py"
    kernels.write_text("import gains, onnxval\nneg = onnxval.kernel('Neg')(lambda x: x * gains.GAIN)\n")
    gains.write_text("GAIN = -2\n")
    assert onnxval.compare(NEGATION, "cpu,triton", kernels=kernels).verdict == "fault"
    gains.write_text("GAIN = -1\n")
    assert onnxval.compare(NEGATION, "cpu,triton", kernels=kernels).verdict == "identical"
    assert sorted(tmp_path.iterdir()) == [gains, kernels]
