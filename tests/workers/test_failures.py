"""A provider that fails is reported as that, with its node, and the others' results survive."""

import os
import select
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import onnxval
from graphs import normal, parse
from onnxval.load.model import load_model
from onnxval.workers import open_provider, process

KERNELS = Path(__file__).with_name("unruly_kernels.py")
WORK, RAISE, CRASH, HANG, ALLOCATE = range(1, 6)


def model(behaviour):
    return parse(f"(float[8] x) => (float[8] y) {{ a = Neg(x)  b = Elu <alpha = {behaviour}.0> (a)  y = Neg(b) }}")


def test_a_kernel_that_prints_does_not_disturb_its_worker():
    assert onnxval.compare(model(WORK), "cpu,triton", kernels=KERNELS).exit_code == 0


def test_a_kernel_that_never_ran_is_inconclusive():
    report = onnxval.compare(parse("(float[8] x) => (float[8] y) { y = Neg(x) }"), "cpu,triton", kernels=KERNELS)
    assert report.exit_code == 3 and "Elu never ran" in report.comparisons[0].summary


@pytest.mark.parametrize(
    ("behaviour", "kind", "words"),
    [
        (RAISE, "error", "unruly_kernels.py:18 raised ValueError: no such mode"),
        (ALLOCATE, "memory", "allocate"),
        (CRASH, "crash", "SIGSEGV"),
        (HANG, "timeout", "--timeout"),
    ],
)
def test_a_failing_kernel(behaviour, kind, words):
    timeout = 1.5 if behaviour == HANG else None
    report = onnxval.compare(model(behaviour), "cpu,triton,cpu:opt=none", kernels=KERNELS, timeout=timeout)
    failed, survivor = report.comparisons
    assert (failed.failure.provider, failed.failure.kind, failed.failure.node) == ("triton", kind, "Elu_1")
    assert words in failed.failure.message
    assert (survivor.verdict, report.exit_code) == ("identical", 2)


def test_ort_out_of_memory_names_the_node():
    huge = parse("(float[1] x, int64[1] n) => (float y) { e = Expand(x, n)  y = ReduceSum <keepdims = 0> (e) }")
    failure = onnxval.compare(huge, "cpu,cpu", {"x": normal(1), "n": np.int64([2**55])}).comparisons[0].failure
    assert (failure.kind, failure.node) == ("memory", "Expand_0")


def test_a_killed_worker_is_reported_and_replaced():
    loaded = load_model(model(WORK))
    with open_provider("cpu") as provider, provider.load(loaded) as session:
        expected = session.run({"x": normal(8)})["y"]
        worker = provider.worker()
        os.kill(worker.pid, signal.SIGSTOP)
        threading.Timer(0.2, os.kill, (worker.pid, signal.SIGKILL)).start()
        with pytest.raises(onnxval.ProviderError, match="lack of memory"):
            session.run({"x": normal(8)})
        assert not worker.scratch.exists()
        np.testing.assert_array_equal(session.run({"x": normal(8)})["y"], expected)


def test_an_aborted_provider_starts_no_new_worker():
    with open_provider("cpu") as provider:
        provider.abort()
        living = set(process._living)
        with pytest.raises(onnxval.ProviderError, match="closed"):
            provider.info()
        assert process._living == living


def test_a_weight_with_too_few_bytes_is_named():
    model = parse("(float[4] x) => (float[4] y) { y = Add(x, bias) }", bias=np.ones(4, np.float32))
    model.graph.initializer[0].raw_data = b"\0" * 6
    with pytest.raises(onnxval.InputError, match="its weight 'bias' is damaged"):
        onnxval.compare(model, "cpu,cpu:opt=none")


def test_what_a_worker_started_ends_with_it(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    (kernels := tmp_path / "kernels.py").write_text(
        "import subprocess, onnxval\n"
        f"with open({str(pipe)!r}, 'w') as pipe: subprocess.Popen(['sleep', '60'], stdout=pipe)\n"
        "neg = onnxval.kernel('Neg')(lambda x: -x)\n"
    )
    with open_provider("triton", kernels) as provider:
        provider.info()
        assert not select.select([reader], [], [], 0)[0]
        provider.worker().stop()
    # The pipe becomes readable once its last writer is gone.
    assert select.select([reader], [], [], 30)[0]
    os.close(reader)
