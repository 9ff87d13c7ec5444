"""Time the `triton` provider for each node of a long chain of small ones, in this process and in a worker."""

from __future__ import annotations

import time

import click
import numpy as np

from onnxval.load.model import load_model
from onnxval.runtimes import Provider, parse_provider
from onnxval.workers import open_provider
from onnxval_models.graph import GraphBuilder, floats


@click.command()
@click.option("--nodes", default=10_000, show_default=True)
@click.option("--runs", default=5, show_default=True, help="The quickest of so many runs counts.")
def main(nodes: int, runs: int) -> None:
    graph = GraphBuilder("chain")
    x = graph.input("x", np.float32, [2, 8])
    for index in range(nodes // 4):
        x = graph.add("Mul", f"scale_{index}", x, floats(0.5))
        x = graph.add("Add", f"shift_{index}", x, floats(1))
        x = graph.add("Transpose", f"turn_{index}", graph.add("Relu", f"relu_{index}", x), perm=[1, 0])
    graph.output(x, np.float32, [None, None])
    model, inputs = load_model(graph.model()), {"x": np.ones((2, 8), np.float32)}
    for place, provider in {
        "this process": Provider(parse_provider("triton")),
        "a worker": open_provider("triton"),
    }.items():
        with provider, provider.load(model) as session:
            times = []
            for _ in range(runs):
                start = time.perf_counter()
                session.run(inputs)
                times.append((time.perf_counter() - start) / len(model.graph) * 1e6)
        click.echo(f"in {place}: {times[0]:.0f} µs a node on the first run, {min(times):.0f} µs at best")


if __name__ == "__main__":
    main()
