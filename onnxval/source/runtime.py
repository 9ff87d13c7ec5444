"""The reference side of `--source`. Importing this loads no large library."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from onnxval.runtimes import Runtime, Session

if TYPE_CHECKING:
    from torch import nn

    from onnxval.load.model import Model
    from onnxval.source.exported import Export

Source: TypeAlias = "nn.Module | str | os.PathLike[str]"


class SourceRuntime(Runtime):
    """Runs in the caller's process, on the device where the module lies. `open` must come before `load`."""

    export: Export

    def __init__(self, source: Source, libraries: Sequence[str] = ()):
        super().__init__("pytorch", {}, libraries=libraries)
        self._source = source

    @property
    def needs_worker(self) -> bool:
        return False

    def open(self, model: Model) -> dict[str, str]:
        """Run the user's function. Returns the module's device and PyTorch's version."""
        from onnxval.source.exported import Export
        from onnxval.source.user_module import UserModule

        self.export = Export(UserModule.load(self._source), model, self.libraries)
        return self.export.module.info()

    def load(self, model: Model) -> Session:
        from onnxval.source.session import ModuleSession, SubgraphSession

        if model is not self.export.model:
            return SubgraphSession(model, self.libraries)
        return ModuleSession(self.export, str(self), tf32=self.in_full_precision() is not None)

    def in_full_precision(self) -> Runtime | None:
        is_on = "tf32" not in self.options and self.export.module.tf32_switches()
        return self.with_options({"tf32": "off"}) if is_on else None

    def session_code(self, model: str) -> str | None:
        switches = self.export.module.tf32_switches() if "tf32" in self.options else []
        return "\n".join(f'torch.backends.{switch}.fp32_precision = "ieee"' for switch in switches) or None
