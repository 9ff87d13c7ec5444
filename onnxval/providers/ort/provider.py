"""Any of ORT's execution providers."""

from __future__ import annotations

import functools
import subprocess
from collections.abc import Callable

from onnxval.errors import InputError, ProviderError
from onnxval.providers.base import Provider, ProviderSettings, Session
from onnxval.providers.ort.stored import StoredModel
from onnxval.providers.spec import ProviderSpec, execution_provider

_GPU_REMEDY = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]'"


class OrtProvider(Provider):
    """It runs only in a worker, which loads its models with `load_stored`."""

    def __init__(self, spec: ProviderSpec, settings: ProviderSettings, on_node: Callable[[str], None]):
        super().__init__(spec, settings)
        self._on_node = on_node
        self._execution_provider = _find(spec.name)
        self._probe()
        if spec.disabled_passes:
            from onnxval.providers.ort.passes import check_names

            check_names(spec.disabled_passes, self.passes())

    def info(self) -> dict[str, str]:
        import onnxruntime as ort

        device = _gpu_name(self.spec.options.get("device_id", "0")) if self.spec.name == "cuda" else None
        return {
            "device": device or self._execution_provider.removesuffix("ExecutionProvider"),
            "onnxruntime": ort.__version__,
        }

    def passes(self) -> list[str]:
        from onnxval.providers.ort.passes import pass_names

        return pass_names(self.spec, self._execution_provider)

    def load_stored(self, model: StoredModel, spec: ProviderSpec) -> Session:
        from onnxval.providers.ort.session import OrtSession

        libraries = self.settings.custom_op_libraries
        return OrtSession(model, spec, self._execution_provider, libraries, self._on_node)

    def _probe(self) -> None:
        """ORT lists a provider even if its libraries or its device are missing, so run something on it."""
        import numpy as np
        import onnxruntime as ort

        from onnxval.providers.ort import sessions

        ort.set_default_logger_severity(3)
        options = sessions.session_options(self.spec, self.settings.custom_op_libraries, {})
        try:
            with sessions.captured_output() as lines:
                if self.spec.name in ("cuda", "tensorrt"):
                    _preload_cuda()
                session = sessions.create(sessions.probe_model(), options, self.spec, self._execution_provider)
                sessions.run(session, {"x": np.ones(2, np.float32)})
        except ProviderError as error:
            if "option" in str(error).lower():
                raise InputError(f"{self.spec}: {error}") from error
            cause = next((line[line.find("Failed to") :] for line in lines if "Failed to load" in line), str(error))
            remedy = f"; check the NVIDIA driver, then {_GPU_REMEDY}" if self.spec.name == "cuda" else ""
            raise ProviderError(f"cannot start: {cause[:300]}{remedy}", "unavailable") from error
        finally:
            ort.set_default_logger_severity(4)


def _find(name: str) -> str:
    full = execution_provider(name)
    import onnxruntime as ort

    if full in ort.get_available_providers():
        return full
    remedy = "install a build of ONNX Runtime that has it"
    if name in ("cuda", "tensorrt"):
        remedy = (
            _GPU_REMEDY if _gpu_name("0") else f"no NVIDIA GPU was found either; on a machine with one, {_GPU_REMEDY}"
        )
    raise ProviderError(f"this ONNX Runtime {ort.__version__} is built without {full}: {remedy}", "unavailable")


@functools.cache
def _preload_cuda() -> None:
    import onnxruntime as ort

    ort.preload_dlls()


@functools.cache
def _gpu_name(index: str) -> str | None:
    try:
        command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", f"--id={index}"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
