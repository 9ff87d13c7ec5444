import pytest

from onnxval.errors import InputError
from onnxval.load.folders import with_neighbours
from onnxval.load.user_code import load_function


def test_function_imports_its_neighbour_and_sees_edits(tmp_path):
    (tmp_path / "neighbour_of_user_code.py").write_text("BASE = 10")
    for number in (1, 2):
        (tmp_path / "a b.py").write_text(f"from neighbour_of_user_code import BASE\ndef f(): return BASE + {number}")
        assert load_function(f"{tmp_path}/a b.py:f")() == 10 + number
    assert load_function(tmp_path / "a b.py", default="f")() == 12


@pytest.mark.parametrize(
    ("source", "message"),
    [("x = 1\n1 / 0", "line 2: ZeroDivisionError"), ("\n\ndef (", "line 3: SyntaxError"), ("f = 1", "no function")],
)
def test_failures_name_the_line(tmp_path, source, message):
    (tmp_path / "code.py").write_text(source)
    with pytest.raises(InputError, match=message):
        load_function(f"{tmp_path}/code.py:f")


def test_a_files_neighbours_include_packages_and_what_those_import(tmp_path):
    sources = {
        "mine.py": "import numpy, kit.tiles\nfrom kit import masks",
        "kit/__init__.py": "",
        "kit/tiles.py": "from .sizes import BLOCK",
        "kit/masks.py": "from . import edges",
        "kit/sizes.py": "BLOCK = 4",
        "kit/edges.py": "",
    }
    (tmp_path / "kit").mkdir()
    for name, text in (sources | {"kit/unused.py": "", "sizes.py": ""}).items():
        (tmp_path / name).write_text(text)
    assert sorted(with_neighbours(tmp_path / "mine.py")) == sorted(tmp_path / name for name in sources)
