"""Make the trained models that onnxval is calibrated on, each as NAME.onnx with its inputs in NAME.npz.

pip install transformers huggingface_hub scikit-image sympy
python scripts/fetch_models.py FOLDER [NAME ...]
"""

from __future__ import annotations

from pathlib import Path

import click
from real_models import MAKERS, make


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(list(MAKERS)))
def main(folder: Path, names: tuple[str, ...]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names or MAKERS:
        make(name, folder)
        click.echo(folder / f"{name}.onnx")


if __name__ == "__main__":
    main()
