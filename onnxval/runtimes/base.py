"""What a runtime offers, and the side of a comparison that it makes with a model."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias
from urllib.parse import quote, unquote

from onnxval.arithmetic import FORMATS, Arithmetic
from onnxval.errors import InputError
from onnxval.runtimes.session import Session

if TYPE_CHECKING:
    import onnx_ir as ir

    from onnxval.load.model import Model

Kernels: TypeAlias = "str | os.PathLike[str] | Mapping[Any, Callable[..., Any]] | Sequence[Callable[..., Any]] | None"
_SPELLINGS = {"fp32": "f32", "fp16": "f16"} | {name.lower(): short for short, name in FORMATS.items()}
_SWITCH = {"1": "on", "true": "on", "0": "off", "false": "off"}


@dataclass(frozen=True)
class Workaround:
    """Options that avoid a known weakness of a runtime in quantized models.

    `action` says what they do, and `diagnosis` what it means if they put `{node}` right. They prove that only if the
    node is still wrong on `control`, which has the other options that they need.
    """

    runtime: Runtime
    action: str
    diagnosis: str | None = None
    control: Runtime | None = None


class Runtime:
    """A runtime with its options, such as `cuda:tf32=off`. It is a value: an edit returns another.

    A subclass needs `start` and `load`. Those and `passes` run in a worker process; all else must work without the
    runtime's libraries, which are best imported only in them.
    """

    # Each option with its possible values, or None for any text.
    known_options: ClassVar[Mapping[str, tuple[str, ...] | None]] = {}
    # The values of the option `precision` that it can honour.
    precisions: ClassVar[tuple[str, ...]] = tuple(FORMATS)
    # What a worker can import while it waits for its first request.
    preloaded_modules: ClassVar[tuple[str, ...]] = ()
    takes_kernels: ClassVar[bool] = False
    # False for a saved run, on which no experiment is possible.
    can_rerun: ClassVar[bool] = True
    # Whether its worker has torch loaded anyway, so that auditing there costs no import.
    uses_torch: ClassVar[bool] = False
    # Whether it asks nothing of a machine but ONNX Runtime.
    runs_anywhere: ClassVar[bool] = False

    def __init__(
        self, name: str, options: Mapping[str, str], kernels: Kernels = None, libraries: Sequence[str] = ()
    ) -> None:
        self.name, self.options = name, dict(options)
        self.kernels = kernels if self.takes_kernels else None
        self.libraries = tuple(map(os.path.abspath, libraries))
        # What it computes in unless it is told. Where that depends on the machine, `start` sets it and `info` has it.
        self.default_precision = "f32" if self.precisions == ("f32",) else None
        # Hears of each node before it runs, so that a crash can be laid at its door.
        self.on_node: Callable[[str], None] = lambda node: None

    def __str__(self) -> str:
        return ":".join([self.name, *(f"{key}={value}" for key, value in self.options.items())])

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self}>"

    def __eq__(self, other: object) -> bool:
        fields = ("name", "options", "kernels", "libraries")
        return type(other) is type(self) and all(getattr(self, each) == getattr(other, each) for each in fields)

    def __hash__(self) -> int:
        return hash((self.name, frozenset(self.options.items())))

    @classmethod
    def parse_options(cls, name: str, text: str) -> dict[str, str]:
        """Read `key=value:key=value`."""
        options: dict[str, str] = {}
        for part in filter(str.strip, text.split(":")):
            key, equals, value = (each.strip() for each in part.partition("="))
            if not equals or not value:
                raise InputError(f"the option {part.strip()!r} of {name} needs a value, as in cpu:opt=none")
            key = key if "." in key else key.lower()
            key = "tf32" if key == "use_tf32" else key
            value = _SWITCH.get(value.lower(), value.lower()) if key == "tf32" else value
            value = cls.checked_option(name, key, value)
            if options.setdefault(key, value) != value:
                joined = f", or write {key}={options[key]}+{value}" * (key in ("disable", "cpu"))
                raise InputError(f"{name} is given {key}={options[key]} and {key}={value}: keep one{joined}")
        if "tf32" in options and options.get("precision") == {"on": "f32", "off": "tf32"}[options["tf32"]]:
            raise InputError(f"{name}: tf32={options['tf32']} contradicts precision={options['precision']}")
        return options

    @classmethod
    def all_options(cls) -> Mapping[str, tuple[str, ...] | None]:
        return cls.known_options

    @classmethod
    def checked_option(cls, name: str, key: str, value: str) -> str:
        if key == "precision":
            if (precision := _SPELLINGS.get(value.lower(), value.lower())) not in cls.precisions:
                why = f"{name} cannot compute in {FORMATS[precision]}" if precision in FORMATS else "that is unknown"
                raise InputError(f"{name}:precision={value}: {why}; it takes {', '.join(cls.precisions)}")
            return precision
        known = cls.all_options()
        if key not in known:
            if (key, value) == ("tf32", "off") and "f32" in cls.precisions:  # The property `precision` honours it.
                return value
            raise InputError(f"unknown option {key!r} for {name}: it takes {', '.join([*known, 'precision'])}")
        choices = known[key]
        if choices is not None and value.lower() not in choices:
            raise InputError(f"{name}:{key}={value} is unknown: {key} is one of {', '.join(choices)}")
        return value if choices is None else value.lower()

    def with_options(self, options: Mapping[str, str]) -> Self:
        """The copy shares whatever `start` has loaded."""
        edited = copy.copy(self)
        edited.options = {**self.options, **options}
        return edited

    # Running

    @property
    def needs_worker(self) -> bool:
        return self.can_rerun

    def start(self) -> None:
        """Raise a ProviderError of the kind `unavailable`, with the remedy, if this runtime cannot run here."""

    def info(self) -> dict[str, str]:
        """The `device`, and the versions of its libraries."""
        return {}

    def check(self, model: Model) -> None:
        """Raise InputError if the options do not fit the user's model."""
        names = set(_node_names(model.graph)) if self.nodes_on_cpu else set()
        if unknown := [name for name in self.nodes_on_cpu if name not in names]:
            raise InputError(f"{self}: the model has no node called {unknown[0]!r}")

    def load(self, model: Model) -> Session:
        raise NotImplementedError

    def pack(self, model: Model, path: Path) -> Any:
        """What a worker is sent for `load_packed`. The model has been saved at `path`."""
        return str(path)

    def load_packed(self, packed: Any) -> Session:
        from onnxval.load.model import load_model

        return self.load(load_model(packed))

    def saved_inputs(self, model: Model) -> str | None:
        """The path of the inputs that a saved run brings along."""
        return None

    # Arithmetic

    def learn(self, info: Mapping[str, str]) -> None:
        """Take note of the `info` that this runtime gave in the process where it was started."""
        if info.get("precision") in FORMATS:
            self.default_precision = info["precision"]

    @property
    def executed_by(self) -> Runtime:
        """The runtime that does the arithmetic: for a recording, the one that was recorded."""
        return self

    @property
    def precision(self) -> str | None:
        """The coarsest of `FORMATS` in which it computes a float32 model. None where that is not declared."""
        is_turned_off = self.options.get("tf32") == "off" and self.default_precision in (None, "tf32")
        return self.options.get("precision", "f32" if is_turned_off else self.default_precision)

    def reduced_arithmetic(self, quantized: bool, halves: bool) -> list[Arithmetic]:
        """What it may use in place of the graph's own types, the finest first, in a region with such nodes."""
        return [] if self.precision in (None, "f32") else [Arithmetic.of(self.precision or "")]

    # Edits, each None where this runtime has no such switch, or has it set already

    def in_full_precision(self) -> Runtime | None:
        return None

    def in_true_float16(self) -> Runtime | None:
        """For a runtime that computes float16 nodes in float32: one that rounds each node's output."""
        return None

    def unoptimized(self) -> Runtime | None:
        return None

    def passes(self) -> list[str]:
        """The optimizer passes that `without_passes` can name, the likeliest culprits first."""
        return []

    def without_passes(self, passes: Sequence[str]) -> Runtime:
        raise NotImplementedError

    def with_nodes_on_cpu(self, names: Sequence[str], among: Iterable[str] = ()) -> Runtime | None:
        """`among` are all the graph's nodes, some of which may have to move along."""
        if "cpu" not in self.known_options:
            return None
        return self.with_options({"cpu": "+".join(map(quote, dict.fromkeys([*self.nodes_on_cpu, *names])))})

    def for_part(self) -> Runtime:
        """As it applies to a model that was cut or rewired from the user's, which need not call all their kernels."""
        return self

    def inside(self, outer: str) -> Runtime:
        """As it applies to a subgraph of this node, loaded on its own."""
        if "cpu" not in self.options:
            return self
        inner = (name.removeprefix(f"{outer}/") for name in self.nodes_on_cpu if name.startswith(f"{outer}/"))
        return self.with_options({"cpu": "+".join(map(quote, inner))})

    @property
    def nodes_on_cpu(self) -> list[str]:
        """The nodes that the option `cpu` moves to ORT's CPU provider. Their names are percent-encoded."""
        return [unquote(name) for name in self.options.get("cpu", "").split("+") if name]

    def workarounds(self) -> list[Workaround]:
        return []

    # Code for the user

    def session_code(self, model: str) -> str | None:
        """Python that loads the model at this path with these options."""
        return None

    def reproducer(self) -> dict[str, Any]:
        """How a reproducer's script runs this side: a `runner` that the script has, with its settings."""
        return {"runner": "onnxval", "file": self.kernel_file and self.kernel_file.name}

    @property
    def kernel_file(self) -> Path | None:
        return Path(self.kernels) if isinstance(self.kernels, str | os.PathLike) else None


def _node_names(graph: ir.Graph, prefix: str = "") -> Iterator[str]:
    from onnxval.load.model import subgraphs

    for node in graph:
        yield f"{prefix}{node.name}"
        for body in subgraphs(node):
            yield from _node_names(body, f"{prefix}{node.name}/")


@dataclass(frozen=True)
class Side:
    """A model on a runtime: one half of a comparison."""

    model: Model
    runtime: Runtime

    @property
    def label(self) -> str:
        return str(self.runtime)


# An experiment: the side with one thing changed.
Edit: TypeAlias = Callable[[Side], Side]
