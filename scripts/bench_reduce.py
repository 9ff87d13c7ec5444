"""Plant one wrong weight in the middle of a model, and time its reduction as a whole process.

python scripts/bench_reduce.py resnet50.onnx [--inputs resnet50.npz] [--polygraphy]
"""

from __future__ import annotations

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from wrong_weight import plant

from onnxval.load.model import load_model
from onnxval.load.samples import open_samples

POLYGRAPHY = [sys.executable, "-c", "import sys; from polygraphy.tools import main; sys.exit(main())"]


def timed(commands: list[list[str]], folder: Path) -> tuple[float, float]:
    """Seconds on the clock and of CPU. The latter includes every process that the commands waited for."""

    def cpu() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    start, used = time.perf_counter(), cpu()
    for command in commands:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{command} ended with {done.returncode}:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return time.perf_counter() - start, cpu() - used


def show(label: str, seconds: tuple[float, float], reduced: Path | None = None) -> list[str]:
    nodes = [node.name for node in onnx.load(reduced).graph.node] if reduced else []
    left = f"  {len(nodes)} node(s): {', '.join(nodes[:8])}" if reduced else ""
    print(f"{label:<34}{seconds[0]:7.1f} s{seconds[1]:7.1f} s of CPU{left}", flush=True)
    return nodes


def run_polygraphy(model: Path, folder: Path, tolerance: str) -> float:
    """Its documented way: save every layer's right output, then bisect with those as inputs and as the truth."""
    loader = "import numpy as np\n\ndef load_data():\n    yield dict(np.load('inputs.npz'))\n"
    (folder / "loader.py").write_text(loader)
    golden = (
        "--onnxrt --onnx-outputs mark all --data-loader-script loader.py --save-inputs in.json --save-outputs out.json"
    )
    merge = "data merge in.json out.json -o layers.json"
    show(
        "polygraphy run, data merge",
        timed([[*POLYGRAPHY, "run", str(model), *golden.split()], [*POLYGRAPHY, *merge.split()]], folder),
    )
    search = "debug reduce wrong.onnx -o bisected.onnx --mode bisect --load-inputs layers.json --check"
    check = "run polygraphy_debug.onnx --onnxrt --load-inputs layers.json --load-outputs out.json"
    command = [*POLYGRAPHY, *search.split(), *POLYGRAPHY, *check.split(), "--atol", tolerance, "--rtol", tolerance]
    seconds = timed([command], folder)
    show("polygraphy debug reduce", seconds, folder / "bisected.onnx")
    return seconds[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--inputs", help="[default: random values]")
    parser.add_argument("--error", type=float, default=1.0, help="What is added to the weight.")
    parser.add_argument("--polygraphy", action="store_true", help="Time it too; it needs onnx-graphsurgeon.")
    parser.add_argument("--tolerance", default="1e-3", help="Polygraphy's --atol and --rtol.")
    arguments = parser.parse_args()
    model = arguments.model.absolute()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        planted = plant(model, folder / "wrong.onnx", arguments.error, lambda size: size // 2 + 17)
        np.savez(folder / "inputs.npz", **next(iter(open_samples(load_model(model), arguments.inputs))).arrays)
        options = "--against wrong.onnx --providers cpu --inputs inputs.npz -o reduced"
        seconds = timed([[sys.executable, "-m", "onnxval", "reduce", str(model), *options.split()]], folder)
        if show("onnxval reduce", seconds, folder / "reduced" / "twin.onnx") != [planted]:
            sys.exit(f"the wrong weight is in {planted}")
        manifest = json.loads((folder / "reduced" / "reduction.json").read_text())
        print(
            f"  {manifest['trials']} trials; shapes before and after: {list(manifest['shapes'].values())}", flush=True
        )
        if arguments.polygraphy:
            print(f"onnxval is {run_polygraphy(model, folder, arguments.tolerance) / seconds[0]:.1f} times as fast")


if __name__ == "__main__":
    main()
