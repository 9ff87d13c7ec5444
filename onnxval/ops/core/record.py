"""The record that holds all that is known of one operator."""

from __future__ import annotations

import enum
import functools
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import onnx_ir as ir

from onnxval.numerics.convert import Device
from onnxval.ops.core.cutting import BROADCAST, Axes
from onnxval.ops.core.decision import Decision
from onnxval.ops.core.element_types import Adapter, all_floats, computed

if TYPE_CHECKING:
    from onnxval.ops.core.call import Call, Choice, Rule

MICROSOFT = "com.microsoft"
RunGraph: TypeAlias = Callable[[ir.Graph, Sequence[Any]], list[Any]]


class Trait(enum.Flag):
    NONE = 0
    # A convolution or matrix product of real numbers, which a runtime may compute in TF32.
    PRODUCT = enum.auto()
    # Reads or writes quantized values.
    QUANTIZED = enum.auto()
    QUANTIZES = enum.auto()
    DEQUANTIZES = enum.auto()
    CASTS = enum.auto()
    # A converter to float16 or int8 inserts it.
    CONVERTS = enum.auto()
    # Only rearranges, copies or picks elements.
    MOVES_DATA = enum.auto()
    # Reads its input's shape, but none of its elements.
    READS_SHAPE = enum.auto()
    CONSTANT = enum.auto()
    # An optimizer may fold it into the weights of the product before it.
    FOLDS_INTO_WEIGHTS = enum.auto()
    # Reads an image at computed coordinates.
    SAMPLES = enum.auto()
    # Only limits its input's range, so that a quantizer with that range can stand in for it.
    CLAMPS = enum.auto()


@dataclass(frozen=True)
class Triton:
    """An operator's Triton kernel. A case that it refuses falls to the operator's semantics.

    `function` is called as semantics are, and imports from `onnxval_ops` only when it runs, since Triton may be absent.
    A launcher that needs no adapter is named instead, as "module.function".
    """

    function: Callable[..., Any] | str
    host: tuple[int, ...] = ()
    types: Adapter = all_floats
    # Whether it runs by default even without a GPU, where Triton's interpreter is too slow for dense kernels.
    always: bool = False

    def load(self) -> Callable[..., Any]:
        if not isinstance(self.function, str):
            return self.function
        module, _, name = self.function.partition(".")
        return getattr(importlib.import_module(f"onnxval_ops.{module}"), name)


@dataclass(frozen=True, eq=False)
class Op:
    """An operator, from the opset `since` until its next record.

    `semantics` takes the ONNX inputs by position (None if omitted) and the attributes as keywords, and returns a tensor
    or a tuple of them; a list is one sequence. It never writes to its inputs. It gets these keywords if it names them:

        opset          the opset of the node's domain
        node           the node itself
        output_count   how many outputs the node has
        device         where results belong, for operators that have no input there
        native         true if float64 inputs are the model's own type, false if they may be widened float32
    """

    op_type: str
    semantics: Callable[..., Any] | None = None
    _: KW_ONLY
    since: int = 1
    domain: str = ""
    # The inputs that the semantics get as CPU tensors.
    host: tuple[int, ...] = ()
    # Adapts element types round a call of the semantics.
    types: Adapter = computed
    # How far a correct result may be from the exact one. Without it, the generic allowance applies.
    allowance: Rule | None = None
    # Where several results are right: the estimates for those that a provider chose.
    choice: Choice | None = None
    # Names the case, where ONNX gives these inputs no result.
    undefined: Callable[[Call], str | None] | None = None
    # A sentence, where ONNX Runtime is known to depart from a clear specification on these inputs.
    departure: Callable[[Call], str | None] | None = None
    decision: Decision | None = None
    triton: Triton | None = None
    axes: Axes = BROADCAST
    traits: Trait = Trait.NONE
    # What this version always does, as the attributes that later versions have for it.
    implied: Mapping[str, Any] = field(default_factory=dict)
    # The position of the input that is a quantized output's scale. Its zero point follows.
    output_scale: int | None = None
    is_random: Callable[[ir.Node], bool] = lambda node: False
    # In place of semantics: the node's outputs, given its inputs and a function that runs a subgraph.
    control_flow: Callable[[ir.Node, Sequence[Any], RunGraph, Device], list[Any]] | None = None

    def has(self, trait: Trait) -> bool:
        """Whether it has any of these traits."""
        return bool(self.traits & trait)

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        assert self.semantics is not None
        return inspect.signature(self.semantics)
