"""A node that is wrong on both sides is not put down to one of them."""

import numpy as np
import onnx
import pytest

import onnxval
from onnxval.views.terminal import print_report
from scripted import Scripted, gain


@pytest.mark.parametrize(("factor", "where"), [(1, "on second"), (3, "on both sides")])
def test_the_terminal_names_every_side_that_is_wrong(capsys, factor, where):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17]> g (float[4] x) => (float[4] y) {y = Neg(x)}'
    )
    sides = [Scripted("first", {"y": gain(factor)}), Scripted("second", {"y": gain(2)})]
    print_report(onnxval.compare(model, sides, {"x": np.float32([1, 2, 3, 4])}))
    assert f"(Neg) {where}\n" in capsys.readouterr().out
