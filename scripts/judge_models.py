"""Compare providers on the models that fetch_models.py made, and print the table of docs/models.md.

python scripts/judge_models.py FOLDER [NAME ...] --providers cpu:opt=none,cpu --providers cpu,triton

Exits with 1 if a node is wrong, if a comparison could not be made,
or if a node was not judged that is neither random nor unused.
"""

from __future__ import annotations

import sys
from collections import Counter
from pathlib import Path

import click
from real_models import MAKERS

import onnxval
from onnxval.audit.graph_index import UNUSED


def judged(model: Path, providers: str) -> tuple[str, list[str]]:
    """The table's cell, and what is amiss."""
    report = onnxval.compare(model, providers=providers.split(","), inputs=model.with_suffix(".npz"), explain=False)
    (comparison,) = report.comparisons
    if comparison.coverage is None:
        return f"`{comparison.verdict}`", [comparison.summary]
    unjudged = (node.note for node in comparison.nodes if node.status == "unjudged")
    reasons = Counter(note for note in unjudged if note not in ("random", UNUSED))
    problems = [f"{count} not judged: {reason}" for reason, count in reasons.items()]
    if comparison.verdict in ("fault", "error", "inconclusive"):
        problems.append(comparison.summary)
    return f"`{comparison.verdict}`, {comparison.coverage.judged:,} of {comparison.coverage.nodes:,}", problems


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(list(MAKERS)))
@click.option("--providers", "pairs", multiple=True, default=["cpu:opt=none,cpu"], help="Two providers; repeatable.")
def main(folder: Path, names: tuple[str, ...], pairs: tuple[str, ...]) -> None:
    if any(pair.count(",") != 1 for pair in pairs):
        raise click.BadParameter("name two providers, such as cpu,triton", param_hint="--providers")
    models = [folder / f"{name}.onnx" for name in names or MAKERS]
    if missing := [model.stem for model in models if not model.exists()]:
        raise click.ClickException(f"make these first: python scripts/fetch_models.py {folder} {' '.join(missing)}")
    click.echo("| Model | " + " | ".join(f"`{pair}`" for pair in pairs) + " |\n|---|" + "---|" * len(pairs))
    healthy = True
    for model in models:
        cells, problems = zip(*(judged(model, pair) for pair in pairs), strict=True)
        click.echo(f"| `{model.stem}` | {' | '.join(cells)} |")
        for pair, found in zip(pairs, problems, strict=True):
            for problem in found:
                click.echo(f"{model.stem} on {pair}: {problem}", err=True)
                healthy = False
    sys.exit(0 if healthy else 1)


if __name__ == "__main__":
    main()
