"""Single-operator graphs: for each operator, its named edge cases and a seeded generator that aims at boundaries."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from fnmatch import fnmatchcase

from onnxval_models.operators.elementwise import ELEMENTWISE
from onnxval_models.operators.grid_sample import GRID_SAMPLE
from onnxval_models.operators.instance_norm import INSTANCE_NORM_INFER, INSTANCE_NORMALIZATION
from onnxval_models.operators.preprocess import PREPROCESS, PREPROCESS_SUBGRAPH
from onnxval_models.operators.products import PRODUCTS
from onnxval_models.operators.record import RANDOM_PREFIX, Case, Operator
from onnxval_models.operators.resize import CROP_AND_RESIZE, RESIZE, UPSAMPLE
from onnxval_models.operators.roi_align import ROI_ALIGN
from onnxval_models.operators.rows import ROWS
from onnxval_models.operators.selection import NON_MAX_SUPPRESSION, TOP_K
from onnxval_models.operators.warp_perspective import WARP_PERSPECTIVE
from onnxval_models.operators.windows import WINDOWS

__all__ = ["OPERATORS", "Case", "Operator", "choices", "find_cases"]

OPERATORS = {
    operator.name: operator
    for operator in (
        ROI_ALIGN,
        RESIZE,
        CROP_AND_RESIZE,
        GRID_SAMPLE,
        INSTANCE_NORMALIZATION,
        INSTANCE_NORM_INFER,
        WARP_PERSPECTIVE,
        NON_MAX_SUPPRESSION,
        TOP_K,
        PREPROCESS,
        PREPROCESS_SUBGRAPH,
        UPSAMPLE,
        *PRODUCTS,
        *WINDOWS,
        *ROWS,
        *ELEMENTWISE,
    )
}


def choices(wanted: str, names: Sequence[str], command: str) -> str:
    """Advice on a name that is not among `names`, all of which the command lists."""
    nearest = "".join(f"did you mean {name}? Or " for name in difflib.get_close_matches(wanted, names, n=1, cutoff=0.8))
    return f"{nearest}choose from {', '.join(names[:3])} and {len(names) - 3} more, which `{command}` shows"


def find_cases(selector: str, random: int = 0, seed: int = 0) -> list[Case]:
    """The cases that `Resize`, `Resize/linear-double`, `Resize/cubic-*` or `Resize/random-7` stands for.

    An operator's name alone also gives `random` generated cases, with the seeds from `seed` on.
    """
    name, _, pattern = selector.partition("/")
    operator = next((operator for known, operator in OPERATORS.items() if known.lower() == name.lower()), None)
    if operator is None:
        raise ValueError(f"there are no cases for {name!r}: {choices(name, list(OPERATORS), 'onnxval ops --list')}")
    if not pattern:
        return operator.cases + [operator.random_case(seed + index) for index in range(random)]
    if pattern.startswith(RANDOM_PREFIX) and (number := pattern.removeprefix(RANDOM_PREFIX)).isdecimal():
        return [operator.random_case(int(number))]
    if found := [case for case in operator.cases if fnmatchcase(case.name, pattern)]:
        return found
    nearest = difflib.get_close_matches(pattern, [case.name for case in operator.cases], n=1, cutoff=0)[0]
    raise ValueError(
        f"{operator.name} has no case {pattern!r}: the nearest is {nearest}, "
        f"and `onnxval ops {operator.name} --list` shows all"
    )
