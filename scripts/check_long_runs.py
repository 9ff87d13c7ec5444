"""Show that long runs lose nothing. ARGUMENTS are those of `onnxval compare`. Linux only; `cluster` needs Ray."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click

from onnxval.pipeline.cluster import keep_ray_private, without_dashboard_process

Arguments = tuple[str, ...]


@click.group(help=__doc__)
def main() -> None:
    pass


def command(function: Callable[..., None]) -> click.Command:
    function = click.argument("arguments", nargs=-1, type=click.UNPROCESSED)(function)
    return main.command(context_settings={"ignore_unknown_options": True})(function)


def start(*arguments: object) -> subprocess.Popen[bytes]:
    words = [sys.executable, "-m", "onnxval", "compare", *map(str, arguments)]
    return subprocess.Popen(words, stdout=subprocess.DEVNULL)


def report_of(process: subprocess.Popen[bytes], file: Path) -> dict:
    if process.wait() not in (0, 1):
        raise click.ClickException(f"onnxval ended with {process.returncode}")
    return json.loads(file.read_bytes())


def wait_for_samples(process: subprocess.Popen[bytes], checkpoint: Path, count: int) -> None:
    while process.poll() is None:
        time.sleep(0.2)
        for file in checkpoint.glob("*.sqlite"):
            with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(file)) as database:
                if database.execute("SELECT count(*) FROM samples").fetchone()[0] >= count:
                    return
    raise click.ClickException("the run ended before it could be disturbed: give it more samples")


def compare_with_plain(arguments: Arguments, disturbed: Callable[[Path, Path, int], dict]) -> None:
    """`disturbed` gets a checkpoint, a file for its report, and half the number of samples."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        plain = report_of(start(*arguments, "--json", folder / "plain.json"), folder / "plain.json")
        total = plain["comparisons"][0]["samples"]["total"]
        if disturbed(folder / "checkpoint", folder / "disturbed.json", total // 2) != plain:
            raise click.ClickException("the reports differ")
    click.echo(f"the reports are equal: {plain['verdict']}, {plain['comparisons'][0]['summary']}")


@command
def resume(arguments: Arguments) -> None:
    """Kill a run halfway with SIGKILL, resume it, and compare its report with a plain run's."""

    def killed_and_resumed(checkpoint: Path, file: Path, half: int) -> dict:
        words = *arguments, "--checkpoint", checkpoint, "--json", file
        wait_for_samples(process := start(*words), checkpoint, half)
        process.kill()
        process.wait()
        return report_of(start(*words), file)

    compare_with_plain(arguments, killed_and_resumed)


@command
def cluster(arguments: Arguments) -> None:
    """Start two Ray nodes on loopback, kill one halfway, and compare the report with a plain run's."""
    keep_ray_private()
    from ray.cluster_utils import Cluster

    logging.getLogger("ray").setLevel(logging.ERROR)

    def with_a_node_killed(checkpoint: Path, file: Path, half: int) -> dict:
        nodes, settings = Cluster(), {"num_cpus": 1, "object_store_memory": 500 << 20, "include_dashboard": False}
        try:
            with without_dashboard_process():
                nodes.add_node(**settings)
            doomed = nodes.add_node(**settings)
            process = start(*arguments, "--cluster", nodes.address, "--checkpoint", checkpoint, "--json", file)
            wait_for_samples(process, checkpoint, half)
            nodes.remove_node(doomed, allow_graceful=False)
            click.echo(f"killed the second node after {half} samples")
            return report_of(process, file)
        finally:
            nodes.shutdown()

    compare_with_plain(arguments, with_a_node_killed)


@command
def memory(arguments: Arguments) -> None:
    """Time, and the peak resident memory of the largest process, at 500 and at 5,000 samples."""
    for count in (500, 5000):
        began, process = time.perf_counter(), start(*arguments, "--iterations", count)
        _, status, usage = os.wait4(process.pid, 0)
        if os.waitstatus_to_exitcode(status) not in (0, 1):
            raise click.ClickException("onnxval could not run")
        click.echo(f"{count:5} samples {time.perf_counter() - began:7.1f} s {usage.ru_maxrss * 1024 / 1e6:6.0f} MB")


if __name__ == "__main__":
    main()
