"""The report: plain data, of which the terminal, JSON and HTML outputs are views."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from onnxval.errors import ProviderError

SCHEMA = 1

Verdict = Literal["identical", "rounding", "precision", "inconclusive", "error", "drift", "flip", "fault"]
Status = Literal["identical", "rounding", "unjudged", "inherited", "precision", "flip", "fault"]
FlipKind = Literal["score", "iou", "order", "compare", "round", "bounds"]
ChangeKind = Literal["dropped", "added", "relabelled", "moved"]
Box = tuple[float, float, float, float]

_EXIT_CODES = {"inconclusive": 3, "error": 2, "drift": 1, "flip": 1, "fault": 1}


def worst_verdict(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=get_args(Verdict).index)


def worst_status(statuses: Iterable[Status]) -> Status:
    return max(statuses, key=get_args(Status).index)


@dataclass
class Difference:
    """How far a tensor is from another. The figures cover the elements that are finite on both sides."""

    tensor: str
    elements: int = 0
    differing: int = 0
    max_abs: float = 0.0
    relative_l2: float = 0.0
    cosine: float = 1.0
    max_ulps: float = 0.0
    worst_index: list[int] | None = None
    expected: float | None = None
    actual: float | None = None
    nan_mismatches: int = 0
    inf_mismatches: int = 0
    # Set where the two cannot be subtracted, such as "shape [3, 4] against [2, 4]".
    mismatch: str | None = None
    # Where it was measured: the largest relative L2 of one channel, row or column, and its axis and index.
    slice_error: float = 0.0
    worst_slice: list[int] | None = None

    @property
    def size(self) -> float:
        """One relative figure. It is at least 1 where the shapes differ, or a NaN or infinity is on one side only."""
        is_broken = self.mismatch or self.nan_mismatches or self.inf_mismatches
        return max(self.relative_l2, self.slice_error, 1.0 if is_broken else 0.0)


@dataclass
class OwnError:
    """One provider's output against the oracle, computed from that provider's own inputs."""

    provider: str
    difference: Difference
    # The element furthest past (or closest to) its allowance is `difference.worst_index`.
    allowance: float = 0.0
    allowance_used: float = 0.0
    outside: int = 0
    # The arithmetic whose allowance it meets, where float32's is not enough: "tf32" or "low-precision".
    precision: str | None = None
    note: str | None = None
    # Which result this side gave, where ONNX permits several on these inputs that differ by more than rounding.
    reading: str | None = None
    # The format, "tf32", "f16" or "bf16", that the runtime chose in place of the graph's type.
    format: str | None = None
    # True where the side does not declare that format, which was recognised from the error.
    undeclared: bool = False


@dataclass
class NodeReport:
    name: str
    op_type: str
    ran_on: str
    status: Status
    reference_ran_on: str | None = None
    region: list[str] = field(default_factory=list)
    accumulated: Difference | None = None
    own: OwnError | None = None
    reference_own: OwnError | None = None
    # As relative L2: the larger own error of the two sides or, between twins, the growth of the accumulated error.
    added_error: float = 0.0
    note: str | None = None
    # False for a constant, shape arithmetic or an unused node, which coverage leaves out.
    counted: bool = True
    # Where a float16 node was computed in float32: its output's largest magnitude, if float16 cannot hold that.
    beyond_float16: float | None = None


@dataclass
class Flip:
    """A decision that both sides took correctly, yet differently; or, as a near-flip, nearly did."""

    node: str
    kind: FlipKind
    threshold: float | None
    reference: float | None
    candidate: float | None
    op_type: str = ""
    element: list[int] = field(default_factory=list)
    # From the threshold to the further of the two values (to the nearer one, for a near-flip).
    margin_ulps: float | None = None
    count: int = 1
    tie: bool = False
    description: str = ""
    changed_results: bool = False
    # False where the sides' values are too far apart for rounding to have tipped the decision.
    close: bool = True


@dataclass
class Detection:
    box: Box | None
    score: float | None = None
    label: int | None = None
    image: int = 0
    # Its index among the boxes that it was chosen from (for a map, a pixel's flat index), where that is known.
    anchor: int | None = None
    # The name of its class, where the model gives one.
    name: str | None = None


@dataclass
class Change:
    """A detection that is not the same on both sides, and the chain that explains it."""

    kind: ChangeKind
    reference: Detection | None
    candidate: Detection | None
    iou: float | None = None
    description: str = ""
    decision: Flip | None = None
    # Whether a run with that decision forced brought the detection back.
    confirmed: bool = False
    sources: list[str] = field(default_factory=list)


@dataclass
class DetectionReport:
    """The results as sets. Boxes are x1, y1, x2, y2, in pixels of the model's input where its size is known."""

    format: str
    assumed: str
    # What the counts count: "detection", "pixel" or "top-1 class".
    unit: str = "detection"
    matched: int = 0
    dropped: int = 0
    added: int = 0
    relabelled: int = 0
    moved: int = 0
    reordered: bool = False
    changes: list[Change] = field(default_factory=list)
    reference: list[Detection] = field(default_factory=list)
    candidate: list[Detection] = field(default_factory=list)


@dataclass
class Divergence:
    node: str
    op_type: str
    region: list[str]
    provider: str
    cause: str
    optimizers: list[str] = field(default_factory=list)
    # Whether a run with that one thing changed bore the cause out.
    confirmed: bool = False
    description: str = ""
    # Set where the ONNX specification leaves this case open.
    undefined: str | None = None
    sample: str | None = None
    # For the cause `export`, the name of the PyTorch module.
    module: str | None = None
    # For the causes "tf32" and "low-precision": the format, where the runtime chose it and the graph did not.
    format: str | None = None
    # In a float16 or int8 twin: the float32 model's tensor that is to blame, and whether it was "crushed" to zero,
    # "clipped", "overflowed", went "subnormal" or was merely "rounded".
    tensor: str | None = None
    damage: str | None = None
    # A known weakness of the runtime that explains the fault.
    diagnosis: str | None = None


@dataclass
class WrongModule:
    """A PyTorch module whose `nodes` in the file compute something else. The top module's name is ""."""

    name: str
    class_name: str
    # As FILE:LINE.
    line: str | None
    nodes: list[str]
    description: str
    # The modules that share these nodes with it, such as a BatchNorm that was folded into a convolution.
    folded_with: list[str] = field(default_factory=list)
    # "training", "weights", "frozen" or "order", where it is one of the usual mistakes; and a sentence on that.
    mistake: str | None = None
    advice: str | None = None


@dataclass
class Cure:
    """A change that was run, and brought the results back."""

    provider: str
    description: str
    session_code: str | None = None
    # On how many of the changed samples it was run, and those that it did not bring back.
    samples_checked: int = 0
    uncured: list[str] = field(default_factory=list)


@dataclass
class Failure:
    provider: str
    kind: str
    message: str
    node: str | None = None

    @classmethod
    def of(cls, error: ProviderError, provider: str) -> Failure:
        return cls(error.provider or provider, error.kind, str(error), error.node)


@dataclass
class Coverage:
    """How much was judged: on both sides or, for twins, in the second model.

    Constants, shape arithmetic and unused nodes are not counted.
    """

    nodes: int = 0
    judged: int = 0
    # Not judged, but with the same bits on both sides. That shows agreement, not correctness.
    agreed: int = 0
    samples: int = 0
    samples_judged: int = 0


@dataclass
class Samples:
    total: int = 0
    changed: list[str] = field(default_factory=list)
    flip_rate: float = 0.0
    inspected: list[str] = field(default_factory=list)
    # The sample that the nodes, flips and detections of the comparison describe.
    shown: str | None = None
    # Those of the changed samples in which every change was traced to a close call.
    flipped: list[str] = field(default_factory=list)
    # The 95% confidence interval of `flip_rate`, which is the share of samples that changed.
    interval: tuple[float, float] = (0.0, 1.0)
    # For each file that could not be read, why. They are not in `total`.
    unreadable: dict[str, str] = field(default_factory=dict)


@dataclass
class Tally:
    """Detections over all samples. Each of the reference's is matched, moved, relabelled or dropped."""

    matched: int = 0
    dropped: int = 0
    added: int = 0
    relabelled: int = 0
    moved: int = 0
    # The class, in a tally of one class.
    label: int | None = None
    name: str | None = None
    # Over the detections that both sides have. A score's change is absolute.
    mean_iou: float | None = None
    lowest_iou: float | None = None
    mean_score_change: float | None = None
    largest_score_change: float | None = None

    @property
    def reference(self) -> int:
        return self.kept + self.relabelled + self.dropped

    @property
    def kept(self) -> int:
        return self.matched + self.moved

    @property
    def changes(self) -> int:
        return self.dropped + self.added + self.relabelled + self.moved


@dataclass
class Totals(Tally):
    """The classes with the most losses come first."""

    unit: str = "detection"
    classes: list[Tally] = field(default_factory=list)


@dataclass
class MeanAveragePrecision:
    """COCO's mAP over IoU 0.5 to 0.95. Without `labels`, the reference's detections stand in for them."""

    reference: float
    candidate: float
    labels: str | None = None
    # How the model's classes were taken to correspond to the labels'.
    assumed: str | None = None


@dataclass
class GateResult:
    """`name` is the option's, without dashes in front. `value` is None if there was nothing to measure."""

    name: str
    limit: float
    value: float | None
    holds: bool
    description: str


@dataclass
class CauseGroup:
    description: str
    samples: list[str]


@dataclass
class MarginBin:
    """How many flipped decisions of each kind lay from `low` up to `high` from their threshold."""

    low: float
    high: float
    counts: dict[str, int]


@dataclass
class ChangedSample:
    """`description` is that of its worst change. Boxes are in an input of `size`: width and height."""

    name: str
    description: str
    cause: str | None = None
    tally: Tally | None = None
    changes: list[Change] = field(default_factory=list)
    size: tuple[int, int] | None = None
    # Only for the HTML view: a base64 JPEG, and the boxes that did not change.
    picture: str | None = None
    unchanged: list[Box] = field(default_factory=list)


@dataclass
class HeatMap:
    """The largest difference in each cell of a coarse grid over a tensor's last two axes."""

    tensor: str
    shape: list[int]
    cells: list[list[float]]


@dataclass
class Comparison:
    reference: str
    candidate: str
    verdict: Verdict
    summary: str = ""
    first_difference: str | None = None
    first_divergent: Divergence | None = None
    faults: list[str] = field(default_factory=list)
    flips: list[Flip] = field(default_factory=list)
    near_flips: list[Flip] = field(default_factory=list)
    detections: DetectionReport | None = None
    outputs: list[Difference] = field(default_factory=list)
    nodes: list[NodeReport] = field(default_factory=list)
    # The nodes that add the most error, largest first.
    contributors: list[str] = field(default_factory=list)
    # What made the difference that a flip or a drift grew from.
    origin: str | None = None
    cure: Cure | None = None
    failure: Failure | None = None
    samples: Samples = field(default_factory=Samples)
    not_inspected: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    heat_map: HeatMap | None = None
    # The shown sample as a base64 PNG at the size of the model's input; filled only for the HTML view.
    picture: str | None = None
    coverage: Coverage = field(default_factory=Coverage)
    # Why a pass would be unfounded, whatever the results.
    doubts: list[str] = field(default_factory=list)
    # These cover all samples. The changed ones are listed worst first.
    totals: Totals | None = None
    map: MeanAveragePrecision | None = None
    causes: list[CauseGroup] = field(default_factory=list)
    margins: list[MarginBin] = field(default_factory=list)
    changed_samples: list[ChangedSample] = field(default_factory=list)
    gates: list[GateResult] = field(default_factory=list)
    # Whether the gates let a flip or a drift pass.
    accepted: bool = False
    wrong_modules: list[WrongModule] = field(default_factory=list)
    # For a float16 or int8 twin that fails: the command that searches for the nodes to leave in float32.
    repair: str | None = None

    @property
    def is_fully_judged(self) -> bool:
        coverage = self.coverage
        return (coverage.judged, coverage.samples_judged) == (
            coverage.nodes,
            coverage.samples,
        ) and not self.not_inspected


@dataclass
class Report:
    model: str
    against: str | None = None
    comparisons: list[Comparison] = field(default_factory=list)
    # Each provider's versions and device, by its label.
    providers: dict[str, dict[str, str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    exact: bool = False
    strict: bool = False

    @property
    def verdict(self) -> Verdict:
        return worst_verdict(comparison.verdict for comparison in self.comparisons)

    @property
    def exit_code(self) -> int:
        return min(filter(None, [self.exit_code_of(comparison) for comparison in self.comparisons]), default=0)

    def exit_code_of(self, comparison: Comparison) -> int:
        if comparison.samples.unreadable:
            return _EXIT_CODES["error"]
        if self.exact and comparison.verdict in ("rounding", "precision", "drift", "flip"):
            return 1
        if comparison.verdict in _EXIT_CODES and not comparison.accepted:
            return _EXIT_CODES[comparison.verdict]
        return _EXIT_CODES["inconclusive"] if self.strict and not comparison.is_fully_judged else 0

    def to_dict(self) -> dict[str, Any]:
        return {"schema": SCHEMA, "verdict": self.verdict, "exit_code": self.exit_code, **without_non_finite(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1, allow_nan=False)


def without_non_finite(value: Any) -> Any:
    """JSON has no NaN or infinity: they become the strings "nan", "inf" and "-inf". A dataclass becomes a dict."""
    if dataclasses.is_dataclass(value):
        return {each.name: without_non_finite(getattr(value, each.name)) for each in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: without_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_non_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
