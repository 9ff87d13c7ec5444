"""A classifier's top-1 as its result."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxval.detections import wording
from onnxval.detections.outcome import Outcome, Values
from onnxval.detections.sample_run import BOX_NAME, REQUANTIZERS, RESHAPERS, SampleRun, ancestors, named, source, within
from onnxval.numerics.margins import Array, Site, coarsest, counted, is_number, widen
from onnxval.report import Change, Detection, DetectionReport

_PLAIN_NAME = r"^(out(put)?s?|results?|pred(iction)?s?|scores?)[\W_]*\d*$"
_OTHER_NAME = f"emb|feat|proj|hidden|latent|encod|descr|vec|repr|pooler|landmark|keypoint|coord|regress|{BOX_NAME}"
_PRODUCTS = {
    "Gemm",
    "MatMul",
    "Conv",
    "QGemm",
    "QLinearMatMul",
    "QLinearConv",
    "MatMulInteger",
    "MatMulNBits",
    "MatMulBnb4",
}
_GLOBAL_POOLS = {"GlobalAveragePool", "GlobalMaxPool", "QLinearGlobalAveragePool"}
_BIAS_OR_SCALE = {"Add", "Sub", "Mul", "Div", "BatchNormalization", "QLinearAdd"}
_SATURATING = "Sigmoid", "HardSigmoid", "Tanh", "Softsign", "Relu", "Clip", "Sign", "Floor", "Ceil", "Round"
_SMALL_BATCH = 16


@dataclass
class TopOne:
    output: str
    guessed: bool = False
    names: dict[int, str] = field(default_factory=dict)
    # The scores themselves stay under the gate.
    outputs: list[str] = field(default_factory=list)

    def compare(self, inputs: Values, reference_outputs: Values, candidate_outputs: Values) -> Outcome:
        guess = " (a guess: --detections none compares it as a tensor only)" if self.guessed else ""
        assumed = f"{self.output!r} holds a score for each class{guess}"
        outcome = Outcome(DetectionReport("top1", assumed, "top-1 class"))
        first, second = (np.asarray(side.get(self.output)) for side in (reference_outputs, candidate_outputs))
        if not is_number(first) or not is_number(second) or first.shape != second.shape or not _has_classes(first):
            return outcome
        site = Site("top-1", "", coarsest(first, second), first)
        tables = [widen(side).reshape(len(side) if side.ndim > 1 else 1, -1) for side in (first, second)]
        with np.errstate(all="ignore"):
            for image, (own, other) in enumerate(zip(*tables, strict=True)):
                _compare_row(outcome, site, image, own, other, self)
        outcome.flips = counted(outcome.flips)
        outcome.near_flips = counted([flip for flip in outcome.near_flips if flip.close])
        return outcome


def recognise(run: SampleRun) -> TopOne | None:
    floats = run.floats("output")
    for name, scores in floats.items():
        if not _has_classes(scores):
            continue
        names = run.metadata.names_of(scores.shape[-1] if scores.ndim < 2 else scores[0].size)
        if run.asked or (names and run.metadata.task == "classify"):
            return TopOne(name, names=names)
        if scores.ndim < 2 or scores.shape[1] == 1 or run.selectors(name):
            continue
        table = scores.reshape(len(scores), -1)
        if _is_classifier(run, name, table):
            return TopOne(name, names=names)
        if len(floats) == 1 and _may_be_classifier(run, name, table):
            return TopOne(name, guessed=True, names=names)
    return None


def _has_classes(scores: Array) -> bool:
    classes = scores.shape[1:] if scores.ndim > 1 else scores.shape
    return bool(scores.size) and sum(size > 1 for size in classes) == 1


def _is_classifier(run: SampleRun, name: str, table: Array) -> bool:
    if within(table, 0, 1) and np.allclose(table.sum(axis=1), 1, atol=1e-2):
        # A lone Softmax is an operator under test, not a classifier.
        return named(name, "prob|score|class") or len(list(ancestors(run.value(name)))) > 1
    return named(name, "^logits?$|class.*(logit|score)|log_?prob") or run.made_by(name, "LogSoftmax")


def _may_be_classifier(run: SampleRun, name: str, table: Array) -> bool:
    """Four numbers with a name of their own are more often a box, and rows of length 1 are embeddings."""
    is_box = table.shape[1] == 4 and not named(name, _PLAIN_NAME)
    if named(name, _OTHER_NAME) or is_box or np.allclose(np.linalg.norm(table, axis=1), 1, atol=1e-3):
        return False
    is_small = len(table) <= _SMALL_BATCH
    if head := _head(run.value(name)):
        return is_small or (_has_hidden_layer(head) and _is_batch(run, table))
    return is_small and named(name, _PLAIN_NAME) and not run.made_by(name, *_SATURATING)


def _has_hidden_layer(head: ir.Node) -> bool:
    """A lone product, or a chain of them with nothing between, is an operator under test."""
    before = {node.op_type for node in ancestors(head.outputs[0]) if node is not head}
    return bool(before & _PRODUCTS and before - _PRODUCTS - _BIAS_OR_SCALE - RESHAPERS - REQUANTIZERS - {"Constant"})


def _is_batch(run: SampleRun, table: Array) -> bool:
    """Whether many rows are as many samples: each sums up an image or a sequence, or their number is left open."""
    for spec in run.model.inputs:
        shape = getattr(run.inputs.get(spec.name), "shape", ())
        is_open = bool(spec.shape) and not isinstance((spec.shape or ())[0], int)
        # A block that keeps its input's shape makes features.
        if shape[:1] == table.shape[:1] and shape != table.shape and (is_open or len(shape) > 2):
            return True
    return False


def _head(value: ir.Value) -> ir.Node | None:
    """The linear layer with stored weights, or the global pool, that gives a value but for its bias and scale."""
    while node := source(value, RESHAPERS | REQUANTIZERS).producer():
        computed = [operand for operand in node.inputs if operand is not None and not _is_stored(operand)]
        # A dynamically quantized product also reads its input's zero point, and is then scaled by a computed factor.
        if node.op_type in _GLOBAL_POOLS or (node.op_type in _PRODUCTS and node.inputs[1] not in computed):
            return node if len(computed) == 1 or node.op_type == "MatMulInteger" else None
        maker = computed[0].producer() if computed else None
        is_rescaled = node.op_type == "Mul" and maker is not None and maker.op_type == "Cast"
        if node.op_type not in _BIAS_OR_SCALE or not (len(computed) == 1 or is_rescaled):
            return None
        value = computed[0]
    return None


def _is_stored(value: ir.Value) -> bool:
    return ir.convenience.get_const_tensor(source(value, RESHAPERS | REQUANTIZERS | {"Transpose"})) is not None


def _compare_row(outcome: Outcome, site: Site, image: int, reference: Array, candidate: Array, reader: TopOne) -> None:
    report = outcome.report
    was, now = int(reference.argmax()), int(candidate.argmax())
    before, after = (
        Detection(None, float(reference[was]), was, image, name=reader.names.get(was)),
        Detection(None, float(candidate[now]), now, image, name=reader.names.get(now)),
    )
    report.reference.append(before)
    report.candidate.append(after)
    if np.isnan(reference).any() != np.isnan(candidate).any():
        _lose_class(report, before, after, is_candidate_broken=bool(np.isnan(candidate).any()))
        return
    rival = now if now != was else int(np.where(np.arange(len(reference)) == was, -np.inf, reference).argmax())
    own, other = ((float(reference[label]), float(candidate[label])) for label in (was, rival))
    where = f" in image {image}" if image else ""
    # What was only guessed to be a classifier may have many equal outputs for good reason.
    is_plateau = reader.guessed and own[0] == other[0] and np.count_nonzero(reference == own[0]) > 2
    if was == now or is_plateau:
        report.matched += 1
        if min(own[0] - other[0], own[1] - other[1]) < max(abs(own[0] - own[1]), abs(other[0] - other[1])):
            subject = f"classes {was} and {rival} nearly swap{where}:"
            outcome.near_flips.append(site.overtaking((image, was), subject, own, other, near=True))
        return
    subject = f"top-1{where} goes from {wording.class_of(before)} to {wording.class_of(after) if after.name else now}:"
    flip = site.overtaking((image, was), subject, own, other)
    change = Change("relabelled", before, after, description=flip.description)
    if np.isfinite([*own, *other]).all():
        flip.changed_results, change.decision = True, flip
        outcome.flips.append(flip)
    report.relabelled += 1
    report.changes.append(change)


def _lose_class(report: DetectionReport, before: Detection, after: Detection, is_candidate_broken: bool) -> None:
    """Scores with a NaN have no top class, though `argmax` names one."""
    where = f" in image {before.image}" if before.image else ""
    side = "candidate" if is_candidate_broken else "reference"
    report.relabelled += 1
    report.changes.append(Change("relabelled", before, after, description=f"no top-1{where} on the {side}: it is NaN"))
