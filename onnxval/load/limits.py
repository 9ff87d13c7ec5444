"""Limits on the size of models and inputs. Each is checked from a header or a shape, before memory is spent."""

from __future__ import annotations

from onnxval.errors import InputError

MAX_INPUT_BYTES = 4 * 2**30
MAX_IMAGE_PIXELS = 170 * 10**6
MAX_NESTING = 24
MAX_INLINED_NODES = 10**6
# In the copies that onnxval saves. Shape inference cannot read external data, and a Split may have thousands of sizes.
SMALLEST_EXTERNAL = 1 << 16


def check_size(label: object, size: int) -> None:
    if size > MAX_INPUT_BYTES:
        raise InputError(
            f"{label} needs {size / 2**30:,.1f} GiB, over the limit of {MAX_INPUT_BYTES // 2**30} GiB a sample: "
            "use a smaller shape, or split the batch into several samples"
        )
