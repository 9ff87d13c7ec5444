"""The records of all families in one table, and finding a node's."""

from __future__ import annotations

import functools
import importlib
from dataclasses import replace

import onnx_ir as ir

from onnxval.ops.core.evaluation import Table
from onnxval.ops.core.record import MICROSOFT, Op
from onnxval.ops.quantized import known_by_name

_FAMILIES = """
    activations attention attention_contrib comparisons control_flow creation custom deform_conv elementwise fourier
    fused grid_sample indexing nms normalization pooling products quantization quantized ranking recurrent reductions
    resize roi_align rounding sequences shapes softmax unpooling
"""
OPERATORS = Table(op for family in _FAMILIES.split() for op in importlib.import_module(f"onnxval.ops.{family}").OPS)
evaluate = OPERATORS.evaluate


def op_of(node: ir.Node) -> Op:
    """The node's record. That of an unknown operator has no semantics."""
    return op_named(node.domain, node.op_type, node.version)


@functools.cache
def op_named(domain: str, op_type: str, opset: int | None = None) -> Op:
    if op := OPERATORS.find(domain, op_type, opset):
        return op
    # ONNX Runtime's own versions of standard operators are of the same kind, but may take other attributes.
    if domain == MICROSOFT and (op := OPERATORS.find("", op_type)):
        return replace(op, domain=domain, semantics=None, triton=None)
    return known_by_name(domain, op_type) or Op(op_type, domain=domain)


def is_random(node: ir.Node) -> bool:
    return op_of(node).is_random(node)


def triton_operators(all_kernels: bool) -> Table:
    """The operators as Triton kernels; without `all_kernels`, only those that `Triton.always` marks.

    This defines kernels, so TRITON_INTERPRET must already be set where there is no GPU.
    """
    return Table(
        replace(op, semantics=op.triton.load(), host=op.triton.host, types=op.triton.types)
        for op in OPERATORS
        if op.triton and (all_kernels or op.triton.always)
    )
