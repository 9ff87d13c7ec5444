"""From a provider as the user writes it, such as `cuda:tf32=off`, to its runtime."""

from __future__ import annotations

import difflib
import os
import pkgutil
from collections.abc import Sequence
from typing import TYPE_CHECKING

from onnxval.errors import InputError, ProviderError
from onnxval.runtimes.base import Kernels, Runtime

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

DEFAULT_PROVIDERS = ("cpu", "cuda", "triton")
# Those that a default run does without where they do not work.
OPTIONAL_PROVIDERS = ("cuda", "triton")
# The provider whose kernels a user can replace.
KERNEL_PROVIDER = "triton"
# Where a reproducer needs a second opinion, it takes the first of these that is not the blamed provider.
STAND_INS = ("cpu:opt=none", "reference")
_ORT = "onnxval.runtimes.ort.runtime"
_BUILT_IN = {
    "cpu": f"{_ORT}:OrtCpu",
    "cuda": f"{_ORT}:OrtCuda",
    "tensorrt": f"{_ORT}:OrtTensorRt",
    "ort-openvino": f"{_ORT}:OrtOpenVino",
    "openvino": "onnxval.runtimes.openvino.runtime:OpenVinoRuntime",
    "triton": "onnxval.runtimes.triton.runtime:TritonRuntime",
    "reference": "onnxval.runtimes.reference:ReferenceRuntime",
    "recorded": "onnxval.runtimes.recorded:RecordedRuntime",
}
_NICKNAMES = {"gpu": "cuda", "trt": "tensorrt", "ort": "cpu", "onnxrt": "cpu", "directml": "dml", "ov": "openvino"}
ENTRY_POINTS = "onnxval.runtimes"


def parse_providers(
    providers: str | Sequence[str | Runtime], kernels: Kernels = None, libraries: Sequence[str] = ()
) -> list[Runtime]:
    """A runtime that is given as an object is taken as it is."""
    given = split_providers(providers) if isinstance(providers, str) else providers
    runtimes = [
        each if isinstance(each, Runtime) else parse_provider(each, kernels, libraries)
        for each in given
        if str(each).strip()
    ]
    if not runtimes:
        raise InputError("no provider was named: try --providers cpu,triton")
    if kernels is not None and not any(runtime.takes_kernels for runtime in runtimes):
        raise InputError(
            f"--kernels replaces operators on the {KERNEL_PROVIDER} provider, which is not among --providers"
        )
    return runtimes


def split_providers(text: str) -> list[str]:
    """At the commas. A recording's path may hold some: it runs as far as names a file, or else to the next provider."""
    pieces, found = text.split(","), []
    while pieces:
        length = 1
        if _name(pieces[0]) == "recorded":
            paths = {end: ",".join(pieces[:end]).partition(":")[2].strip() for end in range(1, len(pieces) + 1)}
            files = [end for end, path in paths.items() if os.path.exists(path) or _is_runner_in_file(path)]
            others = [end for end in range(1, len(pieces)) if _name(pieces[end]) in (*_BUILT_IN, *_plug_ins(), "")]
            length = max(files, default=min(others, default=len(pieces)))
        found.append(",".join(pieces[:length]))
        del pieces[:length]
    return found


def _is_runner_in_file(path: str) -> bool:
    file, _, runner = path.rpartition("#")
    return "," not in runner and os.path.exists(file)


def _name(text: str) -> str:
    return short_name(text.partition(":")[0].strip())


def short_name(provider: str) -> str:
    """`openvino` is OpenVINO itself, so ORT's execution provider for it goes by another name."""
    name = provider.lower().removesuffix("executionprovider")
    return f"ort-{name}" if name == "openvino" != provider.lower() else name


def parse_provider(text: str, kernels: Kernels = None, libraries: Sequence[str] = ()) -> Runtime:
    name, options = _name(text), text.strip().partition(":")[2]
    kind = runtime_class(name)
    return kind(name, kind.parse_options(name, options), kernels, libraries)


def _plug_ins() -> dict[str, EntryPoint]:
    from importlib.metadata import entry_points

    return {each.name.lower(): each for each in entry_points(group=ENTRY_POINTS)}


def registered_class(name: str) -> type[Runtime] | None:
    """A plug-in cannot take the name of a built-in provider."""
    if name in _BUILT_IN:
        return pkgutil.resolve_name(_BUILT_IN[name])  # type: ignore[no-any-return]
    if (entry := _plug_ins().get(name)) is None:
        return None
    try:
        kind = entry.load()
    except Exception as error:
        return _broken(f"its plug-in {entry.value} cannot be imported ({type(error).__name__}: {error})")
    is_runtime = isinstance(kind, type) and issubclass(kind, Runtime)
    return kind if is_runtime else _broken(f"its plug-in {entry.value} is not a subclass of onnxval.runtimes.Runtime")


def _broken(problem: str) -> type[Runtime]:
    """It fails as any provider does that cannot run here, and so costs only its own comparison."""

    class Broken(Runtime):
        @classmethod
        def checked_option(cls, name: str, key: str, value: str) -> str:
            return value

        def start(self) -> None:
            raise ProviderError(problem, "unavailable")

    return Broken


def runtime_class(name: str) -> type[Runtime]:
    if kind := registered_class(name):
        return kind
    from onnxval.runtimes.ort.runtime import OrtRuntime, execution_providers

    if name in execution_providers():
        return OrtRuntime
    known = [*execution_providers(), *_BUILT_IN, *_plug_ins()]
    close = _NICKNAMES.get(name) or "".join(difflib.get_close_matches(name, known, n=1))
    hint = f"did you mean {close}? " if close else ""
    raise InputError(f"unknown provider {name!r}: {hint}`onnxval providers` lists those that work here")


def installed_providers() -> list[str]:
    """Every provider that might work here."""
    from onnxval.runtimes.ort.runtime import built_execution_providers

    return list(
        dict.fromkeys([*DEFAULT_PROVIDERS, "reference", "openvino", *built_execution_providers(), *_plug_ins()])
    )
