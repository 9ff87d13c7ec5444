"""Past 2³¹ elements, the last rows must come out as they do alone."""

import pytest
import torch

from onnxval_ops.batch_norm import batch_norm
from onnxval_ops.conv import conv
from onnxval_ops.elementwise import binary
from onnxval_ops.layer_norm import layer_norm
from onnxval_ops.matmul import matmul
from onnxval_ops.pool import pool
from onnxval_ops.reduce import reduce
from onnxval_ops.softmax import softmax

CALLS = {
    "add": lambda x, w: binary("add", x, w[:, :1]),
    "conv": lambda x, w: conv(x, w[..., None]),
    "depthwise": lambda x, w: conv(x, w[:, None, :1], group=16),
    "matmul": lambda x, w: matmul(w, x),
    "pool": lambda x, w: pool("average", x, [2]),
    "reduce": lambda x, w: reduce("mean", x, [2]),
    "softmax": lambda x, w: softmax(x),
    "layer_norm": lambda x, w: layer_norm(x, w[0, 0])[0],
    "batch_norm": lambda x, w: batch_norm(x, *w[:4].abs()),
}


@pytest.mark.gpu
def test_over_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GiB of free GPU memory")
    torch.manual_seed(0)
    x = torch.randn((1 << 17) + 1, 16, 1024, dtype=torch.float16, device="cuda")
    w = torch.randn(16, 16, dtype=torch.float16, device="cuda")
    for name, call in CALLS.items():
        assert torch.equal(call(x, w)[-2:], call(x[-2:].clone(), w)), name
