"""`onnxval build`."""

from __future__ import annotations

import shlex
from pathlib import Path

import click

from onnxval.errors import InputError
from onnxval.files import atomic_path
from onnxval.views.text import as_argument


@click.command()
@click.argument("name", required=False)
@click.option(
    "-o",
    "--output",
    "--out",
    "output",
    type=click.Path(path_type=Path),
    default=".",
    metavar="FOLDER|FILE.onnx",
    help="Where to write the model; its inputs go beside it, as .npz.  [default: here]",
)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="Which scene the detector gets.")
@click.option("--scenes", type=click.IntRange(1), metavar="N", help="Also draw N images for it, in the folder scenes.")
@click.option("--list", "only_list", is_flag=True, help="Print the names of all built-in models.")
def build(name: str | None, output: Path, seed: int, scenes: int | None, only_list: bool) -> None:
    """Write a built-in model with its inputs.

    NAME is `detector`, a case of `onnxval ops` such as RoiAlign/second-image, or an operator, for its first case.
    """
    import numpy as np

    from onnxval_models.registry import build_example, model_names

    if only_list:
        click.echo("\n".join(model_names()))
        return
    if name is None:
        raise InputError("name a model, as in `onnxval build detector`; --list shows all")
    if scenes and name != "detector":
        raise InputError("--scenes draws images for the detector: use `onnxval build detector`")
    try:
        example = build_example(name, seed)
    except ValueError as error:
        raise InputError(str(error)) from error
    model_file = output if output.suffix == ".onnx" else output / f"{name.replace('/', '-')}.onnx"
    inputs_file = model_file.with_suffix(".npz")
    folder = _draw_scenes(model_file.parent / "scenes", range(seed, seed + scenes)) if scenes else None
    with atomic_path(model_file) as model_path, atomic_path(inputs_file) as inputs_path:
        model_path.write_bytes(example.model.SerializeToString())
        np.savez_compressed(inputs_path, allow_pickle=False, **example.inputs)
    written = f"{model_file}, {inputs_file} and the images in {folder}" if folder else f"{model_file} and {inputs_file}"
    command = ["onnxval", "compare", as_argument(model_file), "--inputs", str(folder or inputs_file)]
    click.echo(f"wrote {written}; compare providers on them with\n  {shlex.join(command)}")


def _draw_scenes(folder: Path, seeds: range) -> Path:
    from PIL import Image

    from onnxval_models.scenes import draw_scene

    folder.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        with atomic_path(folder / f"scene-{seed}.png") as path:
            Image.fromarray(draw_scene(seed).image[0]).save(path, "PNG")
    return folder
