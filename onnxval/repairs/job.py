"""A repair, from the open providers to the written model."""

from __future__ import annotations

import itertools
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxval.audit.findings import Scope
from onnxval.comparison.wording import count, some
from onnxval.errors import InputError
from onnxval.files import atomic_path
from onnxval.load.model import Model, load_model, save_model
from onnxval.ops import Trait, op_of
from onnxval.pairing.conversion import Conversion, is_narrow
from onnxval.pairing.splice import keeping, nodes_kept
from onnxval.pipeline.data_set import DataSet
from onnxval.pipeline.request import Request
from onnxval.pipeline.running import OpenSides
from onnxval.pipeline.sides import Models
from onnxval.repairs.checking import Checker, strictest
from onnxval.repairs.measuring import figures_of
from onnxval.repairs.result import Reason, Repair
from onnxval.repairs.rounds import Found, Split, search_and_check
from onnxval.repairs.search import Search
from onnxval.runtimes.ort import converters
from onnxval.workers.runner import Runner

_NO_ARITHMETIC = Trait.MOVES_DATA | Trait.CASTS | Trait.READS_SHAPE


@dataclass
class Job:
    """`to` is None where the request has a twin to mend. Models on their way lie in `scratch`."""

    request: Request
    models: Models
    runners: list[Runner]
    data: DataSet
    scope: Scope
    to: str | None
    most_trials: int
    scratch: Path

    def run(self, output: Path) -> Repair:
        started, request, original = time.monotonic(), self.request, self.models.original
        entries = [entry for _, entry in self.data.entries]
        split, checker = Split.of(len(entries)), Checker(self._open_sides(), entries, self.data.labels)
        if not (usable := checker.check_of_reference(split.searched)).holds:
            raise InputError(f"{usable.summary}, among those that the search uses")
        if checker.lacks_detections(split.searched):
            raise InputError("no sample that the search uses has any detection to preserve: use inputs with objects")
        twin = self._twin(checker, split)
        conversion = _conversion(original, twin)
        if conversion.has_halves:
            checker.candidates = [(provider, strictest(runtime)) for provider, runtime in checker.candidates]
        search = Search(conversion, checker, self.scratch, self.scope.budget, self.most_trials, request.announce)
        repair = Repair(
            original.name,
            self.to or ("float16" if conversion.has_halves else "int8"),
            None if self.to else twin.name,
            [self.runners[0].label, *(str(runtime) for _, runtime in checker.candidates)],
            nodes=len(conversion.parts),
            notes=list(self.data.notes),
        )
        repair.plain = search.check([], split.searched, in_full=True)
        found = search_and_check(search, split, [entry.name for entry in entries])
        if checker.lacks_detections(found.split.held_out):
            repair.notes.append("no held-out sample has any detection, so that check says little: give more samples")
        refusal = _why_not(found, search, conversion)
        if found.kept is not None and not _is_float32(conversion, found.kept):
            self._describe(repair, found, search, conversion)
        repair.trials, repair.seconds = search.trials, time.monotonic() - started
        if refusal is not None or found.kept is None:
            repair.summary = refusal or ""
            return repair
        saved = self._saved(keeping(conversion, found.kept), output.name)
        self._measure(repair, {"float32": original, "plain": twin, "repaired": saved}, is_plain=not found.kept)
        _publish(saved, output)
        repair.output = str(output)
        repair.summary = (
            f"{len(found.kept):,} of {count(repair.nodes, 'node')} kept in float32"
            if found.kept
            else f"the results hold with all {count(repair.nodes, 'node')} in {repair.format}"
        )
        return repair

    def _open_sides(self) -> OpenSides:
        original, first = self.models.original, self.data.first.arrays
        if is_narrow(original.graph):
            raise InputError(f"{original.name} is quantized or in half precision already: give the float32 model")
        self.request.announce("loading the model")
        self.runners[0].load(original)
        run = self.runners[0].run(first)
        for runner in self.runners:
            runner.wait()
            if runner.failure is not None:
                raise runner.failure
        assert run is not None and run.outputs is not None
        sides = OpenSides(self.request, Models(original, original), self.runners, self.scope)
        sides.choose_reader(first, run.outputs)
        return sides

    def _twin(self, checker: Checker, split: Split) -> Model:
        original, path = self.models.original, self.scratch / "plain.onnx"
        if self.to is None:
            if lost := [spec.name for spec in original.outputs if spec.name not in self.models.output_names.values()]:
                raise InputError(f"{self.models.twin.name} lacks the output {some(lost)}, so it cannot be mended")
            return self.models.twin
        self.request.announce(f"converting to {self.to}")
        if self.to == "float16":
            return converters.to_float16(original, path)
        return converters.to_int8(original, (checker.sample(index)[0].arrays for index in split.searched), path)

    def _describe(self, repair: Repair, found: Found, search: Search, conversion: Conversion) -> None:
        kept, samples = found.kept or [], found.split.searched
        repair.kept = [name for name in conversion.parts if name in kept]
        repair.searched, repair.held_out = search.check(kept, samples, in_full=True), found.held_out
        makers = conversion.makers
        for name in repair.kept:
            # What a converted node makes is rounded whether or not this one is kept.
            restored = (each for each in search.damages[name] if makers.get(each.tensor, name) in kept)
            worst, without = next(restored, None), search.without(name, kept, samples)
            damage = f"{worst.tensor} {worst.description}" if worst else None
            part = conversion.parts[name]
            repair.reasons[name] = Reason(
                part.main.op_type, part.changed_factor or damage, without.summary if without else None
            )
        is_pruned, has_margin = (
            all(each.without for each in repair.reasons.values()),
            search.gates != self.request.gates,
        )
        repair.minimal = is_pruned and not has_margin
        listed = [node.name or "" for node in nodes_kept(conversion, kept) if not op_of(node).has(Trait.CLAMPS)]
        listed = list(dict.fromkeys([*repair.kept, *listed]))
        if conversion.has_halves:
            repair.tool_options = {"keep_io_types": True} if self.to else {}
            repair.tool_options["node_block_list"] = listed
        else:
            repair.tool_options = {**(converters.int8_options(self.models.original) if self.to else {})}
            repair.tool_options["nodes_to_exclude"] = listed
        if unknown := [name for name in listed if name not in self.models.original.stated_names]:
            repair.notes.append(
                f"onnxval made up the name of {some(unknown)}, so ONNX Runtime's tools would ignore it: "
                "name the model's nodes first, or use the written file"
            )
        if not is_pruned:
            repair.notes.append(f"the search stopped at --max-trials {self.most_trials}, so fewer nodes may do")
        repair.notes += [
            f"an earlier answer failed on the held-out samples ({check.summary}), so half of them joined the search"
            for check in found.failed
        ]
        if has_margin:
            repair.notes.append("after that it searched with stricter gates, so fewer nodes may just pass yours")

    def _saved(self, model: Model, name: str) -> Model:
        (folder := self.scratch / "repaired").mkdir()
        return load_model(save_model(model.onnx, folder / name))

    def _measure(self, repair: Repair, models: dict[str, Model], is_plain: bool) -> None:
        providers = [runner.provider for runner in self.runners[1:]]
        for name, model in models.items():
            self.request.announce(f"timing the {name} model")
            inputs = Models(self.models.original, model).inputs_for(model, self.data.first.arrays)
            is_known = is_plain and name == "repaired"
            repair.figures[name] = repair.figures["plain"] if is_known else figures_of(model, inputs, providers)


def _conversion(original: Model, twin: Model) -> Conversion:
    """Nodes can be put back only in the twin's opset, which a quantizer may have raised."""
    ours, theirs = (model.onnx.opset_imports.get("") for model in (original, twin))
    if ours != theirs and theirs is not None:
        try:
            original = load_model(onnx.version_converter.convert_version(ir.to_proto(original.onnx), theirs))
        except (RuntimeError, onnx.version_converter.ConvertError) as error:
            raise InputError(
                f"{original.name} cannot be brought from opset {ours} to the second model's {theirs}"
            ) from error
    conversion = Conversion(original, twin)
    if not conversion.parts:
        raise InputError(
            f"no node of {original.name} is quantized or in half precision in the second model: nothing to repair"
        )
    return conversion


def _is_float32(conversion: Conversion, kept: Sequence[str]) -> bool:
    """Whether no converted node is left that computes anything."""
    left = (node for name, part in conversion.parts.items() if name not in kept for node in part.nodes)
    return bool(kept) and all(op_of(node).has(_NO_ARITHMETIC) for node in left)


def _why_not(found: Found, search: Search, conversion: Conversion) -> str | None:
    if found.kept is None:
        check = search.check(conversion.parts, found.split.searched)
        text = f"it fails even with every node in float32: {check.summary}"
        if halves := list(dict.fromkeys(conversion.half_inputs + conversion.half_outputs)):
            text += f"; the second model's inputs and outputs ({some(halves)}) stay float16, which --to float16 avoids"
        return text
    if _is_float32(conversion, found.kept):
        return "nothing short of float32 was found to hold; a wider gate, such as --min-recall or --atol, may help"
    if found.held_out is not None and not found.held_out.holds:
        return "what holds on the search's samples fails on the held-out ones: give more samples, or wider gates"
    return None


def _publish(saved: Model, output: Path) -> None:
    """Large weights lie in a second file, which goes first."""
    assert saved.path is not None
    data = saved.path.parent.glob("*.data")
    for file in itertools.chain((each for each in data if each != saved.path), [saved.path]):
        with atomic_path(output.with_name(file.name)) as path:
            shutil.copyfile(file, path)
