"""Options that several commands share. Each is named like the argument of the Python function behind it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import click

from onnxval.files import check_not_read, check_writable
from onnxval.load.folders import file_of, with_neighbours

Function = TypeVar("Function", bound=Callable[..., Any])
OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)
_TAKE_SEVERAL = ("--input-shapes", "--val-range", "--atol", "--rtol")


class SeveralValues(click.Command):
    """Also accepts Polygraphy's `--atol a:1e-3 b:1e-2` and `--providers cpu cuda`: several values after one flag."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spread: list[str] = []
        for argument in args:
            flag = spread[-2] if len(spread) > 1 and not argument.startswith("-") else None
            if flag is None or os.path.exists(argument):
                spread.append(argument)
            elif flag in _TAKE_SEVERAL and (argument.endswith("]") or argument[-1:].isdigit()):
                spread += [flag, argument]
            elif flag == "--providers" and re.fullmatch(r",?\w*([:,].*)?", argument):
                spread[-1] += f",{argument}"
            else:
                spread.append(argument)
        return super().parse_args(ctx, spread)


def _group(*options: Callable[[Any], Any]) -> Callable[[Function], Function]:
    def apply(function: Function) -> Function:
        for option in reversed(options):
            function = option(function)
        return function

    return apply


def _several(flag: str, metavar: str, text: str) -> Callable[[Any], Any]:
    return click.option(
        flag, multiple=True, metavar=metavar, help=text, callback=lambda _, __, given: list(given) or None
    )


providers_option = click.option(
    "--providers",
    metavar="A,B,...",
    help="The first is the reference; options follow colons, as in cuda:tf32=off.  [default: those of cpu, cuda and "
    "triton that work here]",
)
kernels_option = click.option("--kernels", metavar="FILE.py", help="Your own kernels, laid over the triton provider's.")
inspect_option = click.option(
    "--inspect",
    metavar="N|all",
    callback=lambda _, __, given: int(given) if given and given.isdecimal() else given and given.lower(),
    help="How many samples to judge node by node, the worst first; 0 for none.  [default: all with a GPU, else 5]",
)
json_option = click.option("--json", "json_file", type=OUTPUT_FILE, help="Write the report as JSON.")

input_options = _group(
    click.option(
        "--inputs",
        "--load-inputs",
        "inputs",
        metavar="PATH",
        help=".npz, .npy, an image, test_data_set_N, Polygraphy's JSON, or a folder of them.  [default: random values]",
    ),
    click.option("--preprocess", metavar="RECIPE", help="For images, such as letterbox,bgr,scale=1/255."),
    click.option(
        "--data-loader-script", metavar="FILE.py[:FUNCTION]", help="A generator of inputs, as for Polygraphy."
    ),
    click.option("--iterations", type=click.IntRange(1), help="How many random samples to draw, or at most to read."),
    click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="For random inputs."),
    _several("--input-shapes", "NAME:[1,3,640,640]", "The shapes of dynamic inputs."),
    _several("--val-range", "[NAME:][LOW,HIGH]", "The range of random values."),
)

run_options = _group(
    kernels_option,
    click.option("--custom-op-library", "custom_op_libraries", multiple=True, metavar="FILE", help="Load it into ORT."),
    click.option("--memory", metavar="SIZE", help="The budget for tensors held at once.  [default: 2GB]"),
    click.option(
        "--timeout", type=click.FloatRange(0, min_open=True), metavar="SECONDS", help="For each provider call."
    ),
)

result_options = _group(
    click.option("--detections", metavar="SPEC", help="How to read the outputs: a format, file.py:function or none."),
    click.option("--score-threshold", type=float, help="The score cut that is applied outside the model."),
    click.option("--iou-threshold", type=float, help="The threshold of an NMS that is applied outside the model."),
    _several("--atol", "[NAME:]VALUE", "Gate the outputs element by element, instead of at 1% relative L2."),
    _several("--rtol", "[NAME:]VALUE", "As --atol, relative to the reference."),
)

gate_options = _group(
    click.option(
        "--max-changed", metavar="SHARE", help="Pass if at most this share of the samples changed: 0.02 or 2%."
    ),
    click.option("--box-iou", metavar="X", help="A box that overlaps the reference's by this IoU has not moved."),
    click.option("--min-recall", metavar="X", help="Pass if this share of the reference's detections survives."),
    click.option(
        "--min-cosine", metavar="X", help="Gate embeddings by each row's cosine, instead of at 1% relative L2."
    ),
    click.option("--labels", metavar="PATH", help="COCO JSON or a folder of YOLO text files, for each side's mAP."),
    click.option("--max-map-drop", metavar="X", help="Pass if mAP, from 0 to 1, drops by at most this much."),
)


def check_outputs(outputs: list[Path | None], inputs: Iterable[str | Path | None]) -> None:
    """Refuse, before any work, an output that is one of these files, or that cannot be written."""
    written = list(filter(None, outputs))
    files = (file_of(given) for given in filter(None, inputs))
    check_not_read(
        written, (each for file in files for each in (with_neighbours(file) if file.suffix == ".py" else [file]))
    )
    check_writable(written)
