import numpy as np
import pytest

from graphs import normal, parse
from onnxval.errors import InputError, ProviderError
from onnxval.interpreter.run import Interpreter
from onnxval.interpreter.user_kernels import kernel, load_kernels, table_of
from onnxval.load.model import load_model
from onnxval.ops import OPERATORS

X = normal(2, 3)
HEADER = "from onnxval.interpreter.user_kernels import kernel\n"


def run(table, device):
    proto = parse(
        """(float[2,3] x) => (float[3,2] y, float[3,2] z) {
            t = Transpose(x)
            [leak] y = LeakyRelu <alpha = 0.5> (t)
            z = com.microsoft.Gelu(t)
        }"""
    )
    interpreter = Interpreter(load_model(proto), device, [("user", table), ("torch", OPERATORS)])
    return interpreter.run({"x": X}), interpreter.ran_on


def kernel_file(tmp_path, source):
    path = tmp_path / "kernels.py"
    path.write_text(HEADER + source)
    return path


def test_a_file_of_kernels_replaces_operators(tmp_path, device):
    source = '@kernel("LeakyRelu")\n@kernel("Gelu", "com.microsoft")\ndef scale(x, alpha=3):\n    return x * alpha\n'
    results, ran_on = run(load_kernels(kernel_file(tmp_path, source)), device)
    np.testing.assert_array_equal([results["y"], results["z"]], [X.T * 0.5, X.T * 3])
    assert ran_on == {"Transpose_0": "torch", "leak": "user", "Gelu_2": "user"}


def test_a_kernel_gets_contiguous_tensors_of_its_own(device):
    kernels = {"LeakyRelu": lambda x, alpha: x.view(-1).zero_().view(x.shape), "com.microsoft.Gelu": lambda x: x}
    results, _ = run(table_of(kernels), device)
    assert not results["y"].any()
    np.testing.assert_array_equal(results["z"], normal(2, 3).T)


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("def f(x, alpha):\n    y = x\n    return 1 / 0", r"kernels\.py:5 raised ZeroDivisionError"),
        ("def f(x):\n    return x", r"kernels\.py:2 raised TypeError.*alpha"),
        ("def f(x, alpha):\n    pass", r"kernels\.py:2 returned NoneType, not a tensor"),
        ("def f(x, alpha):\n    return ()", "returned 0 of 1 outputs"),
        ("def f(x, alpha):\n    raise SystemExit(0)", "raised SystemExit"),
    ],
)
def test_a_failing_kernel_is_named_by_file_and_line(tmp_path, device, definition, message):
    table = load_kernels(kernel_file(tmp_path, f'@kernel("LeakyRelu")\n{definition}\n'))
    with pytest.raises(ProviderError, match=rf"'leak' \(LeakyRelu\).*{message}") as raised:
        run(table, device)
    assert raised.value.node == "leak"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "holds no kernel"),
        ('f = kernel("Neg")(lambda x: x)\ng = kernel("Neg")(lambda x: x)', "two kernels for Neg"),
    ],
)
def test_unusable_files(tmp_path, source, message):
    with pytest.raises(InputError, match=message):
        load_kernels(kernel_file(tmp_path, source))


def test_misuse_is_explained():
    with pytest.raises(InputError, match="operator's name"):
        kernel(lambda x: x)
    with pytest.raises(InputError, match="not a function"):
        table_of({"Neg": 3})
