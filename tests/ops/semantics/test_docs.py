import re
from pathlib import Path

from onnxval.ops import OPERATORS


def test_the_documented_coverage_is_the_table():
    page = (Path(__file__).parents[3] / "docs" / "operators.md").read_text()
    coverage = page.split("## Coverage")[1].split("\n## ")[0]
    rows = [line for line in coverage.splitlines() if line.startswith("|")]
    listed = {name for row in rows for name in re.findall(r"`([\w.]+)`", row)}
    assert listed == {f"{op.domain}.{op.op_type}".lstrip(".") for op in OPERATORS if op.semantics}
