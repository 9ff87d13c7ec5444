"""The names of ORT's optimizer passes. ORT ignores a name that it does not know, so they are checked here."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable

from onnxval.errors import InputError
from onnxval.runtimes.ort import sessions
from onnxval.runtimes.ort.runtime import OrtRuntime

# ORT logs each transformer that it runs, but not the rules inside its rule-based ones.
_RULES = """
    EliminateIdentity EliminateSlice UnsqueezeElimination EliminateDropout ExpandElimination CastElimination
    CastChainElimination PreShapeNodeElimination NoopElimination DivMulFusion FuseReluClip GemmSumFusion
    GemmTransposeFusion NotWhereFusion ConvAddFusion ConvMulFusion ConvBNFusion Pad_Fusion LabelEncoderFusion
    MatMul_BatchNormalization_Fusion ClipQuantRewrite ReluQuantRewrite
"""
_INFO = 1


def pass_names(runtime: OrtRuntime) -> list[str]:
    """Every pass that the installed ORT runs for this provider, the likeliest culprits first.

    A pass that only removes idle nodes clears the way for others, so disabling it may cure what it did not cause.
    """
    options = sessions.session_options(runtime.with_options({"opt": "all", "disable": "", "cpu": ""}), {})
    options.log_severity_level = _INFO
    lines = runtime.engine.log_of(sessions.probe_model(), vars(options))
    logged = dict.fromkeys(re.findall(r"GraphTransformer (\w+) modified", "\n".join(lines)))
    return sorted([*_RULES.split(), *logged], key=lambda name: ("RuleBased" in name, "Eliminat" in name))


def check_names(names: Iterable[str], known: list[str], version: str) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=3, cutoff=0.5)
            hint = f": did you mean {' or '.join(close)}?" if close else ""
            raise InputError(f"ONNX Runtime {version} has no optimizer pass called {name!r}{hint}")
