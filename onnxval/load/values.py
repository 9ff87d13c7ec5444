"""What a model takes and gives. It has a module of its own so that naming it imports no library."""

import threading
from typing import Any, TypeAlias

# An array; a list for a sequence; a dict for a map; None for an empty optional.
Value: TypeAlias = Any

# Providers share a model across threads, but onnx_ir loads an external weight, and saves a model, unguarded.
WEIGHTS_LOCK = threading.Lock()
