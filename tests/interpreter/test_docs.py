import re
from pathlib import Path

from onnxval.interpreter.table import OPERATORS


def test_the_documented_coverage_is_the_table():
    page = (Path(__file__).parents[2] / "docs" / "operators.md").read_text()
    coverage = page.split("## Coverage")[1].split("\n## ")[0]
    rows = [line for line in coverage.splitlines() if line.startswith("|")]
    listed = {name for row in rows for name in re.findall(r"`([\w.]+)`", row)}
    assert listed == {f"{entry.domain}.{entry.op_type}".lstrip(".") for entry in OPERATORS}
