"""Time whole models on the `triton` provider beside ONNX Runtime CUDA without TF32. Needs a GPU and onnxruntime-gpu.

    python scripts/bench_models.py centerface_nms.onnx resnet50.onnx

Each model's inputs are in the .npz beside it, as `scripts/fetch_models.py` writes them. Exits with 1 if a replayed run
does not have the bits of the first, which goes node by node.
"""

import statistics
import time
from pathlib import Path

import click
import numpy as np

from onnxval.load.model import load_model
from onnxval.runtimes import Provider, parse_provider

WARM_UP = 5


def timed_runs(name: str, path: Path, runs: int) -> tuple[list[float], bool]:
    """Milliseconds from arrays on the host to arrays on the host, and whether the last run repeated the first."""
    inputs, times, outputs = dict(np.load(path.with_suffix(".npz"))), [], []
    with Provider(parse_provider(name)) as provider, provider.load(load_model(path)) as session:
        for _ in range(WARM_UP + runs):
            start = time.perf_counter()
            outputs[1:] = [session.run(inputs)]
            times.append((time.perf_counter() - start) * 1e3)
    return times, all(value.tobytes() == outputs[1][key].tobytes() for key, value in outputs[0].items())


@click.command()
@click.argument("models", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--runs", default=50, show_default=True)
def main(models: tuple[Path, ...], runs: int) -> None:
    click.echo("| Model | First run, ms | Node by node | Replayed | cuda:tf32=off | Ratio |\n|---|---|---|---|---|---|")
    for path in models:
        times, repeats = timed_runs("triton", path, runs)
        ours, theirs = (
            statistics.median(each[WARM_UP:]) for each in (times, timed_runs("cuda:tf32=off", path, runs)[0])
        )
        click.echo(
            f"| {path.stem} | {times[0]:.0f} | {times[1]:.1f} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.2f}× |"
        )
        if not repeats:
            raise SystemExit(f"{path}: a replayed run has other bits than the first")


if __name__ == "__main__":
    main()
