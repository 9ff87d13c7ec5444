import base64
import hashlib
import json
import math
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest

from onnxval import report as r
from onnxval.load.images import picture
from onnxval.views.html import render
from onnxval.views.page.chart import error_chart
from onnxval.views.page.wording import distinct

MARKUP = """</script><img src=x onerror="alert(1)">{{ 7 * 7 }}'<!--"""


class Page(HTMLParser):
    def __init__(self, *comparisons, model="model.onnx"):
        super().__init__()
        self.tags, self.texts = [], []
        self.source = render(r.Report(model, model, list(comparisons), {model: {model: model}}, [model]))
        self.feed(self.source)
        self.text = " ".join(" ".join(self.texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.lasttag not in ("script", "style"):
            self.texts.append(data)

    def rows(self):
        return json.loads(re.search(r'application/json">(.*?)</script>', self.source)[1])


def node(name, status="rounding", used=0.1, relative=1e-6):
    difference = r.Difference(name, 4, 1, 0.5, relative, worst_index=[1], expected=1.0, actual=1.5)
    return r.NodeReport(name, name, name, status, own=r.OwnError(name, difference, 1e-6, used), accumulated=difference)


def full(name="nms"):
    kept, lost = r.Detection((1, 2, 11, 22), 0.9), r.Detection((20, 5, 30, 25), 0.50003, 1)
    flip = r.Flip(name, "score", 0.5, 0.50003, 0.49991, name, [3], 1510, description=name, changed_results=True)
    change = r.Change("dropped", lost, None, None, name, flip, True, [name])
    return r.Comparison(
        name,
        name,
        "flip",
        summary=f"1 of 2 detections dropped at {name}",
        first_difference=name,
        first_divergent=r.Divergence(name, name, [name, name], name, "flip", [name], description=name),
        faults=[name, name],
        flips=[flip],
        near_flips=[flip],
        detections=r.DetectionReport(name, name, 1, 1, changes=[change], reference=[kept, lost], candidate=[kept]),
        outputs=[r.Difference(name, mismatch=name), r.Difference(name, nan_mismatches=2)],
        nodes=[node(name, "flip")],
        origin=f"TF32 in 39 nodes, first {name}",
        cure=r.Cure(name, name, name),
        failure=r.Failure(name, name, name, name),
        samples=r.Samples(200, [name], 0.005, [name], name),
        not_inspected=[name] * 9,
        notes=[name],
        heat_map=r.HeatMap(name, [1, 8, 8], [[0, 0.25], [math.nan, math.inf]]),
        picture=picture({"x": np.zeros((1, 3, 32, 48), np.float32)}),
    )


def test_worst_verdict_leads_and_is_explained():
    page = Page(r.Comparison("cpu", "triton", "rounding"), full())
    facts = ["1 of 2 detections dropped", "not confirmed", "TF32 in 39 nodes", "1 of 200 changed (0.5%)"]
    facts += ["score 0.50003", "1510 ULPs"]
    places = [page.text.index(fact) for fact in [*facts, "Own error", "NaN or infinite", "Every judged node"]]
    assert places == sorted(places)
    assert "cpu vs the second model on triton" in page.text


def test_boxes_lie_on_the_picture():
    tags = Page(full()).tags
    boxes = {(a["class"], *(float(a[key]) for key in ("x", "y", "width", "height"))) for t, a in tags if t == "rect"}
    assert {("box candidate", 1, 2, 10, 20), ("box reference changed", 20, 5, 10, 20)} <= boxes
    assert not any(box[0] == "box candidate changed" for box in boxes)
    assert next(a["viewbox"] for t, a in tags if t == "svg") == "0 0 48 32"


def test_names_stay_text():
    marked, plain = Page(full(MARKUP), model=MARKUP), Page(full())
    assert [(tag, list(attributes)) for tag, attributes in marked.tags] == [(t, list(a)) for t, a in plain.tags]
    assert MARKUP in marked.text and marked.rows()[0][0] == MARKUP


def test_control_characters_are_spelled_out():
    page = Page(full("a\x1b\u202e\udc80é"))
    assert r"a\x1b\u202e\udc80é" in page.text and page.rows()[0][0] == r"a\x1b\u202e\udc80é"
    assert "\u202e" not in page.source.encode().decode()


def test_page_is_self_contained_and_may_run_its_script():
    page = Page(full())
    links = [attributes[key] for _, attributes in page.tags for key in ("src", "href") if key in attributes]
    assert links and all(link.startswith(("data:image/png", "#")) for link in links)
    script = re.search(r"<script>(.*)</script>", page.source, re.DOTALL)[1]
    assert f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'" in page.source


def test_markup_does_not_grow_with_the_nodes():
    small, large = (
        Page(r.Comparison("a", "b", "rounding", nodes=[node(f"n{index}") for index in range(count)]))
        for count in (100, 10_000)
    )
    assert len(large.tags) == len(small.tags) and len(large.rows()) == 10_000


@pytest.mark.parametrize("wrong", [1.5, 1e30, math.inf, math.nan])
def test_only_faults_lie_above_the_allowance(wrong):
    nodes = [node("a", "identical", 0), node("b", "rounding", 0.5), node("c", "fault", wrong)]
    panel = error_chart(r.Comparison("a", "b", "fault", nodes=nodes)).own
    heights = {status: float(re.fullmatch(r"M\S+ (\S+)h0", path)[1]) for status, path in panel.dots.items()}
    assert heights["fault"] < panel.limit < heights["rounding"] < heights["identical"]


def test_close_values_get_enough_digits():
    assert distinct(0.25, 0.250001, 0.25, None) == ["0.25", "0.250001", "0.25", ""]
    assert distinct(223.0, 223.00002) == ["223", "223.00002"]
    assert distinct(20000.0, 20000.002, math.nan) == ["20000", "20000.002", "nan"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_browser_draws_the_table(tmp_path):
    comparison = full(MARKUP)
    comparison.nodes += [node(f"n{index}") for index in range(99)]
    (tmp_path / "page.html").write_text(Page(comparison).source, encoding="utf-8")
    offline = ["quic", "background-networking", "component-update", "sync"]
    flags = ["--headless", "--disable-gpu", "--no-first-run", *(f"--disable-{name}" for name in offline)]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags, f"--user-data-dir={tmp_path}/profile", "--dump-dom", tmp_path / "page.html"]
    document = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
    assert "1 to 25 of 100" in document
    assert '<button class="name">&lt;/script&gt;&lt;img src=x' in document
