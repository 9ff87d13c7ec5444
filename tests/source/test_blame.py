"""A wrong export is put on its module, and nothing else is put on the export."""

import functools

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from exports import Function, around, blamed, chain, compared, exported, image, network
from scripted import Scripted, gain


@functools.cache
def clean(names=True):
    return exported(network(), names=names)


def scaled(module, name, factor=1.001):
    part = module.get_submodule(name)
    part.forward = lambda x, forward=part.forward: forward(x) * factor
    return module


def redrawn(module, *names):
    for name in names:
        nn.init.normal_(module.get_submodule(name).weight)
    return module


def test_a_right_export_passes_with_every_node_judged():
    report = compared(clean(), network(), strict=True)
    assert (report.exit_code, report.comparisons[0].reference) == (0, "pytorch")
    assert any("21 of 23 module calls" in note for note in report.comparisons[0].notes)


@pytest.mark.parametrize(
    "name", ["stem", "blocks.0.relu", "blocks.0.mix", "blocks.0.drop", "blocks.1", "attention.key", "attention", "head"]
)
def test_a_small_change_is_one_finding_on_its_module(name):
    report = compared(clean(names=False), scaled(network(), name, 1.01 if "key" in name else 1.001))
    found = report.to_dict()["comparisons"][0]["first_divergent"]
    assert (blamed(report), found["module"], found["cause"], report.exit_code) == ([name], name, "export", 1)


@pytest.mark.parametrize("name", ["blocks.0.mix", "attention.act", "head"])
@pytest.mark.parametrize("names", [True, False])
def test_nodes_that_only_the_file_has_are_put_on_their_module(name, names):
    assert blamed(compared(exported(scaled(network(), name), names=names), network())) == [name]


def test_a_change_between_submodules_is_put_on_their_parent():
    module = network()
    module.blocks[0].gain = 1.01
    (found,) = compared(clean(), module).comparisons[0].wrong_modules
    assert (found.name, found.class_name, found.line.rpartition(":")[0][-10:]) == ("blocks.0", "Block", "exports.py")


@pytest.mark.parametrize(
    "changed", [("stem", "head"), ("attention.query", "attention.key"), ("stem", "blocks.0.conv"), ("blocks.1.norm",)]
)
def test_each_module_with_other_weights_is_a_finding(changed):
    found = compared(clean(), redrawn(network(), *changed)).comparisons[0].wrong_modules
    assert [(each.name, each.mistake) for each in found] == [(name, "weights") for name in changed]


def test_a_folded_pair_is_named_together():
    (found,) = compared(clean(), scaled(network(), "blocks.0.norm")).comparisons[0].wrong_modules
    assert (found.name, found.folded_with, found.mistake) == ("blocks.0.conv", ["blocks.0.norm"], None)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.relu, self.again = nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1)
        self.gate, self.out = nn.Sigmoid(), nn.ReLU()

    def forward(self, x):
        x = self.relu(self.norm(self.again(x)))
        return self.out(self.again(x) + x * self.gate(x))


@pytest.mark.parametrize("name", ["part.norm", "part.relu"])
def test_a_step_that_the_file_lacks_is_one_finding_however_many_read_it(name):
    """An untrained BatchNorm does nothing, so the folded convolution seems to be the bare one."""
    module = around(Gated())
    assert blamed(compared(exported(module), scaled(module, name, 1.01))) == [name]


def test_a_file_in_which_ort_has_fused_three_modules(tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(clean().SerializeToString(), options, ["CPUExecutionProvider"])
    model, module = onnx.load(tmp_path / "fused.onnx"), network()
    assert compared(model, module).exit_code == 0
    module.blocks[1].norm.bias.data += 0.01
    (found,) = compared(model, module).comparisons[0].wrong_modules
    assert (found.name, found.folded_with) == ("blocks.1.norm", ["blocks.1.conv", "blocks.1.relu"])


def test_an_update_through_a_view_that_tracing_loses():
    def shift(x):
        y = x.clone()
        y.view(-1).add_(1.0)
        return y

    module = around(Function(shift))
    assert blamed(compared(exported(module), module)) == ["part"]


def test_a_wrong_module_fails_although_the_results_hold():
    module = around(Function(lambda x: x.argmax(2, keepdim=True).float()))
    report = compared(exported(module), scaled(module, "relu", 1.01), max_changed=1)
    assert (blamed(report), report.exit_code) == (["relu"], 1)
    assert report.comparisons[0].outputs[0].size < 1e-6


def test_a_dropped_step_fails_although_the_next_hides_it_but_a_merged_relu_does_not():
    def net(step, after):
        return around(chain(conv=nn.Conv2d(4, 4, 1), step=step, after=after))

    torch.manual_seed(0)
    module = net(nn.Identity(), nn.Softmax(1))
    model, module.part.step = exported(module), Function(lambda x: x + 1).eval()
    assert blamed(compared(model, module)) == ["part.step"]
    module = net(nn.Identity(), nn.ReLU6())
    model, module.part.step = exported(module), nn.ReLU().eval()
    assert compared(model, module).exit_code == 0


def test_a_fault_of_the_runtime_is_not_put_on_the_export():
    report = compared(clean(), network(), provider=Scripted(changes={"/stem/Conv_output_0": gain(1.1)}))
    found = report.comparisons[0].first_divergent
    assert (blamed(report), found.cause, found.node, found.module) == ([], "kernel", "/stem/Conv", None)


def test_a_twin_is_judged_against_the_file_and_the_file_against_the_module():
    report = compared(clean(), network(), against=exported(redrawn(network(), "head")))
    assert (blamed(report), report.comparisons[0].first_divergent.cause) == ([], "model")


def test_training_mode_is_named_and_leaves_the_module_as_it_was():
    module = network().train()
    before, random = {name: each.clone() for name, each in module.state_dict().items()}, torch.get_rng_state()
    found = compared(clean(), module).comparisons[0].wrong_modules
    assert [each.name for each in found] == [f"blocks.{at}.{name}" for at in (0, 1) for name in ("norm", "drop")]
    assert {each.mistake for each in found} == {"training"}
    assert all(torch.equal(each, before[name]) for name, each in module.state_dict().items())
    assert all(each.training and not each._forward_hooks and not each._forward_pre_hooks for each in module.modules())
    assert torch.equal(random, torch.get_rng_state())


def test_a_file_that_was_exported_in_training_mode():
    model = exported(around(nn.Dropout()).train(), training=torch.onnx.TrainingMode.TRAINING, do_constant_folding=False)
    (found,) = compared(model, around(nn.Dropout()), provider="cpu").comparisons[0].wrong_modules
    assert (found.name, found.mistake) == ("part", "training")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / int(x.shape[2]),
        lambda x: x[:, :, : int(x.shape[2]) - 1],
        lambda x: x.reshape(1, 4, int(x.shape[2]) ** 2, 1),
    ],
    ids=["value", "shape", "failure"],
)
def test_a_frozen_size_shows_on_a_sample_of_another(function):
    module = around(Function(function))
    model = exported(module, input_names=["x"], dynamic_axes={"x": [2, 3]})
    assert any("shows only on another" in note for note in compared(model, module).comparisons[0].notes)
    (found,) = compared(model, module, image(8), image(10)).comparisons[0].wrong_modules
    assert (found.name, found.mistake) == ("part", "frozen")
    assert "[1, 3, 8, 8], but not for x [1, 3, 10, 10]" in found.advice


class Choice(nn.Module):
    def __init__(self):
        super().__init__()
        self.bright, self.dark = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return self.bright(x) if x.mean() > 1 else self.dark(x)


@pytest.mark.parametrize("names", [True, False])
def test_a_frozen_branch_is_put_on_the_module_that_chooses(names):
    module = around(Choice())
    (found,) = compared(exported(module, names=names), module, image(), 100 * image()).comparisons[0].wrong_modules
    assert (found.name, found.mistake) == ("part", "frozen")
    assert "the file runs part.dark" in found.advice


def test_outputs_in_another_order():
    model = exported(chain(part=Function(lambda x: (x.sin(), x.cos()))))
    (found,) = compared(model, chain(part=Function(lambda x: (x.cos(), x.sin())))).comparisons[0].wrong_modules
    assert (found.name, found.mistake) == ("", "order")


def test_a_tie_that_pytorch_breaks_otherwise_is_no_fault():
    module = chain(part=Function(lambda x: x.relu().flatten().topk(150).indices))
    report = compared(exported(module), module)
    assert report.comparisons[0].outputs[0].differing
    assert (blamed(report), report.exit_code) == ([], 1)
    assert "a tie or a close call" in report.comparisons[0].not_inspected[0]


def test_rounding_that_a_module_amplifies_is_no_fault():
    model = exported(chain(part=Function(lambda x: (x * 0.3 + 700) - 700)))
    assert compared(model, chain(part=Function(lambda x: x * 0.3))).exit_code == 0


@pytest.mark.parametrize(
    "pick",
    [lambda x: x.topk(150, largest=False).indices, lambda x: x.topk(150).indices + 1],
    ids=["other end", "shifted"],
)
def test_a_tie_excuses_only_the_elements_that_it_moves(pick):
    model = exported(chain(part=Function(lambda x: x.relu().flatten().topk(150).indices)))
    report = compared(model, chain(part=Function(lambda x: pick(x.relu().flatten()))), allow_flips=True)
    assert (blamed(report), report.exit_code) == (["part"], 1)


def test_a_later_cast_to_float16_hides_nothing_before_it():
    def net(factor):
        return chain(part=Function(lambda x: x * factor), cast=Function(torch.Tensor.half))

    model = exported(net(1.5))
    assert (blamed(compared(model, net(1.5))), blamed(compared(model, net(1.504)))) == ([], ["part"])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.gru = nn.LSTM(8, 4, batch_first=True), nn.GRU(4, 4, batch_first=True)

    def forward(self, x):
        return self.gru(self.lstm(x[0])[0])[0]


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_modules_are_told_apart_where_the_file_has_only_a_transposed_tensor_between_them(name):
    model, changed, retrained = exported(Recurrent().eval(), names=False), Recurrent().eval(), Recurrent().eval()
    changed.get_submodule(name).register_forward_hook(lambda _, __, result: (result[0] * 1.01, result[1]))
    retrained.get_submodule(name).weight_ih_l0.data *= 1.1
    found = [each for module in (changed, retrained) for each in compared(model, module).comparisons[0].wrong_modules]
    assert [(each.name, each.mistake, each.folded_with) for each in found] == [(name, None, []), (name, "weights", [])]


def test_a_batch_norm_that_the_file_keeps_is_a_finding_of_its_own():
    def net():
        return around(chain(up=nn.ConvTranspose2d(4, 4, 2), norm=nn.BatchNorm2d(4)))

    module = net()
    model = exported(module)
    assert blamed(compared(model, redrawn(module, "part.up", "part.norm"))) == ["part.up", "part.norm"]


class Standardised(nn.Conv2d):
    def forward(self, x):
        return nn.functional.conv2d(x, self.weight * 3 + 1, self.bias)


def checked(x):
    assert x.isfinite().all()
    return x.sin()


@pytest.mark.parametrize("part", [Standardised(4, 4, 1), Function(checked)], ids=["computed weight", "assertion"])
def test_no_mistake_is_named_without_a_sign_of_it(part):
    model = exported(around(part))
    (found,) = compared(model, scaled(around(part), "part", 1.01)).comparisons[0].wrong_modules
    assert (found.name, found.mistake) == ("part", None)


def test_another_shape_is_not_called_frozen_in_a_file_of_one_size():
    model = exported(around(nn.MaxPool2d(3, 2)))
    (found,) = compared(model, around(nn.MaxPool2d(3, 2, ceil_mode=True))).comparisons[0].wrong_modules
    assert (found.name, found.mistake) == ("part", None)


def test_dropout_that_ignores_eval_mode_is_named():
    module = around(Function(nn.functional.dropout))
    (found,) = compared(exported(around(nn.Identity())), module).comparisons[0].wrong_modules
    assert (found.name, found.mistake) == ("part", "training")


class Stereo(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, left, right):
        self.seen.append(left)
        return left - right


@pytest.mark.parametrize(("names", "mistakes"), [(["left", "right"], []), (["right", "left"], ["order"])])
def test_inputs_with_each_others_names(names, mistakes):
    pair, module = (image(), image(seed=1)), Stereo().eval()
    report = compared(exported(Stereo().eval(), *pair, input_names=names), module, pair)
    assert [each.mistake for each in report.comparisons[0].wrong_modules] == mistakes
    assert (report.exit_code, module.seen) == (len(mistakes), [])


@pytest.mark.parametrize("epsilon", [1e-5, 1e-4])
def test_an_untrained_batch_norm_is_not_blamed_with_its_convolution(epsilon):
    module = around(chain(conv=nn.Conv2d(4, 4, 1), norm=nn.BatchNorm2d(4, epsilon), relu=nn.ReLU()))
    model = exported(module)
    assert blamed(compared(model, redrawn(module, "part.conv"))) == ["part.conv"]


def test_a_close_call_that_the_runtime_tips_is_a_flip_and_not_the_exports_fault():
    module = chain(part=Function(lambda x: x.sigmoid().flatten().argmax()))
    scores = torch.zeros(1, 3, 8, 8)
    scores[0, 0, 0, :2] = torch.tensor([1.0000005, 1.0])

    def tipped(value, _):
        return value + 1.2e-7 * (scores == 1) - 6e-8 * (scores > 1)

    report = compared(exported(module), module, scores, provider=Scripted(changes={"/part/Sigmoid_output_0": tipped}))
    assert (blamed(report), report.comparisons[0].verdict, report.comparisons[0].not_inspected) == ([], "flip", [])
