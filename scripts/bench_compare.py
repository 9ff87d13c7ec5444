"""Time whole onnxval processes beside Polygraphy and a bare script. Needs polygraphy and psutil."""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np
import onnx
import onnxruntime as ort
import psutil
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


def measure(command: list[str | Path], allowed: tuple[int, ...] = (0,)) -> str:
    """Wall time, and the peak resident memory of the process and its children added up."""
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([sys.executable, *map(str, command)], stdout=log, stderr=log)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                root = psutil.Process(process.pid)
                peak = max(peak, sum(each.memory_info().rss for each in [root, *root.children(recursive=True)]))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SAMPLE_SECONDS)
        if process.returncode not in allowed:
            log.seek(0)
            raise click.ClickException(log.read().decode(errors="replace")[-2000:])
    return f"{time.perf_counter() - start:7.1f} s {peak / 1e9:6.2f} GB"


def onnxval_row(label: str, folder: Path, *arguments: str | Path) -> None:
    figures = measure(["-m", "onnxval", "compare", *arguments, "--json", folder / "report.json"], allowed=(0, 1))
    found = json.loads((folder / "report.json").read_text())["comparisons"][0]
    click.echo(f"{label:<28}{figures}   {found['verdict']} {(found['first_divergent'] or {}).get('node', '')}")


def peer_rows(peers: bool, *arguments: str | Path) -> None:
    for label, script in (("bare script", BARE), ("Polygraphy", POLYGRAPHY)) if peers else ():
        click.echo(f"{label:<28}{measure(['-c', script, *arguments])}")


@click.group(help=__doc__)
@click.pass_context
def main(context: click.Context) -> None:
    context.obj = Path(context.with_resource(tempfile.TemporaryDirectory()))


peers_option = click.option("--peers/--no-peers", default=True, help="Also run Polygraphy and the bare script.")


@main.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@peers_option
@click.pass_obj
def twin(folder: Path, path: Path, peers: bool) -> None:
    """MODEL.onnx, with its inputs in MODEL.npz, against a copy with one wrong weight in its middle Conv."""
    wrong, inputs = folder / "wrong.onnx", path.with_suffix(".npz")
    click.echo(f"one wrong weight in {plant(path, wrong, 0.5, lambda size: 0)}")
    arguments = (path, "--against", wrong, "--inputs", inputs, "--providers", "cpu", "--memory", "1GB")
    onnxval_row("onnxval --memory 1GB", folder, *arguments)
    peer_rows(peers, path, wrong, inputs, "cpu")


@main.command()
@peers_option
@click.pass_obj
def cuda(folder: Path, peers: bool) -> None:
    """torchvision's ResNet-50, untrained, at batch 8: cpu against cuda."""
    import torch
    import torchvision

    torch.manual_seed(0)
    path, inputs, x = folder / "resnet50.onnx", folder / "inputs.npz", torch.randn(8, 3, 224, 224)
    torch.onnx.export(
        torchvision.models.resnet50().eval(), (x,), path, dynamo=False, opset_version=17, input_names=["x"]
    )
    np.savez(inputs, x=x.numpy())
    onnxval_row("onnxval", folder, path, "--inputs", inputs, "--providers", "cpu,cuda")
    peer_rows(peers, path, path, inputs, "cuda")


@main.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path))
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
        found = onnxval.compare(path, providers, drawn, progress=note).comparisons[0].samples
        ours, rest = marks[-1] - marks[0], time.perf_counter() - marks[-1]
        click.echo(
            f"{count} samples: plain {theirs:.1f} s, onnxval {ours:.1f} s ({ours / theirs:.2f}×); "
            f"{len(found.changed)} changed; then {rest:.1f} s to inspect {len(found.inspected)}"
        )


@main.command()
@click.pass_obj
def scaling(folder: Path) -> None:
    """Chains of 1,000 and 10,000 nodes, and 200 and 2,000 samples, on cpu and triton."""
    for nodes, count in ((10, 1), (1_000, 1), (10_000, 1), (10, 200), (10, 2_000)):
        steps = ("MatMul(t{0}, w)", "Add(t{0}, t0)", "Tanh(t{0})")
        body = " ".join(f"t{index + 1} = {steps[index % 3].format(index)}" for index in range(nodes))
        header = f'<ir_version: 10, opset_import: ["": 18]> chain (float[256,64] t0) => (float[256,64] t{nodes})'
        model = onnx.parser.parse_model(f"{header} {{ {body} }}")
        weights = np.random.default_rng(0).normal(0, 0.05, (64, 64)).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
        onnx.save(model, folder / "chain.onnx")
        arguments = ("--providers", "cpu,triton", "--iterations", str(count))
        onnxval_row(f"{nodes:,} nodes, {count:,} samples", folder, folder / "chain.onnx", *arguments)


if __name__ == "__main__":
    main()
