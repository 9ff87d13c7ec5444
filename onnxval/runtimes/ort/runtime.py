"""ONNX Runtime's execution providers: their options, their arithmetic and the edits that they offer."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar
from urllib.parse import unquote

from onnxval.arithmetic import FORMATS, Arithmetic, with_half_sums
from onnxval.environment import has_gpu
from onnxval.errors import InputError, ProviderError
from onnxval.runtimes.base import Runtime, Workaround
from onnxval.runtimes.registry import short_name
from onnxval.runtimes.session import Session

if TYPE_CHECKING:
    from onnxval.load.model import Model
    from onnxval.runtimes.ort.engine import Engine

_LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
_MOST_THREADS = 1024
_OLDEST, _FIRST_TO_MOVE_NODES = (1, 17), (1, 28)
_NOT_FORWARDED = ("precision", "tf32")
_GPU_REMEDY = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]'"


def execution_providers() -> dict[str, str]:
    """ORT's name for each of its providers, whether or not this build has it."""
    try:
        import onnxruntime as ort
    except ImportError as error:
        remedy = "pip install onnxruntime (or onnxruntime-gpu)"
        raise ProviderError(f"ONNX Runtime cannot be imported ({error}): {remedy}", "unavailable") from error
    return {short_name(full): full for full in ort.get_all_providers()}


def built_execution_providers() -> list[str]:
    if not importlib.util.find_spec("onnxruntime"):
        return []
    import onnxruntime as ort

    # Azure's provider calls remote endpoints, and runs no ordinary node.
    return [name for name in map(short_name, ort.get_available_providers()) if name != "azure"]


def moved_with(asked: Sequence[str], names: Iterable[str]) -> list[str]:
    """The nodes that ORT moves when it is asked to move these: it matches any part of a name."""
    return [name for name in names if any(part in name for part in asked)]


class OrtRuntime(Runtime):
    """Any execution provider. A key with a dot is an entry of the session's configuration."""

    known_options: ClassVar[Mapping[str, tuple[str, ...] | None]] = {
        "opt": tuple(_LEVELS),
        "disable": None,
        "threads": None,
        "cpu": None,
        "python": None,
    }
    preloaded_modules = ("onnxval.runtimes.ort.session",)
    # Whether other keys go to the execution provider.
    forwards_options = True
    # Whether CUDA's libraries must be loaded before its first session.
    needs_cuda = False

    @classmethod
    def checked_option(cls, name: str, key: str, value: str) -> str:
        if key == "threads" and not (value.isdecimal() and int(value) <= _MOST_THREADS):
            raise InputError(f"{name}:threads={value} is not a whole number up to {_MOST_THREADS}")
        if key == "cpu" and (odd := re.search("[;,()]", unquote(value))):
            raise InputError(f"{name}:cpu={value}: ONNX Runtime cannot move a node with {odd[0]!r} in its name")
        if key not in (*cls.known_options, *_NOT_FORWARDED) and ("." in key or cls.forwards_options):
            return value
        return super().checked_option(name, key, value)

    @property
    def execution_provider(self) -> str:
        return execution_providers()[self.name]

    @property
    def execution_options(self) -> dict[str, str]:
        own = (*self.known_options, *_NOT_FORWARDED)
        return {key: value for key, value in self.options.items() if key not in own and "." not in key}

    @property
    def states_rounding(self) -> bool:
        """Whether the graph is given casts that make ORT round each float16 node's output."""
        return False

    @property
    def level_name(self) -> str:
        """The member of ORT's GraphOptimizationLevel."""
        return f"ORT_{_LEVELS[self.options.get('opt', 'all')]}"

    @property
    def threads(self) -> int:
        return int(self.options.get("threads", 0))

    @property
    def disabled_passes(self) -> list[str]:
        return [name for name in self.options.get("disable", "").split("+") if name]

    @property
    def session_config(self) -> dict[str, str]:
        nodes = self.nodes_on_cpu
        moved = {"session.name_based_layer_assignment": f"cpu({', '.join(nodes)})"} if nodes else {}
        return moved | {key: value for key, value in self.options.items() if "." in key}

    @functools.cached_property
    def engine(self) -> Engine:
        from onnxval.runtimes.ort.engine import Engine
        from onnxval.runtimes.ort.foreign import ForeignEngine, find_python

        return ForeignEngine(find_python(self.options["python"])) if self.is_foreign else Engine()

    @property
    def is_foreign(self) -> bool:
        return "python" in self.options

    def start(self) -> None:
        """ORT lists a provider even if its libraries or its device are missing, so run something on it."""
        wanted = self.execution_provider
        from onnxval.runtimes.ort import engine, passes, sessions

        version = self.engine.version
        if engine.version_of(version) < _OLDEST:
            raise ProviderError(f"ONNX Runtime {version} is too old: onnxval needs 1.17 or later", "unavailable")
        if wanted not in self.engine.providers():
            message = f"this ONNX Runtime {version} is built without {wanted}: {self._how_to_install()}"
            raise ProviderError(message, "unavailable")
        if self.nodes_on_cpu and engine.version_of(version) < _FIRST_TO_MOVE_NODES:
            raise InputError(f"{self}: cpu= needs ONNX Runtime 1.28 or later, and this is {version}")
        sessions.probe(self)
        if self.disabled_passes:
            passes.check_names(self.disabled_passes, self.passes(), version)

    def tensor_device(self) -> str:
        """The torch device on which its tensors can be handed over without a copy."""
        return "cpu"

    def share_arena(self) -> bool:
        """Give the process one arena for its sessions' tensors, where that pays. Returns whether there is one."""
        return has_gpu() and not self.is_foreign and _shared_arena("CPUExecutionProvider", "Cpu", 0)

    def _how_to_install(self) -> str:
        return "install a build of ONNX Runtime that has it"

    def how_to_start(self) -> str:
        return ""

    def info(self) -> dict[str, str]:
        return {"device": self.execution_provider.removesuffix("ExecutionProvider"), "onnxruntime": self.engine.version}

    def load(self, model: Model) -> Session:
        from onnxval.load.model import save_model
        from onnxval.runtimes.ort.session import OrtSession
        from onnxval.runtimes.ort.stored import StoredModel

        scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        path = model.path or save_model(model.onnx, Path(scratch.name, "model.onnx"))
        return OrtSession(StoredModel.of(model, path), self, scratch)

    def pack(self, model: Model, path: Path) -> Any:
        from onnxval.runtimes.ort.stored import StoredModel

        return vars(StoredModel.of(model, path))

    def load_packed(self, packed: Any) -> Session:
        from onnxval.runtimes.ort.session import OrtSession
        from onnxval.runtimes.ort.stored import StoredModel

        return OrtSession(StoredModel(**packed), self, tempfile.TemporaryDirectory(ignore_cleanup_errors=True))

    def reduced_arithmetic(self, quantized: bool, halves: bool) -> list[Arithmetic]:
        """ORT's fusions quantize the float operands of a quantized region, and its GPU kernels sum in float16."""
        return with_half_sums(Arithmetic.of(self.precision or "f32"), quantized or halves)

    def unoptimized(self) -> OrtRuntime | None:
        return None if self.options.get("opt") == "none" else self.with_options({"opt": "none"})

    def passes(self) -> list[str]:
        from onnxval.runtimes.ort.passes import pass_names

        return pass_names(self)

    def without_passes(self, passes: Sequence[str]) -> Runtime:
        return self.with_options({"disable": "+".join([*self.disabled_passes, *passes])})

    def with_nodes_on_cpu(self, names: Sequence[str], among: Iterable[str] = ()) -> Runtime | None:
        return super().with_nodes_on_cpu([*names, *moved_with(names, among)])

    def workarounds(self) -> list[Workaround]:
        exact = self.with_options({"session.qdq_matmulnbits_accuracy_level": "1"})
        return [Workaround(exact, "keeps float32 arithmetic in MatMulNBits")]

    def session_code(self, model: str) -> str:
        """Every value is written with repr."""
        setup = [f"options.add_session_config_entry({key!r}, {value!r})" for key, value in self.session_config.items()]
        if self.options.get("opt", "all") != "all":
            setup.append(f"options.graph_optimization_level = ort.GraphOptimizationLevel.{self.level_name}")
        provider = (
            (self.execution_provider, self.execution_options) if self.execution_options else self.execution_provider
        )
        arguments = [repr(model), *["options"] * bool(setup), f"providers=[{provider!r}]"]
        if self.disabled_passes:
            arguments.append(f"disabled_optimizers={self.disabled_passes!r}")
        lines = ["options = ort.SessionOptions()", *setup] if setup else []
        return "\n".join([*lines, f"session = ort.InferenceSession({', '.join(arguments)})"])

    def reproducer(self) -> dict[str, Any]:
        from onnxval.runtimes.ort.foreign import find_python

        return {
            "runner": "onnxruntime",
            "execution_provider": self.execution_provider,
            "execution_options": self.execution_options,
            "level": self.level_name,
            "threads": self.threads,
            "session_config": self.session_config,
            "disabled_optimizers": self.disabled_passes,
            "libraries": list(self.libraries),
            "python": find_python(self.options["python"]) if self.is_foreign else None,
        }


class OrtCpu(OrtRuntime):
    known_options: ClassVar = {
        **{key: OrtRuntime.known_options[key] for key in ("opt", "disable", "threads", "python")},
        "float16": ("true", "widened"),
    }
    precisions = ("f32",)
    forwards_options = False
    runs_anywhere = True

    def reduced_arithmetic(self, quantized: bool, halves: bool) -> list[Arithmetic]:
        """It computes float16 nodes in float32."""
        return super().reduced_arithmetic(quantized, halves=False)

    @property
    def states_rounding(self) -> bool:
        return self.options.get("float16") == "true"

    def in_true_float16(self) -> Runtime | None:
        return None if self.states_rounding else self.with_options({"float16": "true"})

    def reproducer(self) -> dict[str, Any]:
        """ORT alone has no true float16 on the CPU."""
        return Runtime.reproducer(self) if self.states_rounding else super().reproducer()

    def workarounds(self) -> list[Workaround]:
        # Only an extended pass stores the weights as uint8, and only on an x86 CPU without VNNI.
        extended = self.with_options({"opt": "extended"}) if self.options.get("opt") in ("none", "basic") else self
        cured = extended.with_options({"session.x64quantprecision": "1"})
        diagnosis = (
            f"This CPU lacks VNNI, so ORT's uint8 by int8 products saturate: {{node}} is right on {cured} (checked). "
            "Quantizing with reduce_range=True also avoids it."
        )
        return [Workaround(cured, "stores the weights as uint8", diagnosis, extended), *super().workarounds()]


class OrtOpenVino(OrtRuntime):
    precisions = ("f32", "f16")

    @property
    def execution_options(self) -> dict[str, str]:
        asked = {"precision": f"FP{self.precision[1:]}"} if self.precision else {}
        return super().execution_options | asked


class _OnNvidia(OrtRuntime):
    known_options: ClassVar = {**OrtRuntime.known_options, "tf32": ("on", "off")}
    needs_cuda = True

    @property
    def uses_tf32(self) -> bool:
        return self.options.get("tf32") != "off" and self.options.get("precision") != "f32"

    def _how_to_install(self) -> str:
        lacking = "no NVIDIA GPU was found either, which onnxruntime-gpu needs; on a machine with one, "
        return _GPU_REMEDY if _gpu_name("0") else lacking + _GPU_REMEDY


class OrtCuda(_OnNvidia):
    precisions = ("f32", "tf32")

    @property
    def precision(self) -> str:
        return "tf32" if self.uses_tf32 else "f32"

    @property
    def execution_options(self) -> dict[str, str]:
        switch = {"use_tf32": str(int(self.uses_tf32))} if self.options.keys() & _NOT_FORWARDED else {}
        return super().execution_options | switch

    def tensor_device(self) -> str:
        import onnxruntime as ort
        import torch

        can_share = hasattr(ort.OrtValue, "__dlpack__") and not self.is_foreign
        return (
            "cuda" if can_share and torch.cuda.is_available() and self.options.get("device_id", "0") == "0" else "cpu"
        )

    def share_arena(self) -> bool:
        return not self.is_foreign and _shared_arena(
            self.execution_provider, "Cuda", int(self.options.get("device_id", 0))
        )

    def how_to_start(self) -> str:
        return f"; check the NVIDIA driver, then {_GPU_REMEDY}"

    def info(self) -> dict[str, str]:
        return super().info() | {"device": _gpu_name(self.options.get("device_id", "0")) or "CUDA"}

    def in_full_precision(self) -> Runtime | None:
        off = {"tf32": "off"} | ({"precision": "f32"} if "precision" in self.options else {})
        return self.with_options(off) if self.uses_tf32 else None


class OrtTensorRt(_OnNvidia):
    _SWITCHES: ClassVar = {"bf16": "trt_bf16_enable", "f16": "trt_fp16_enable"}

    def _is_on(self, switch: str) -> bool:
        return self.execution_options.get(switch, "").lower() in ("1", "true")

    @property
    def precision(self) -> str:
        halves = (name for name, switch in self._SWITCHES.items() if self._is_on(switch))
        return next(halves, "tf32" if self.uses_tf32 else "f32")

    @property
    def execution_options(self) -> dict[str, str]:
        switch = self._SWITCHES.get(self.options.get("precision", ""))
        return ({switch: "True"} if switch else {}) | super().execution_options

    def start(self) -> None:
        if not self.uses_tf32 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0":
            raise InputError(
                f"{self}: ORT has no switch for TensorRT's TF32; set NVIDIA_TF32_OVERRIDE=0 to turn it off"
            )
        if self.options.get("precision", self.precision) != self.precision:
            raise InputError(f"{self}: its other options make it compute in {FORMATS[self.precision]}")
        super().start()

    def reduced_arithmetic(self, quantized: bool, halves: bool) -> list[Arithmetic]:
        """It quantizes a float model by itself if it is told to."""
        return super().reduced_arithmetic(quantized or self._is_on("trt_int8_enable"), halves)

    def in_full_precision(self) -> Runtime | None:
        """As far as it goes: TF32 stays."""
        off = dict.fromkeys(sorted(self.options.keys() & self._SWITCHES.values()), "False")
        off |= {"precision": "tf32" if self.uses_tf32 else "f32"}
        return self.with_options(off) if self.precision in self._SWITCHES else None


@functools.cache
def _shared_arena(execution_provider: str, memory: str, device_id: int) -> bool:
    import onnxruntime as ort

    place = ort.OrtMemoryInfo(memory, ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, device_id, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator_v2(execution_provider, place, {}, ort.OrtArenaCfg(0, -1, -1, -1))
    return True


@functools.cache
def _gpu_name(index: str) -> str | None:
    try:
        command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", f"--id={index}"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
