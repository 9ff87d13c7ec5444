import ast
import io
import shlex

from rich.console import Console

from onnxval.report import Change, Comparison, Coverage, Cure, DetectionReport, Divergence, NodeReport, Report
from onnxval.views.terminal import print_report
from onnxval.views.text import describe_coverage


def printed(comparison, **options):
    console = Console(file=io.StringIO(), width=120)
    print_report(Report("m.onnx", comparisons=[comparison]), console, **options)
    return console.file.getvalue()


def faulty(name, count=1):
    names = [name, *(f"n{index}" for index in range(1, count))]
    divergent = Divergence(name, "Conv", [name], "triton", "kernel", confirmed=True, description="it is wrong")
    nodes = [NodeReport(each, "Conv", "triton", "fault") for each in names]
    return Comparison("cpu", "triton", "fault", "wrong", first_divergent=divergent, faults=names, nodes=nodes)


def test_the_answer_comes_first_and_fits_one_screen():
    comparison = faulty("first", count=500)
    comparison.detections = DetectionReport("boxes", "assumed", changes=[Change("dropped", None, None)] * 500)
    comparison.notes = [f"note {index}" for index in range(500)]
    lines = printed(comparison).splitlines()
    assert lines[0].split()[:4] == ["cpu", "vs", "triton", "FAULT"]
    assert "first (Conv) on triton" in lines[1]
    assert len(lines) <= 24


def test_verbose_lists_every_node():
    assert "n499" in printed(faulty("first", count=500), verbose=True).splitlines()[-2]


def test_a_name_stays_text():
    text = printed(faulty("[red]x\x1b[2J\n:smile:"), verbose=True)
    assert "\x1b" not in text
    assert text.count(r"[red]x\x1b[2J\n:smile:") == 2


def test_a_later_fused_region_is_named_as_one():
    comparison = faulty("first")
    region = ["dq", "conv", "q"]
    comparison.nodes += [NodeReport(name, "Conv", "cpu", "fault", region=region) for name in region]
    # Of this region, an experiment has cleared all but one node.
    comparison.nodes += [NodeReport("exact", "Conv", "cpu", "fault", region=["exact", "relu"])]
    comparison.faults = ["first", *region, "exact"]
    assert "also wrong fused (dq, conv, q), exact\n" in printed(comparison)


def test_the_provider_called_reference_keeps_its_blame():
    comparison = faulty("first")
    comparison.candidate = comparison.first_divergent.provider = "reference"
    comparison.detections = DetectionReport("boxes", "assumed")
    comparison.detections.changes = [Change("dropped", None, None, description="0.9 on reference, 0.1 on candidate")]
    text = printed(comparison)
    assert "first (Conv) on reference" in text and "0.9 on cpu, 0.1 on reference" in text


def test_long_code_is_broken_where_it_still_runs():
    names = [f"it's a name, number {index}" for index in range(20)]
    comparison = faulty("first")
    comparison.cure = Cure("cpu", "helps", f"session = load(disabled={names!r})")
    comparison.repair = shlex.join(["onnxval", "repair", *names])
    text = printed(comparison)
    assert max(map(len, text.splitlines())) < 200
    code = text[text.index("session =") : text.index("\n  fix", text.index("session ="))]
    assert ast.dump(ast.parse(code)) == ast.dump(ast.parse(comparison.cure.session_code))
    command = text[text.index("onnxval repair") :].strip()
    assert shlex.split(command.replace("\\\n", "")) == ["onnxval", "repair", *names]


def test_coverage_tells_a_failure_on_one_sample_from_no_judging():
    assert describe_coverage(Coverage(5, 0, 0, 40, 39)) == "the nodes on 39 of 40 samples; on another, judging failed"
    assert describe_coverage(Coverage(5, 0, 0, 1, 1)).startswith("no node")
    assert describe_coverage(Coverage(5, 4, 0, 1, 0)) == "4 of 5 nodes; no sample could be judged in full"
