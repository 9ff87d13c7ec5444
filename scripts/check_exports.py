"""Check `--source` on real models: no false fault, planted changes blamed rightly, and the time beside PyTorch's tool.

python scripts/source_models.py FOLDER
python scripts/check_exports.py FOLDER [NAME ...]
"""

import contextlib
import random
import resource
import time
from collections import Counter
from pathlib import Path

import click
import numpy as np
import torch
from source_models import EXPORTERS, MODULES, export, photo

import onnxval
from onnxval.load.model import load_model
from onnxval.source.exported import Export
from onnxval.source.judging import Judgement
from onnxval.source.user_module import UserModule
from onnxval.views.terminal import print_report

CHANGE = 0.01


@contextlib.contextmanager
def planted(module, in_weights):
    """1% of noise on its weights, or a gain of 1% on its output."""
    if in_weights:
        before = module.weight.data
        module.weight.data = before * (1 + CHANGE * torch.randn_like(before))
        yield
        module.weight.data = before
    else:
        with module.register_forward_hook(lambda _, __, result: result * (1 + CHANGE)):
            yield


def plantable(module, inputs, bound):
    """The modules that return one float tensor which is not all zeros, and on which the file's outputs depend."""
    names = set()

    def note(name):
        def hook(_, __, result):
            if isinstance(result, torch.Tensor) and result.is_floating_point() and result.any():
                names.add(name)

        return hook

    with contextlib.ExitStack() as hooks:
        for name, each in module.named_modules():
            hooks.enter_context(each.register_forward_hook(note(name)))
        bound.run(inputs)
    return sorted(names - {""})


def plant(module, path, pixels, plants, seed):
    """Only the export is judged here. The provider's audit would be the same each time."""
    model = load_model(path)
    bound, inputs = Export(UserModule(module), model, ()), {model.inputs[0].name: pixels}
    outcomes = Counter()
    names = plantable(module, inputs, bound)
    for at, name in enumerate(random.Random(seed).sample(names, min(plants, len(names)))):
        part = module.get_submodule(name)
        in_weights = isinstance(getattr(part, "weight", None), torch.Tensor) and at % 4 > 0
        with planted(part, in_weights):
            found = [each.module for each in Judgement(bound, inputs).wrong]
        is_alone = len(found) == 1
        outcome = "module" if is_alone and found[0].name == name else "missed" if not found else "elsewhere"
        outcome = "folded pair" if is_alone and name in found[0].folded_with else outcome
        outcomes[outcome] += 1
        if outcome in ("missed", "elsewhere"):
            click.echo(f"  {name} ({'weights' if in_weights else 'output'}): {[each.name for each in found]}")
    return outcomes


def timed(function):
    """The result, and the seconds of wall time and of CPU time. A worker's CPU time counts too."""

    def cpu():
        own = resource.getrusage(resource.RUSAGE_SELF)
        children = (Path(f"/proc/{pid}/stat") for pid in _children())
        ticks = sum(int(each) for stat in children for each in stat.read_text().rpartition(")")[2].split()[11:13])
        return own.ru_utime + own.ru_stime + ticks / 100

    start, used = time.perf_counter(), cpu()
    return function(), time.perf_counter() - start, cpu() - used


def _children():
    return [pid for file in Path("/proc/self/task").glob("*/children") for pid in file.read_text().split()]


def time_pytorch(name, module):
    from torch.onnx.verification import verify_onnx_program

    program = export(name, module, "dynamo")
    return timed(lambda: verify_onnx_program(program, compare_intermediates=True))[1:]


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(list(MODULES)))
@click.option("--plants", default=20, show_default=True)
@click.option("--seed", default=0, show_default=True)
@click.option("--compare/--no-compare", default=True, help="Run the whole comparison on the unchanged module.")
@click.option("--verification", is_flag=True, help="Time torch.onnx.verification too, without its export.")
def main(folder, names, plants, seed, compare, verification):
    failed = False
    for name in names or MODULES:
        module, pixels = MODULES[name](), photo(name)
        for path in filter(Path.exists, (folder / f"{name}.{exporter}.onnx" for exporter in EXPORTERS)):
            if compare:
                report, wall, cpu = timed(lambda: onnxval.compare(path, "cpu", np.asarray(pixels), source=module))  # noqa: B023
                print_report(report)
                click.echo(f"{path.name}: exit {report.exit_code} in {wall:.2f} s ({cpu:.2f} s of CPU)")
                failed |= report.exit_code != 0
            if plants:
                outcomes = plant(module, path, pixels, plants, seed)
                click.echo(f"{path.name}: blamed on {dict(outcomes)}")
                failed |= bool(outcomes["missed"] + outcomes["elsewhere"])
        if verification and (folder / f"{name}.dynamo.onnx").exists():
            click.echo(
                "{}: torch.onnx.verification in {:.1f} s ({:.1f} s of CPU)".format(name, *time_pytorch(name, module))
            )
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
