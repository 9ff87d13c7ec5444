import subprocess
import sys
from collections import Counter
from pathlib import Path

import onnx_ir as ir
import pytest

import onnxval.ops
from onnxval.ops import OPERATORS, Trait, flips, is_random, op_of


def node(name, opset=18, **attributes):
    domain, _, op_type = name.rpartition(".")
    return ir.node(op_type, [ir.Value(name="x")], attributes, domain=domain, version=1 if domain else opset)


def test_every_family_is_in_the_table_and_no_record_hides_another():
    files = [path for path in Path(onnxval.ops.__file__).parent.glob("*.py") if "\nOPS = [" in path.read_text()]
    assert {op for path in files for op in sys.modules[f"onnxval.ops.{path.stem}"].OPS} == set(OPERATORS)
    assert max(Counter((op.domain, op.op_type, op.since) for op in OPERATORS).values()) == 1


def test_the_records_do_not_import_triton():
    code = "import sys; from onnxval.ops import axes, flips, oracle; sys.exit('triton' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("trait", "names"),
    [
        (
            Trait.PRODUCT,
            "Conv ConvTranspose MatMul Gemm Einsum DeformConv FusedConv FusedGemm FusedMatMul RNN GRU LSTM "
            "Attention MultiHeadAttention GroupQueryAttention QAttention",
        ),
        (Trait.QUANTIZES, "QuantizeLinear DynamicQuantizeLinear"),
        (Trait.CONVERTS, "Identity Cast QuantizeLinear DequantizeLinear"),
        (Trait.CASTS | Trait.DEQUANTIZES, "Cast CastLike DequantizeLinear"),
        (Trait.READS_SHAPE | Trait.CONSTANT, "Shape Size Constant"),
        (Trait.FOLDS_INTO_WEIGHTS, "BatchNormalization Add Sub Mul Div"),
        (Trait.SAMPLES, "Resize Upsample GridSample RoiAlign"),
    ],
)
def test_traits(trait, names):
    assert {op.op_type for op in OPERATORS if op.has(trait)} == set(names.split())


@pytest.mark.parametrize(
    ("name", "known", "quantized", "output_scale"),
    [
        ("QuantizeLinear", True, True, 1),
        ("com.microsoft.QGemm", True, True, 7),
        ("com.microsoft.QLinearConv", False, True, 6),
        ("com.microsoft.QLinearReduceMean", False, True, 3),
        ("com.microsoft.MatMulInteger16", False, True, None),
        ("Unique", False, False, None),
        ("local.Relu", False, False, None),
    ],
)
def test_every_node_has_a_record(name, known, quantized, output_scale):
    op = op_of(node(name))
    assert (op.semantics is not None, op.has(Trait.QUANTIZED), op.output_scale) == (known, quantized, output_scale)


def test_the_opset_chooses_the_record():
    assert [op_of(node("Resize", opset)).since for opset in (10, 11, 19)] == [10, 11, 11]
    too_old = op_of(node("Gemm", 6))
    assert too_old.semantics is None and too_old.has(Trait.PRODUCT)


def test_operators_without_semantics_keep_what_is_known_of_them():
    assert is_random(node("Bernoulli")) and not is_random(node("Relu"))
    assert op_of(node("Loop")).control_flow and op_of(node("Relu")).control_flow is None


def test_forcing_the_indices_of_a_top_k_gathers_its_values():
    top_k, given = node("TopK", axis=0), ir.Value(name="given")
    ((position, gather),) = flips.derived_outputs(top_k, 1, given).items()
    assert (position, gather.op_type, gather.attributes.get_int("axis")) == (0, "GatherElements", 0)
    assert list(gather.inputs) == [top_k.inputs[0], given]
    assert flips.derived_outputs(top_k, 0, given) == flips.derived_outputs(node("ArgMax"), 0, given) == {}
