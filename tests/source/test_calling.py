"""What modules take and return, and the ways to name one."""

import json
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner
from torch import nn

from exports import Function, around, blamed, chain, compared, exported, image, network
from onnxval import InputError, testing
from onnxval.cli import main
from onnxval.load.model import load_model
from onnxval.source.scopes import Scopes
from scripted import Scripted


@dataclass
class Result:
    loss: None
    logits: torch.Tensor
    hidden: torch.Tensor
    boxes: torch.Tensor


class Masked(nn.Module):
    def forward(self, x, labels=None, mask=None):
        x = x if labels is None else x + labels
        return Result(None, (x * mask).sin(), x.exp(), x.cos())


class Wrapper(nn.Module):
    def forward(self, x, mask):
        result = Masked()(x, mask=mask)
        return result.boxes, result.logits


@pytest.mark.parametrize("inputs", [["x", "mask"], ["a", "b"]])
@pytest.mark.parametrize("outputs", [["boxes", "logits"], ["first", "second"]])
def test_keywords_and_some_fields_of_a_record(inputs, outputs):
    sample = image(), image(seed=1)
    report = compared(exported(Wrapper(), *sample, input_names=inputs, output_names=outputs), Masked().eval(), sample)
    assert report.exit_code == 0
    assert any("result['hidden']" in note for note in report.comparisons[0].notes)


class Detector(nn.Module):
    def forward(self, images):
        return [{"sums": each.sum(0), "peaks": each.amax(0)} for each in images]


@pytest.mark.parametrize("count", [1, 2])
def test_a_list_of_images_and_a_list_of_dicts(count):
    images = [image(seed=seed)[0] for seed in range(count)]
    assert compared(exported(Detector(), images), Detector().eval(), tuple(images)).exit_code == 0


def test_an_output_name_on_the_wrong_entry_is_a_fault():
    model = exported(Detector(), [image()[0]], output_names=["peaks", "sums"])
    (found,) = compared(model, Detector().eval(), image()[0]).comparisons[0].wrong_modules
    assert found.mistake == "order"


def test_what_cannot_be_matched_says_what_to_pass():
    model = exported(Function(torch.tanh), input_names=["x"], output_names=["y"])
    with pytest.raises(InputError, match=r"could be result\[0\], result\[1\]: .* forward returns \(y\)"):
        compared(model, Function(lambda x: (x.cos(), -x)))
    with pytest.raises(InputError, match=r"fails as forward\(x\) .* forward takes \(x\)"):
        compared(model, Wrapper())
    with pytest.raises(InputError, match="not OrderedDict"):
        compared(model, network().state_dict())


def test_a_module_that_writes_to_its_input_or_itself_changes_nothing():
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x.mul_(2) * self.calls

    sample, module = image(), Counting().eval()
    assert compared(exported(Counting(), image()), module, sample).exit_code == 0
    assert module.calls == 0 and torch.equal(sample, image())


def test_a_scripted_module_is_judged_as_a_whole():
    with pytest.warns((DeprecationWarning, FutureWarning)):
        module = torch.jit.trace(around(nn.Tanh()), image())
    assert compared(exported(around(nn.Tanh())), module).exit_code == 0
    assert blamed(compared(exported(around(nn.Sigmoid())), module)) == [""]


def test_both_exporters_name_a_nodes_module_even_from_inside_a_wrapper():
    graph, modules = load_model(exported(chain(model=network()))).graph, dict(network().named_modules())
    relu = graph.node("/model/blocks/blocks.1/relu_1/Relu")
    assert Scopes(graph, modules).of(relu) == "blocks.1.relu"
    relu.metadata_props["pkg.torch.onnx.name_scopes"] = "['', 'model', 'model.blocks.0', 'model.blocks.0.relu', 'relu']"
    assert Scopes(graph, modules).of(relu) == "blocks.0.relu"


def test_a_checkpoint_is_void_once_the_weights_change(tmp_path):
    module, model = around(nn.Tanh()), exported(around(nn.Tanh()))
    for _ in range(2):
        assert compared(model, module, image(), image(seed=1), checkpoint=tmp_path).exit_code == 0
    nn.init.zeros_(module.last.bias)
    with pytest.raises(InputError, match="differs in the module"):
        compared(model, module, image(), image(seed=1), checkpoint=tmp_path)


def test_the_assertion_names_the_module():
    model = exported(around(nn.GELU()))
    testing.assert_exported(model, around(nn.GELU()), providers=[Scripted()])
    with pytest.raises(AssertionError, match=r"the module part \(GELU\)"):
        testing.assert_exported(model, around(nn.GELU("tanh")), providers=[Scripted()])


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(exported(around(nn.Tanh()), input_names=["x"]), "model.onnx")
    np.savez("inputs.npz", x=image().numpy())
    text = "import exports, torch\ndef model(): return exports.around(torch.nn.Softsign())\ndef weights(): return {}\n"
    (tmp_path / "source.py").write_text(text)

    def run(function, *more):
        arguments = ["compare", "model.onnx", "--providers", "cpu", "--inputs", "inputs.npz", *more]
        return CliRunner().invoke(main, [*arguments, "--source", f"source.py:{function}"])

    result = run("model", "--json", "report.json", "--html", "page.html")
    assert result.exit_code == 1 and "the module part (Softsign)" in result.output
    assert json.loads((tmp_path / "report.json").read_text())["comparisons"][0]["first_divergent"]["module"] == "part"
    assert "<b>part</b> (Softsign)" in (tmp_path / "page.html").read_text()
    assert "must return a torch.nn.Module, not dict" in run("weights").output
    assert run("model", "--json", "source.py").exit_code == 2 and (tmp_path / "source.py").read_text() == text
