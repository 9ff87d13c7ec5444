"""Print the largest share of its allowance that each operator uses in healthy models.

python scripts/calibrate.py FOLDER/*.onnx --providers cpu:opt=none,cpu,triton     (inputs are read from MODEL.npz)

A fused region is listed under its last node. Exits with 1 on a false fault, or if a comparison could not be made.
"""

from __future__ import annotations

import logging
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import click

import onnxval
from onnxval.report import Report


def narrowed_twins(model: Path, folder: Path) -> Iterator[Path]:
    """The model in float16, and with its convolutions quantized in both of ONNX's formats."""
    from onnxruntime import set_default_logger_severity
    from real_models import variants

    set_default_logger_severity(3)  # The quantizer warns of every unused weight.
    variants.float16(model, half := folder / f"{model.stem}_fp16.onnx")
    yield half
    for form in ("QDQ", "QOperator"):
        variants.static_int8(model, quantized := folder / f"{model.stem}_{form.lower()}.onnx", form)
        yield quantized


def summarise(report: Report) -> bool:
    """Print a line for each provider, and say whether every comparison was made without a false fault."""
    shares: dict[str, dict[str, float]] = {}
    for node in (node for comparison in report.comparisons for node in comparison.nodes):
        for own in filter(None, (node.reference_own, node.own)):
            by_operator = shares.setdefault(own.provider, {})
            key = f"{node.op_type} ({own.precision})" if own.precision else node.op_type
            by_operator[key] = max(by_operator.get(key, 0), own.allowance_used)
    for provider, by_operator in shares.items():
        used = sorted(((share, key) for key, share in by_operator.items() if share), reverse=True)
        click.echo(f"  {provider}: " + ", ".join(f"{key} {share:.2f}" for share, key in used))
    for comparison in report.comparisons:
        statuses = ", ".join(f"{n} {status}" for status, n in Counter(n.status for n in comparison.nodes).items())
        click.echo(f"  {comparison.reference} vs {comparison.candidate}: {comparison.verdict}; {statuses}")
        if comparison.faults:
            click.echo(f"  false faults: {', '.join(comparison.faults)}")
        if comparison.verdict in ("error", "inconclusive"):
            click.echo(f"  not compared: {comparison.failure.message if comparison.failure else comparison.summary}")
    return not any(comparison.verdict in ("fault", "error", "inconclusive") for comparison in report.comparisons)


@click.command(help=__doc__)
@click.argument("models", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--providers", default="cpu:opt=none,cpu", show_default=True)
@click.option("--twins", is_flag=True, help="Also calibrate on float16 and statically quantized twins of each model.")
def main(models: tuple[Path, ...], providers: str, twins: bool) -> None:
    logging.disable(logging.WARNING)
    healthy = True
    with tempfile.TemporaryDirectory() as folder:
        for model in models:
            inputs = model.with_suffix(".npz")
            for path in [model, *(narrowed_twins(model, Path(folder)) if twins else ())]:
                start = time.perf_counter()
                report = onnxval.compare(path, providers=providers.split(","), inputs=inputs, explain=False)
                click.echo(f"{path.stem} ({time.perf_counter() - start:.0f} s)")
                healthy &= summarise(report)
    sys.exit(0 if healthy else 1)


if __name__ == "__main__":
    main()
