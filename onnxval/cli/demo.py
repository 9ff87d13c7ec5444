"""`onnxval demo`."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    import onnx

    from onnxval.report import Report


@click.command()
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="Which scene to draw.")
@click.option("-v", "--verbose", is_flag=True, help="Add the table of nodes.")
def demo(seed: int, verbose: bool) -> None:
    """Compare providers on the built-in detector, then catch a wrong kernel.

    Exits with 0 if the healthy providers agree and the wrong kernel, alone, is blamed.
    """
    from onnxval import sweeps
    from onnxval.pipeline.api import compare
    from onnxval.views.progress import progress_bar
    from onnxval.views.terminal import print_report
    from onnxval_models.detector import LABELS, build_detector, draw_scene

    model, scene = build_detector(), draw_scene(seed)

    def show(title: str, providers: list[str] | None, **options: Any) -> Report:
        click.secho(f"{title}\n", bold=True)
        with progress_bar() as progress:
            report = compare(model, providers, scene.inputs, progress=progress, **options)
        print_report(report, verbose=verbose)
        click.echo()
        return report

    shapes = ", ".join(LABELS[label] for label in scene.labels)
    click.echo(f"A two-stage detector of {len(model.graph.node)} nodes, on a scene with these objects: {shapes}.\n")
    if importlib.util.find_spec("triton"):
        healthy = show("1. On every provider that works here", None)
        kernels = Path(sweeps.__file__).with_name("wrong_resize.py")
        title, culprit = "2. With a Triton Resize that is wrong by half a pixel, on purpose", "triton"
        broken = show(title, ["cpu", culprit], kernels=kernels)
    else:
        healthy = show(
            "1. Without and with ONNX Runtime's optimizers, since Triton is missing", ["cpu:opt=none", "cpu"]
        )
        title, culprit = "2. Against a copy whose Resize is wrong by half a pixel, on purpose", "cpu"
        broken = show(title, [culprit], against=_with_wrong_resize(build_detector()))

    planted = [node.name for node in model.graph.node if node.op_type == "Resize"]
    (comparison,) = broken.comparisons
    blamed = comparison.first_divergent and comparison.first_divergent.provider
    if healthy.exit_code:
        click.echo(f"Unexpected: the healthy providers should agree, but the verdict is {healthy.verdict}.")
    elif comparison.faults != planted or blamed != culprit:
        click.echo(f"Unexpected: {planted[0]} on {culprit}, and no other node, should have been blamed.")
    else:
        click.echo(
            f"The healthy providers agree, and the wrong Resize was caught at {planted[0]}, with no other node blamed."
        )
        click.echo(
            "Next: onnxval compare MODEL.onnx --inputs INPUTS.npz   (`onnxval build detector` writes this model)"
        )
        return
    click.get_current_context().exit(healthy.exit_code or broken.exit_code or 1)


def _with_wrong_resize(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnx.helper import make_attribute

    (node,) = (node for node in model.graph.node if node.op_type == "Resize")
    node.attribute.append(make_attribute("coordinate_transformation_mode", "asymmetric"))
    return model
