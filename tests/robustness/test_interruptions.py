"""Signals and a full disk leave no half-written file, no temporary file and no worker."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import onnx
import pytest
from click.testing import CliRunner

import onnxval
from graphs import normal, parse
from onnxval.cli import main
from onnxval.cli.signals import interruptible

ENDLESS = """(float[8] x) => (float[8] y) {
    a = Neg(x)
    y = Loop(n, yes, a) <body = body (int64 i, bool go, float[8] v) => (bool more, float[8] w) {
        more = Identity(go)  w = Neg(v)
    }>
}"""


def endless_model():
    return parse(ENDLESS, n=2**62, yes=True)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def workers_in(folder):
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            found += [file] * (os.fsencode(folder) in file.read_bytes())
    return found


def test_a_hang_in_ort_is_found_at_its_node():
    failure = onnxval.compare(endless_model(), "cpu,cpu", timeout=1).comparisons[0].failure
    assert (failure.kind, failure.node) == ("timeout", "Loop_1")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_a_hung_recording(tmp_path, ending):
    scratch, results = tmp_path / "scratch", tmp_path / "results"
    scratch.mkdir()
    onnx.save(endless_model(), tmp_path / "m.onnx")
    with subprocess.Popen(
        [sys.executable, "-m", "onnxval", "record", tmp_path / "m.onnx", "-o", results / "run.rec"],
        env=os.environ | {"TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        try:
            wait_until(lambda: list(results.glob("*/run.rec")))
            assert workers_in(scratch)
        finally:
            command.send_signal(ending)
        try:
            message = command.communicate(timeout=60)[1]
        finally:
            command.kill()
    wait_until(lambda: not workers_in(scratch))
    assert not list(scratch.glob("onnxval*")) and not (results / "run.rec").exists()
    if ending != signal.SIGKILL:
        assert (command.returncode, message) == (130, "onnxval: interrupted\n")
        assert not list(results.iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGALRM")
def test_a_swallowed_interrupt_is_raised_again():
    with pytest.raises(KeyboardInterrupt), interruptible():
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
        time.sleep(30)


def test_ctrl_c_stops_providers_that_hang_on_a_later_sample():
    def samples():
        yield {"x": normal(8), "n": 1}
        yield {"x": normal(8), "n": 2**62}

    def interrupt(activity, done, total):
        if activity == "running samples":
            raise KeyboardInterrupt

    model = parse(ENDLESS.replace("(float[8] x)", "(float[8] x, int64 n)"), yes=True)
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        onnxval.compare(model, "cpu,cpu", samples(), progress=interrupt, timeout=60)
    assert time.monotonic() - start < 60


@pytest.mark.parametrize(
    "arguments",
    [["record", "-o"], *(["compare", "--providers", "cpu,cpu", flag] for flag in ("--json", "--html"))],
    ids=["recording", "report", "page"],
)
def test_a_full_disk_leaves_the_earlier_file(tmp_path, arguments):
    model, output = tmp_path / "m.onnx", tmp_path / "output"
    onnx.save(parse("(float[999] x) => (float[999] y) { y = Exp(x) }"), model)
    line = [*arguments, str(output), str(model)]
    assert CliRunner().invoke(main, line).exit_code == 0
    earlier, limits = output.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        result = CliRunner().invoke(main, line)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.exit_code == 2 and f"cannot write {output}" in result.output
    assert output.read_bytes() == earlier and sorted(tmp_path.iterdir()) == [model, output]
