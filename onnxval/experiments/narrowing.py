"""Which of a float16 or int8 twin's roundings changed the results. Blame follows the effect, not the size of an error.

The effect of some nodes is measured by running the float32 model with only those narrowed.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection

from onnxval.comparison.gate import Results
from onnxval.comparison.sample_result import distance
from onnxval.comparison.wording import count, of_results
from onnxval.errors import OnnxvalError
from onnxval.experiments.damages import damages_by_part
from onnxval.experiments.trial import Trial
from onnxval.numerics.damage import NOTABLE, Damage
from onnxval.pairing.conversion import Conversion, is_narrow
from onnxval.pairing.splice import keeping
from onnxval.pairing.trace import CANDIDATE
from onnxval.report import Divergence

# A node that alone gives this share of the twin's change is its cause.
_MAIN_CAUSE = 0.5
# Two nodes that round the same tensor have effects at least this alike.
_ALIKE = 0.7
# The relative error of a tensor of which little is left.
_RUINED = 0.5
# Below this share, blaming a node says little.
_NOTICEABLE = 0.1
_EARLIEST, _WORST = 2, 3


def is_conversion(trial: Trial) -> bool:
    return trial.pairing.twins and is_narrow(trial.candidate.model.graph) and not is_narrow(trial.reference.model.graph)


def blame_narrowing(trial: Trial, results: Results, experiment: bool) -> tuple[Divergence, str] | None:
    """The node to blame for the changed results, and a sentence on the cause. None if the twin gives no clue."""
    trial.announce("finding the roundings that changed the results")
    conversion = Conversion(trial.reference.model, trial.candidate.model)
    if not conversion.parts:
        return None
    try:
        search = _Search(trial, conversion, distance(results))
    except OnnxvalError:  # The reference could not be tapped again.
        return None
    return search.by_experiment() if experiment and trial.candidate.runtime.can_rerun else search.by_damage()


class _Search:
    def __init__(self, trial: Trial, conversion: Conversion, seen: float):
        self._trial, self._conversion, self._seen = trial, conversion, seen
        self._damages = damages_by_part(conversion, trial.reference, trial.scope.budget)
        self._alone = functools.cache(self._run_alone)
        self._format = "float16" if conversion.has_halves else "quantizing"

    def by_damage(self) -> tuple[Divergence, str] | None:
        if not (suspects := self._suspects()):
            return None
        return self._at(
            suspects[0], self._damages[suspects[0]], confirmed=False
        ), f"{self._format}, perhaps at {suspects[0]}"

    def by_experiment(self) -> tuple[Divergence, str] | None:
        # The control: a change that stays with no node converted would be laid to whichever was tried first.
        if self._share([]) >= _MAIN_CAUSE:
            return self._at_interface()
        suspects = self._suspects()
        if (name := next(filter(self._is_main_cause, suspects), None)) is None:
            name = max([*suspects, self._by_halving()], key=lambda each: self._share([each]))
        if not self._share([name]):
            return self.by_damage()
        name, damages = self._narrowed_down(name)
        found, alone = self._at(name, damages, confirmed=True), self._alone(frozenset([name]))
        if alone is None or not self._is_main_cause(name):
            nodes, share = count(len(self._conversion.parts), "node"), math.floor(100 * self._share([name]))
            found.confirmed = self._share([name]) >= _NOTICEABLE
            most = f"the most found is {share}%, from {name}"
            return found, f"{self._format} in {nodes}, of which no single one was found to give half the change; {most}"
        effect = f"with only {name} converted, {of_results(alone)}" if alone.changed else "it gives most of the change"
        rest = self._results_keeping([name])
        cured = "; with it in float32, this sample's results hold" * (rest is not None and not rest.changed)
        return found, f"{self._format} at {found.node}: {effect}{cured}"

    def _at_interface(self) -> tuple[Divergence, str] | None:
        """An output that float16 ruins, or else the first input that it rounds."""
        inputs, outputs = self._conversion.half_inputs, self._conversion.half_outputs
        every = [(name, damage) for name, damages in self._damages.items() for damage in damages]
        ruined = [(name, each) for name, each in reversed(every) if each.tensor in outputs and each.size > NOTABLE]
        rounded = [(name, each) for tensors in (inputs, outputs) for name, each in every if each.tensor in tensors]
        if not (found := ruined or rounded):
            return None
        name, damage = found[0]
        name = self._conversion.makers.get(damage.tensor, name)
        text = "float16 inputs and outputs (no keep_io_types=True): the change stays with every node in float32"
        return self._at(name, [damage], confirmed=True), text

    def _is_main_cause(self, name: str) -> bool:
        """Less is asked of a node whose tensor is ruined, since the twin's later nodes then add errors of their own."""
        alone, is_ruined = self._alone(frozenset([name])), any(each.size > _RUINED for each in self._damages[name])
        enough = _MAIN_CAUSE / 2 if is_ruined and alone is not None and alone.changed else _MAIN_CAUSE
        return self._share([name]) >= enough

    def _narrowed_down(self, name: str) -> tuple[str, list[Damage]]:
        """Converting a node rounds its inputs too. One that does the harm also does so when its maker is converted."""
        damages, makers = self._damages[name], self._conversion.makers
        if damages and damages[0].size > _RUINED:
            return name, damages
        for damage in (each for each in damages if makers.get(each.tensor, name) != name):
            if self._share([makers[damage.tensor]]) >= _ALIKE * self._share([name]):
                return makers[damage.tensor], [damage]
        return name, [each for each in damages if makers.get(each.tensor, name) == name] or damages

    def _suspects(self) -> list[str]:
        """In the graph's order. The earliest are among them, since all that follows a clipped input looks clipped."""
        sizes, seen = dict[str, float](), set[str]()
        for name, damages in self._damages.items():
            # A tensor is its maker's, or else its first reader's.
            own = [each for each in damages if each.tensor not in seen and each.size > NOTABLE]
            seen.update(each.tensor for each in damages)
            sizes |= {name: min(own[0].size, 1.0)} if own else {}
        severe = [name for name in sizes if sizes[name] >= max(sizes.values()) / 2]
        chosen = {*severe[:_EARLIEST], *sorted(sizes, key=lambda name: -sizes[name])[:_WORST]}
        return [name for name in sizes if name in chosen]

    def _by_halving(self) -> str:
        names = list(self._conversion.parts)
        while len(names) > 1:
            middle = len(names) // 2
            names = max(names[:middle], names[middle:], key=self._share)
        return names[0]

    def _share(self, names: list[str]) -> float:
        results = self._alone(frozenset(names))
        return 0.0 if results is None or not self._seen else distance(results) / self._seen

    def _run_alone(self, names: frozenset[str]) -> Results | None:
        return self._results_keeping([name for name in self._conversion.parts if name not in names])

    def _results_keeping(self, names: Collection[str]) -> Results | None:
        try:
            model = keeping(self._conversion, names)
        except OnnxvalError:
            return None
        return self._trial.results_with(CANDIDATE, lambda side: dataclasses.replace(side, model=model))

    def _at(self, name: str, damages: list[Damage], confirmed: bool) -> Divergence:
        """By the float32 model's name for the node. The region has the twin's nodes for it."""
        part, conversion = self._conversion.parts[name], self._conversion
        damage = _first_notable(damages, [value.name for value in part.inputs])
        blamed = (value for value in (*part.inputs, *part.outputs) if damage and value.name == damage.tensor)
        versions = [version for value in blamed for version in conversion.versions.get(value, ())]
        rounders = [node for version in versions if (node := version.producer()) in conversion.converters]
        region = list(dict.fromkeys(node.name or "" for node in (*part.stand_ins, *rounders[:1]) if node))
        found = Divergence(name, part.main.op_type, region, "", "low-precision")
        if rounders and versions[0].is_graph_input():
            found.node, found.op_type = rounders[0].name or "", rounders[0].op_type
        found.provider, found.confirmed = self._trial.candidate.side.label, confirmed
        found.description = f"{damage.tensor} {damage.description}" if damage else "it computes in low precision"
        found.tensor, found.damage = (damage.tensor, damage.kind) if damage else (None, None)
        # A change of the node itself outweighs a rounding.
        if part.changed_factor and found.node == name and (damage is None or damage.kind == "rounded"):
            found.description, found.tensor, found.damage = part.changed_factor, None, None
        return found


def _first_notable(damages: list[Damage], inputs: list[str | None]) -> Damage | None:
    """The worst, unless an input is about as badly off: the output was then measured on values that it never sees."""
    bar = max(min(damages[0].size, 1.0) / 2, NOTABLE) if damages else 0
    return next(
        (each for each in damages if each.tensor in inputs and each.size >= bar), damages[0] if damages else None
    )
