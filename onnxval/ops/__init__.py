"""All that onnxval knows of each operator: a file for each family, which ends in a list of `Op` records.

`oracle`, `flips` and `axes` apply the records to a node; `core/` holds the machinery that the families share.
"""

from onnxval.ops.core.element_types import Unsupported
from onnxval.ops.core.evaluation import Table, attributes
from onnxval.ops.core.record import Op, Trait
from onnxval.ops.table import OPERATORS, evaluate, is_random, op_of, triton_operators

__all__ = [
    "OPERATORS",
    "Op",
    "Table",
    "Trait",
    "Unsupported",
    "attributes",
    "evaluate",
    "is_random",
    "op_of",
    "triton_operators",
]
