"""Runs every example, but those that have a test of their own elsewhere."""

import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
OTHER_TESTS = "".join(
    path.read_text("utf-8") for path in ROOT.glob("tests/**/test_*.py") if path != Path(__file__)
)
EXAMPLES = sorted(
    path.name for path in ROOT.glob("examples/*.py") if f'"{path.name}"' not in OTHER_TESTS
)
SMALL_SIZES = {}
"""The arguments that make an example quick, where its defaults are not."""
LEARNERS = {"config_file.py", "custom_op.py"}
LAST_WORDS = {"control_flow.py": "From 0: 1 2 3\nFrom 1: 2 3 4\nFrom 2: 0 0 0\n"}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, *SMALL_SIZES.get(name, "").split()])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.endswith(LAST_WORDS.get(name, "\n"))
    assert not re.search(r"\bnan\b", printed)
    if name in LEARNERS:
        first, *_, last = map(float, re.findall(r"loss ([\d.]+)", printed))
        assert last < first / 10
