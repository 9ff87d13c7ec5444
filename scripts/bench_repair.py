"""Time `onnxval repair --to float16` beside onnxconverter-common's auto_convert_mixed_precision, which it needs.

That tool takes one sample and a tolerance, and runs on ORT's CPU provider, which computes float16 nodes in float32.
So both tools get that job, on one sample. Each answer is then run in true float16 on the other samples.
Times are CPU seconds, with those of worker processes.
"""

from __future__ import annotations

import ast
import contextlib
import io
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import onnx
from onnxconverter_common import auto_convert_mixed_precision, float16

import onnxval
from onnxval.load.model import load_model
from onnxval.load.samples import open_samples
from onnxval.repairs import job  # noqa: F401  Neither tool's imports are timed.


def cpu_seconds() -> float:
    """Workers outlive a call, so they are found among the running processes."""
    ticks = 0
    for task in Path("/proc/self/task").iterdir():
        for child in (task / "children").read_text().split():
            ticks += sum(map(int, Path(f"/proc/{child}/stat").read_text().rpartition(")")[2].split()[11:13]))
    return sum(os.times()[:4]) + ticks / os.sysconf("SC_CLK_TCK")


def by_onnxval(model: str, sample: dict[str, Any], output: Path, gate: dict[str, Any]) -> tuple[int, int]:
    found = onnxval.repair(model, "cpu:float16=widened", sample, to="float16", output=output, **gate)
    if found.output is None:
        raise ValueError(found.summary)
    return len(found.kept), found.trials


def without_round_trips(graph: onnx.GraphProto) -> None:
    """In place of the converter's own step, which in 1.16.0 crashes where a kept node's output has several readers."""
    casts = [node for node in graph.node if node.op_type == "Cast"]
    narrowed = {node.output[0]: node.input[0] for node in casts if node.attribute[0].i == onnx.TensorProto.FLOAT16}
    for node in (node for node in casts if node.attribute[0].i == onnx.TensorProto.FLOAT):
        node.input[0] = narrowed.get(node.input[0], node.input[0])


def by_converter(model: str, sample: dict[str, Any], output: Path, gate: dict[str, Any]) -> tuple[int, int]:
    float16.remove_unnecessary_cast_node = without_round_trips
    proto = onnx.load(model)
    for index, node in enumerate(proto.graph.node):
        node.name = node.name or f"{node.op_type}_{index}"
    with contextlib.redirect_stdout(io.StringIO()) as log, warnings.catch_warnings(action="ignore"):
        converted = auto_convert_mixed_precision(proto, sample, None, gate["rtol"], gate["atol"], True)
    onnx.save(converted, output)
    kept = ast.literal_eval(log.getvalue().rpartition("Done: ")[2].partition("\n")[0])
    return len(kept), log.getvalue().count("Running attempt") + 1


TOOLS: dict[str, Callable[..., tuple[int, int]]] = {"onnxval": by_onnxval, "onnxconverter-common": by_converter}


@click.command(help=__doc__)
@click.argument("model")
@click.argument("inputs")
@click.option("--preprocess")
@click.option("--iterations", type=int, help="Read at most so many samples.")
@click.option("--sample", default=0, show_default=True, help="The index of the sample to search on.")
@click.option("--atol", default=0.01, show_default=True)
@click.option("--rtol", default=0.001, show_default=True)
@click.option("--tool", "tools", type=click.Choice(list(TOOLS)), multiple=True)
def main(
    model: str, inputs: str, preprocess: str, iterations: int, sample: int, tools: tuple[str, ...], **tolerance: float
) -> None:
    samples = open_samples(load_model(model), inputs, preprocess=preprocess, iterations=iterations)
    others = [each.arrays for each in samples]
    searched = others.pop(sample)
    gate: dict[str, Any] = {"detections": "none", **tolerance}
    for name in tools or TOOLS:
        with tempfile.TemporaryDirectory() as folder:
            output, cpu, wall = Path(folder, "mixed.onnx"), cpu_seconds(), time.monotonic()
            try:
                kept, runs = TOOLS[name](model, searched, output, gate)
            except Exception as error:
                click.echo(f"{name}: failed after {cpu_seconds() - cpu:.1f} CPU s: {str(error)[:200]}")
                continue
            spent = f"{cpu_seconds() - cpu:.1f} CPU s ({time.monotonic() - wall:.1f} s)"
            click.echo(f"{name}: {kept} nodes kept, {runs} models run, {spent}")
            if others:
                report = onnxval.compare(model, "cpu:float16=true", others, against=output, inspect=0)
                click.echo(f"  on the other samples, in true float16: {report.comparisons[0].summary}")


if __name__ == "__main__":
    main()
