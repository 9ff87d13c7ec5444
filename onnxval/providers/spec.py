"""What `cuda:tf32=off:opt=basic` means."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

from onnxval.errors import InputError, ProviderError

_LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
OPT_LEVELS = tuple(_LEVELS)
_OWN_PROVIDERS = ("triton", "reference", "recorded")
_NICKNAMES = {"gpu": "cuda", "trt": "tensorrt", "ort": "cpu", "onnxrt": "cpu", "directml": "dml"}
_MOST_THREADS = 1024
_SWITCH = {"on": "on", "1": "on", "true": "on", "off": "off", "0": "off", "false": "off"}
_CHOICES = {"opt": OPT_LEVELS, "tf32": ("on", "off"), "kernels": ("default", "all")}
_KNOWN_OPTIONS = {"triton": ("kernels", "cpu"), "reference": (), "cpu": ("opt", "disable", "threads")}


@dataclass(frozen=True)
class ProviderSpec:
    """`name` is lower case and lacks the suffix ExecutionProvider. A recording's only option is `path`."""

    name: str
    options: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        if self.name == "recorded":
            return f"recorded:{self.options['path']}"
        return ":".join([self.name, *(f"{key}={value}" for key, value in self.options.items())])

    @property
    def is_ort(self) -> bool:
        return self.name not in _OWN_PROVIDERS

    @property
    def optimizes(self) -> bool:
        return self.is_ort and self.options.get("opt") != "none"

    @property
    def level_name(self) -> str:
        """The member of ORT's GraphOptimizationLevel."""
        return f"ORT_{_LEVELS[self.options.get('opt', 'all')]}"

    @property
    def uses_tf32(self) -> bool:
        return self.name == "cuda" and self.options.get("tf32") != "off"

    @property
    def disabled_passes(self) -> list[str]:
        return [name for name in self.options.get("disable", "").split("+") if name]

    @property
    def cpu_nodes(self) -> list[str]:
        """The nodes that the option `cpu` moves to ORT's CPU provider. Their names are percent-encoded."""
        return [unquote(name) for name in self.options.get("cpu", "").split("+") if name]

    def with_cpu_nodes(self, names: Sequence[str]) -> ProviderSpec:
        return self.with_options({"cpu": "+".join(map(quote, dict.fromkeys([*self.cpu_nodes, *names])))})

    def with_disabled(self, passes: Sequence[str]) -> ProviderSpec:
        return self.with_options({"disable": "+".join([*self.disabled_passes, *passes])})

    def at_least_extended(self) -> ProviderSpec:
        return self.with_options({"opt": "extended"}) if self.options.get("opt") in ("none", "basic") else self

    def without_saturation(self) -> ProviderSpec:
        """An extended pass then stores int8 weights as uint8, but only on an x86 CPU without VNNI."""
        return self.at_least_extended().with_options({"session.x64quantprecision": "1"})

    @property
    def session_config(self) -> dict[str, str]:
        """Options with a dot, such as `session.disable_prepacking`, are entries of ORT's session configuration."""
        moved = {"session.name_based_layer_assignment": f"cpu({', '.join(self.cpu_nodes)})"} if self.cpu_nodes else {}
        return moved | {key: value for key, value in self.options.items() if "." in key}

    @property
    def execution_options(self) -> dict[str, str]:
        """The options that go to ORT's execution provider."""
        ours = ("opt", "disable", "threads", "tf32", "cpu")
        options = {key: value for key, value in self.options.items() if key not in ours and "." not in key}
        if self.name == "cuda" and "tf32" in self.options:
            options["use_tf32"] = str(int(self.uses_tf32))
        return options

    def with_options(self, options: Mapping[str, str]) -> ProviderSpec:
        return ProviderSpec(self.name, {**self.options, **options})


def parse_providers(providers: str | Sequence[str]) -> list[ProviderSpec]:
    texts = providers.split(",") if isinstance(providers, str) else providers
    specs = [parse_provider(text) for text in texts if text.strip()]
    if not specs:
        raise InputError("no provider was named: try --providers cpu,triton")
    return specs


def parse_provider(text: str) -> ProviderSpec:
    name, _, rest = text.strip().partition(":")
    name = name.strip().lower().removesuffix("executionprovider")
    if name == "recorded":
        if not rest.strip():
            raise InputError("a recording needs its path: recorded:PATH")
        return ProviderSpec(name, {"path": rest.strip()})
    if name not in (*_OWN_PROVIDERS, "cpu", "cuda"):
        execution_provider(name)
    return ProviderSpec(name, dict(_parse_option(name, part) for part in rest.split(":") if part.strip()))


def execution_provider(name: str) -> str:
    """ORT's name for a provider, whether or not this build has it."""
    try:
        import onnxruntime as ort
    except ImportError as error:
        remedy = "pip install onnxruntime (or onnxruntime-gpu)"
        raise ProviderError(f"ONNX Runtime cannot be imported ({error}): {remedy}", "unavailable") from error
    known = {full.lower().removesuffix("executionprovider"): full for full in ort.get_all_providers()}
    if name not in known:
        close = _NICKNAMES.get(name) or "".join(difflib.get_close_matches(name, [*known, *_OWN_PROVIDERS], n=1))
        hint = f"did you mean {close}? " if close else ""
        raise InputError(f"unknown provider {name!r}: {hint}`onnxval providers` lists those that work here")
    return str(known[name])


def _parse_option(provider: str, text: str) -> tuple[str, str]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not value:
        raise InputError(f"the option {text.strip()!r} of {provider} needs a value, as in cpu:opt=none")
    key = key if "." in key else key.lower()
    key = "tf32" if key == "use_tf32" else key
    if key in _CHOICES:
        value = _SWITCH.get(value.lower(), value) if key == "tf32" else value.lower()
        if value not in _CHOICES[key]:
            raise InputError(f"{provider}:{key}={value} is unknown: {key} is one of {', '.join(_CHOICES[key])}")
    if key == "threads" and not (value.isdecimal() and int(value) <= _MOST_THREADS):
        raise InputError(f"{provider}:threads={value} is not a whole number up to {_MOST_THREADS}")
    # These providers would ignore an option that they do not know. None of them uses TF32, so "off" is true of all.
    known = _KNOWN_OPTIONS.get(provider)
    is_config = provider == "cpu" and "." in key
    if known is not None and key not in known and not is_config and (key, value) != ("tf32", "off"):
        offer = f"it takes {', '.join(known)}" if known else "it takes none"
        raise InputError(f"unknown option {key!r} for {provider}: {offer}")
    return key, value
