"""The manual's commands and code: the tutorial and "Extending" run, and every other command parses."""

import re
import runpy
import shlex
from pathlib import Path

import click
import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from click.testing import CliRunner

import onnxval
from onnxval.cli import main
from onnxval.ops import Table
from onnxval.runtimes import parse_providers
from onnxval.testing import assert_conforms

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(text):
    """The language and text of each block, with continued commands joined."""
    return [(kind, re.sub(r"\\?\n +(?=--)|\\\n", " ", body)) for kind, body in BLOCK.findall(text)]


def save_files(page, folder):
    """A block of Python that begins with a file's name is that file."""
    for _, body in BLOCK.findall((ROOT / "docs" / page).read_text()):
        if named := re.match(r"# (\w+\.py)\n", body):
            (folder / named[1]).write_text(body)


def findings(output):
    """The sides and the verdict, and the nodes that are named. The figures depend on the processor."""
    return output.split("   ")[:2], re.findall(r"^  (?:wrong|also wrong|kept) +\S+", output, re.MULTILINE)


def test_the_tutorial_runs_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_files("tutorial.md", tmp_path)
    shown = []
    for kind, body in blocks((ROOT / "docs/tutorial.md").read_text()):
        if kind == "sh" and body.startswith("python"):
            runpy.run_path(body.split()[1])
        elif kind == "sh":
            result = CliRunner().invoke(main, shlex.split(body, comments=True)[1:])
            assert result.exit_code == ("# exits with 1" in body), result.output
            assert max(map(len, result.stdout.splitlines())) < 200
        elif kind == "text":
            assert findings(result.stdout) == findings(body), result.output
            shown.append(result.stdout)
    _, _, repaired, checked = shown
    assert "changed its attribute beta from 2 to 1" in repaired
    assert "34 of 34 detections survive" in checked


def commands(page):
    """Each command's arguments, and whether it is whole: a sentence may name only a part of one."""
    text = page.read_text()
    for _, body in blocks(text):
        for line in re.findall(r"^ *(?:\$ |run +)?onnxval (.*)", body, re.MULTILINE):
            yield shlex.split(line, comments=True), True
    for span in re.findall(r"`onnxval ([a-z][^`]*)`", BLOCK.sub("", text)):
        yield shlex.split(span), ".onnx" in span


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_command_parses(page):
    for (name, *arguments), is_whole in commands(page):
        command = main.get_command(click.Context(main), name)
        assert command is not None, name
        if is_whole:
            providers = command.make_context(name, arguments).params.get("providers")
            if providers and not re.search("recorded:|python=|opencv", providers):  # Those need files or a plug-in.
                parse_providers(providers)
        else:
            known = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
            assert {each for each in arguments if each.startswith("--")} <= known | {"--help"}


def test_the_readme_links_to_pages_that_exist():
    links = re.findall(r"\]\(([^)#]+)", (ROOT / "README.md").read_text())
    assert links and [link for link in links if not (ROOT / link).exists()] == []


@pytest.fixture
def extension(tmp_path):
    save_files("extending.md", tmp_path)
    return lambda name: runpy.run_path(str(tmp_path / name))


def test_the_added_operator_computes(extension):
    node = ir.node("Scaler", [ir.val("x")], {"offset": [1.0, 2.0], "scale": [2.0, 0.5]}, domain="ai.onnx.ml", version=1)
    (found,) = Table(extension("scaler.py")["OPS"]).evaluate(node, [torch.tensor([[2.0, 0], [0, 4]])])
    assert found.tolist() == [[2, -1], [-2, 1]]


def test_the_added_runtime_conforms(extension):
    assert_conforms(extension("opencv_runtime.py")["OpenCv"])


def test_the_added_format_shows_a_lost_box(extension, tmp_path):
    def model(gain):
        return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
            g (float[1, 2, 6] x) => (float[1, 2, 6] head) <float[6] gain = {{{gain}, 1, 1, 1, 1, 1}}> {{
                head = Mul(x, gain)
            }}""")

    rows = {"x": np.array([[[0.9, 0, 10, 10, 20, 20], [0.6, 1, 50, 60, 30, 20]]], np.float32)}
    options = {"detections": f"{tmp_path}/decode.py:read", "score_threshold": 0.5, "explain": False}
    (found,) = onnxval.compare(model(1), "cpu", rows, against=model(0.7), **options).comparisons
    assert [(each.kind, each.reference.box) for each in found.detections.changes] == [("dropped", (50, 60, 80, 80))]
