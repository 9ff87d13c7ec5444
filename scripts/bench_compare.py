"""Time whole onnxval processes beside Polygraphy and a bare script. Needs polygraphy and psutil."""

from __future__ import annotations

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
import onnx
import onnxruntime as ort
import psutil
from PIL import Image
from wrong_weight import plant

import onnxval
from onnxval.runtimes import parse_providers
from onnxval.runtimes.ort.runtime import OrtRuntime

POLYGRAPHY = """
import sys, numpy as np, onnx
from polygraphy import constants
from polygraphy.backend.onnx import BytesFromOnnx, ModifyOutputs
from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
from polygraphy.comparator import Comparator
first, second, inputs, provider = sys.argv[1:]
def runner(path, provider, name):
    model = BytesFromOnnx(ModifyOutputs(onnx.load(path), outputs=constants.MARK_ALL))
    return OnnxrtRunner(SessionFromOnnx(model, providers=[provider]), name=name)
runners = [runner(first, "cpu", "a"), runner(second, provider, "b")]
results = Comparator.run(runners, data_loader=[dict(np.load(inputs))])
Comparator.compare_accuracy(results)
"""
BARE = """
import sys, numpy as np, onnx, onnxruntime as ort
first, second, inputs, provider = sys.argv[1:]
def tapped(path, provider):
    model = onnx.load(path)
    names = [name for node in model.graph.node for name in node.output if name]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = ort.InferenceSession(model.SerializeToString(), providers=[provider.upper() + "ExecutionProvider"])
    return session.run(None, dict(np.load(inputs)))
print(sum(not np.allclose(a, b, 1e-5, 1e-5) for a, b in zip(tapped(first, "cpu"), tapped(second, provider))))
"""
_SAMPLE_SECONDS = 0.1


@dataclass(frozen=True)
class Bench:
    """`before` is a checkout of an earlier onnxval, which then runs each job too."""

    folder: Path
    before: Path | None
    has_peers: bool
    rounds: int

    def measure(self, command: list[str | Path], allowed: tuple[int, ...] = (0,), code: Path | None = None) -> str:
        """The median wall time, and the peak resident memory of the process and its children added up."""
        environment = dict(os.environ)
        if code is not None:
            environment["PYTHONPATH"] = os.pathsep.join([str(code.resolve()), os.environ.get("PYTHONPATH", "")])
        times, peaks = zip(*(_run(command, allowed, environment) for _ in range(self.rounds)), strict=True)
        return f"{statistics.median(times):7.1f} s {max(peaks) / 1e9:6.2f} GB"

    def command(self, label: str, *arguments: str | Path, allowed: tuple[int, ...] = (0, 1)) -> None:
        report = self.folder / "report.json"
        for suffix, code in [("", None)] + [(", before", self.before)] * (self.before is not None):
            report.unlink(missing_ok=True)
            figures = self.measure(["-m", "onnxval", *arguments], allowed, code)
            click.echo(f"{label + suffix:<40}{figures}   {_outcome(report) if report.exists() else ''}")

    def compare(self, label: str, *arguments: str | Path) -> None:
        self.command(label, "compare", *arguments, "--json", self.folder / "report.json")

    def peers(self, *arguments: str | Path) -> None:
        for label, script in (("bare script", BARE), ("Polygraphy", POLYGRAPHY)) if self.has_peers else ():
            click.echo(f"{label:<40}{self.measure(['-c', script, *arguments])}")

    def floor(self, label: str, script: str, *arguments: str | Path) -> None:
        click.echo(f"{label:<40}{self.measure(['-c', script, *arguments])}")


def _run(command: list[str | Path], allowed: tuple[int, ...], environment: dict[str, str]) -> tuple[float, int]:
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([sys.executable, "-P", *map(str, command)], stdout=log, stderr=log, env=environment)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                root = psutil.Process(process.pid)
                peak = max(peak, sum(each.memory_info().rss for each in [root, *root.children(recursive=True)]))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SAMPLE_SECONDS)
        if process.returncode not in allowed:
            log.seek(0)
            raise click.ClickException(log.read().decode(errors="replace")[-2000:])
    return time.perf_counter() - start, peak


def _outcome(report: Path) -> str:
    found = json.loads(report.read_text())["comparisons"][0]
    judged = "; {judged} of {nodes} nodes, {samples_judged} of {samples} samples judged"
    coverage = judged.format(**found["coverage"]) if found.get("coverage") else ""
    return f"{found['verdict']} {(found['first_divergent'] or {}).get('node', '')}{coverage}"


@click.group(help=__doc__)
@click.option("--before", type=click.Path(exists=True, path_type=Path), help="A checkout to run each job with, too.")
@click.option("--peers/--no-peers", default=True, help="Also run Polygraphy and the bare script.")
@click.option("--rounds", default=1, show_default=True, help="The median time is shown.")
@click.pass_context
def main(context: click.Context, before: Path | None, peers: bool, rounds: int) -> None:
    context.obj = Bench(Path(context.with_resource(tempfile.TemporaryDirectory())), before, peers, rounds)


model_argument = click.argument("path", type=click.Path(exists=True, path_type=Path))


@main.command()
@model_argument
@click.pass_obj
def twin(bench: Bench, path: Path) -> None:
    """MODEL.onnx, with its inputs in MODEL.npz, against a copy with one wrong weight in its middle Conv."""
    wrong, inputs = bench.folder / "wrong.onnx", path.with_suffix(".npz")
    click.echo(f"one wrong weight in {plant(path, wrong, 0.5, lambda size: 0)}")
    bench.compare("onnxval", path, "--against", wrong, "--inputs", inputs, "--providers", "cpu", "--memory", "1GB")
    bench.peers(path, wrong, inputs, "cpu")


@main.command()
@model_argument
@click.option("--providers", default="cpu,cuda", show_default=True)
@click.option("--no-explain", is_flag=True, help="Judge the nodes, but run no experiments.")
@click.pass_obj
def model(bench: Bench, path: Path, providers: str, no_explain: bool) -> None:
    """MODEL.onnx, with its inputs in MODEL.npz. The peers compare cpu with cuda."""
    inputs = path.with_suffix(".npz")
    bench.compare("onnxval", path, "--inputs", inputs, "--providers", providers, *["--no-explain"] * no_explain)
    bench.peers(path, path, inputs, "cuda")


@main.command()
@click.pass_context
def resnet(context: click.Context) -> None:
    """torchvision's ResNet-50, untrained, at batch 8: cpu against cuda."""
    import torch
    import torchvision

    torch.manual_seed(0)
    path, x = context.obj.folder / "resnet50.onnx", torch.randn(8, 3, 224, 224)
    torch.onnx.export(
        torchvision.models.resnet50().eval(), (x,), path, dynamo=False, opset_version=17, input_names=["x"]
    )
    np.savez(path.with_suffix(".npz"), x=x.numpy())
    context.invoke(model, path=path)


@main.command()
@model_argument
@click.option("--providers", default="cpu,cuda", show_default=True)
@click.option("--count", "counts", default=[200], multiple=True, show_default=True)
@click.pass_obj
def images(bench: Bench, path: Path, providers: str, counts: list[int]) -> None:
    """A folder of JPEG files through a model that takes pixels of 0 to 255: MODEL.npz's image, shifted."""
    (pixels,) = np.load(path.with_suffix(".npz")).values()
    for count in counts:
        folder = bench.folder / str(count)
        folder.mkdir()
        for index in range(count):
            shifted = np.roll(pixels[0], divmod(index, 50), (1, 2))
            Image.fromarray(shifted.transpose(1, 2, 0).astype(np.uint8)).save(folder / f"{index}.jpg")
        arguments = ("--inputs", folder, "--preprocess", "scale=1", "--providers", providers)
        bench.compare(f"{count:,} images", path, *arguments)


@main.command()
@click.pass_obj
def start(bench: Bench) -> None:
    """What every run pays before it does any work."""
    path = save_chain(bench.folder, 10)
    bench.floor("importing onnx and onnxruntime", "import onnx, onnxruntime")
    bench.floor("importing torch and triton too", "import onnx, onnxruntime, torch, triton")
    bench.command("onnxval providers", "providers")
    bench.command("a missing input file", "compare", path, "--inputs", bench.folder / "missing.npz", allowed=(2,))
    bench.compare("10 nodes", path, "--providers", "cpu,triton")


@main.command()
@model_argument
@click.option("--providers", default="cpu:opt=none,cpu", show_default=True, help="Two of ORT's.")
@click.option("--count", default=200, show_default=True)
@click.option("--rounds", default=3, show_default=True)
def samples(path: Path, providers: str, count: int, rounds: int) -> None:
    """The time of each further sample, against that of the two providers' plain inference."""
    base = dict(np.load(path.with_suffix(".npz")))
    drawn = [{name: np.roll(value, index, -1) for name, value in base.items()} for index in range(count + 1)]

    def plain(runtime: OrtRuntime) -> float:
        options = ort.SessionOptions()
        options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, runtime.level_name)
        options.log_severity_level = 3
        session = ort.InferenceSession(path, options, [(runtime.execution_provider, runtime.execution_options)])
        session.run(None, drawn[0])
        start = time.perf_counter()
        for inputs in drawn[1:]:
            session.run(None, inputs)
        return time.perf_counter() - start

    def note(activity: str, done: int, total: int | None) -> None:
        if activity == "running samples":
            marks.append(time.perf_counter())

    for _ in range(rounds):
        marks: list[float] = []
        theirs = sum(map(plain, parse_providers(providers)))
        found = onnxval.compare(path, providers, drawn, inspect=5, progress=note).comparisons[0].samples
        ours, rest = marks[-1] - marks[0], time.perf_counter() - marks[-1]
        click.echo(
            f"{count} samples: plain {theirs:.1f} s, onnxval {ours:.1f} s ({ours / theirs:.2f}×); "
            f"{len(found.changed)} changed; then {rest:.1f} s to inspect {len(found.inspected)}"
        )


@main.command()
@click.pass_obj
def scaling(bench: Bench) -> None:
    """Chains of 1,000 and 10,000 nodes, and 200 and 2,000 samples that are all judged, on cpu and triton."""
    for nodes, count in ((1_000, 1), (10_000, 1), (10, 200), (10, 2_000)):
        arguments = ("--providers", "cpu,triton", "--iterations", str(count), "--inspect", str(count))
        bench.compare(f"{nodes:,} nodes, {count:,} samples", save_chain(bench.folder, nodes), *arguments)


def save_chain(folder: Path, nodes: int) -> Path:
    steps = ("MatMul(t{0}, w)", "Add(t{0}, t0)", "Tanh(t{0})")
    body = " ".join(f"t{index + 1} = {steps[index % 3].format(index)}" for index in range(nodes))
    header = f'<ir_version: 10, opset_import: ["": 18]> chain (float[256,64] t0) => (float[256,64] t{nodes})'
    chain = onnx.parser.parse_model(f"{header} {{ {body} }}")
    weights = np.random.default_rng(0).normal(0, 0.05, (64, 64)).astype(np.float32)
    chain.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(chain, folder / "chain.onnx")
    return folder / "chain.onnx"


if __name__ == "__main__":
    main()
