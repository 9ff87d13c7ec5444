"""The page's gallery, JUnit and Markdown."""

import dataclasses
import html
import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from grid_detector import compare, save_images, scenes
from markdown_it import MarkdownIt

from onnxval.views import html as page
from onnxval.views import junit, markdown, progress

MARKUP = "<img src=x onerror=alert(1)> **b** _i_ `c` | [a](x) @team \x1b.png"
# Runs in the page after its own script, and leaves what it saw in the title.
CLICKS = """
const seen = [], find = (selector) => document.querySelector(`.gallery ${selector}`);
const count = (selector) => document.querySelectorAll(`.gallery ${selector}`).length;
seen.push(count(".card"), find(".pager span").textContent, find(".card code").textContent);
find(".card").click();
seen.push(find("dialog").open, find("dialog .box.lost").getAttribute("x"), count("dialog image"));
seen.push(count("dialog .unchanged.box"), find("dialog .change .description").textContent);
document.dispatchEvent(new KeyboardEvent("keydown", { key: "ArrowRight" }));
seen.push(find("dialog h2").textContent);
find(".close").click();
find(".next").click();
seen.push(find("dialog").open, find(".pager span").textContent);
find("input").value = "4999";
find("input").dispatchEvent(new Event("input"));
seen.push(count(".card"), document.images.length);
document.title = JSON.stringify(seen);
"""


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = save_images(tmp_path_factory.mktemp("views") / "in", scenes(4, close=(3,)))
    (folder / "3.png").rename(folder / MARKUP)
    return folder


@pytest.mark.parametrize(
    "options", [{}, {"max_changed": 0.5}, {"max_changed": 0.1}, {"max_changed": 1, "strict": True}]
)
def test_junit_fails_exactly_when_the_command_does(images, tmp_path, options):
    report = compare(images, junit=tmp_path / "r.xml", **options)
    root = ElementTree.parse(tmp_path / "r.xml").getroot()
    failures, errors = (len(root.findall(f".//{tag}")) for tag in ("failure", "error"))
    assert (bool(failures), bool(errors)) == (report.exit_code == 1, report.exit_code > 1)
    assert (root.get("failures"), root.get("tests")) == (str(failures), str(2 + bool(options)))


def test_names_stay_text_in_junit_and_markdown(images):
    report, name = compare(images, max_changed=0.5), MARKUP.replace("\x1b", r"\x1b")
    assert name in "".join(ElementTree.fromstring(junit.render(report).encode()).itertext())
    rendered = MarkdownIt().enable("table").render(markdown.render(report))
    assert "PASS (FLIP)" in rendered and "@team" not in rendered
    assert f"<td>{name}</td>" in html.unescape(rendered).replace("\u200b", "") and "<img" not in rendered


def test_pictures_go_to_the_page_only(images, tmp_path):
    compare(images, html=tmp_path / "r.html", json=tmp_path / "r.json")
    (found,) = json.loads((tmp_path / "r.json").read_text())["comparisons"]
    assert found["picture"] is found["changed_samples"][0]["picture"] is None
    source = (tmp_path / "r.html").read_text("utf-8")
    places = [source.index(f">{title}") for title in ("The whole set", "How near the cut", "Changed samples", "Nodes ")]
    assert places == sorted(places) and '"picture":"/9j/' in source


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_gallery_works_in_a_browser_with_5000_samples(images, tmp_path):
    report = compare(images, picture=True)
    changed = report.comparisons[0].changed_samples
    changed += [dataclasses.replace(changed[0], name=f"{index}.png", picture=None) for index in range(1, 5000)]
    source = re.sub(r"<meta http-equiv.*?>", "", page.render(report))
    (tmp_path / "page.html").write_text(source.replace("</body>", f"<script>{CLICKS}</script></body>"), "utf-8")
    offline = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = ["--headless", "--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += [f"--disable-{name}" for name in offline] + ["--no-sandbox"] * (os.geteuid() == 0)
    command = ["chromium", *flags, f"--user-data-dir={tmp_path}/profile", "--dump-dom", tmp_path / "page.html"]
    document = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search(r"<title>(.*?)</title>", document)[1]))
    assert seen[:7] == [24, "1 to 24 of 5000", MARKUP.replace("\x1b", r"\x1b"), True, "32", 1, 2]
    assert seen[7].startswith("Decided by cut (Greater)") and seen[7].endswith("a close call")
    assert seen[8:] == ["1.png2 of 5000", False, "25 to 48 of 5000", 1, source.count("<img ")]


def test_a_log_gets_a_line_of_progress_now_and_then(monkeypatch, capsys):
    now = [0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    with progress.progress_bar() as update:
        for now[0] in range(21):
            update("running samples", now[0], 100)
    assert capsys.readouterr().err == "onnxval: running samples: 15 of 100, about 0:01:25 left\n"
