"""`onnxval preprocess`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from onnxval.cli.options import check_outputs, json_option
from onnxval.files import write_text
from onnxval.load.folders import file_of


@click.command()
@click.argument("subject", metavar="FILE.py:FUNCTION|GRAPH.onnx")
@click.option(
    "--recipe",
    "--preprocess",
    "recipe",
    required=True,
    metavar="RECIPE",
    help="What it should compute, such as letterbox,rgb,mean=0.485,0.456,0.406,std=0.229,0.224,0.225,size=640x640.",
)
@click.option("--antialias", is_flag=True, help="The recipe's resize antialiases, as Pillow and torchvision do.")
@click.option(
    "--images", "--inputs", "images", metavar="PATH", help="An image or a folder of them.  [default: drawn probes]"
)
@click.option(
    "--takes",
    type=click.Choice(["rgb", "bgr", "pil", "path"]),
    default="rgb",
    show_default=True,
    help="How it is given an image: a uint8 HWC array in that order, a Pillow image, or a file name.",
)
@click.option("--model", metavar="MODEL.onnx", help="Also show what the difference does to this model's results.")
@click.option("--provider", default="cpu", show_default=True, help="What runs --model, and a subject that is a graph.")
@click.option("--detections", metavar="SPEC", help="How to read the model's outputs, as in `onnxval compare`.")
@click.option("--score-threshold", type=float, help="The score cut that is applied outside the model.")
@click.option("--iou-threshold", type=float, help="The threshold of an NMS that is applied outside the model.")
@json_option
def preprocess(json_file: Path | None, **options: Any) -> None:
    """Check preprocessing against its recipe, and name its mistakes.

    Exits with 0 if every value is within two 8-bit levels of the recipe, and with 1 if not.
    """
    check_outputs([json_file], _files_read(options))
    from onnxval.preprocess import check_preprocessing
    from onnxval.views.preprocess import render_preprocess

    report = check_preprocessing(**options)
    click.echo(render_preprocess(report))
    if json_file:
        write_text(json_file, report.to_json())
    click.get_current_context().exit(report.exit_code)


def _files_read(options: dict[str, Any]) -> Iterator[Path | str | None]:
    from onnxval.load.images import image_files
    from onnxval.load.model import load_model
    from onnxval.pipeline.files_read import model_files

    yield from (options["subject"], options["detections"], options["model"])
    yield from image_files(options["images"]) if options["images"] else ()
    graph = options["subject"] if file_of(options["subject"]).suffix.lower() == ".onnx" else None
    for model in filter(None, (graph, options["model"])):
        yield from model_files(load_model(model))
