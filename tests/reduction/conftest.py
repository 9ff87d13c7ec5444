import subprocess
import sys

import pytest

# Runs the script where only onnxruntime and numpy, and what the test names, can be imported.
_BARE = """
import runpy, sys
for name in sys.argv[2:]:
    sys.modules[name] = None
runpy.run_path(sys.argv[1], run_name="__main__")
"""


@pytest.fixture
def run_script():
    def run(folder, without=("onnx", "onnx_ir", "onnxval", "torch", "ml_dtypes")):
        command = [sys.executable, "-c", _BARE, str(folder / "reproduce.py"), *without]
        return subprocess.run(command, capture_output=True, text=True)

    return run
