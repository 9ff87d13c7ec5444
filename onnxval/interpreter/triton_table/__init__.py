"""The operators that the `triton` provider runs as Triton kernels. What an entry does not cover falls to torch.

Importing this defines the kernels, so TRITON_INTERPRET must already be set where there is no GPU.
"""

from onnxval.interpreter.table import Table
from onnxval.interpreter.triton_table.custom import CUSTOM
from onnxval.interpreter.triton_table.elementwise import ELEMENTWISE
from onnxval.interpreter.triton_table.exact import EXACT
from onnxval.interpreter.triton_table.sums import SUMS

_ALWAYS = (EXACT, CUSTOM)
_DENSE = (ELEMENTWISE, SUMS)


def triton_operators(all_kernels: bool) -> Table:
    """The samplers, NMS, InstanceNormalization and onnxval's operators; with `all_kernels`, the dense kernels too."""
    table = Table()
    for part in _ALWAYS + _DENSE if all_kernels else _ALWAYS:
        for entry in part:
            table.add(entry)
    return table
