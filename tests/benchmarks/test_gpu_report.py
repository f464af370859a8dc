"""The report for a GPU keeps to its time, and survives whatever its parts do."""

import fcntl
from pathlib import Path

import pytest

from benchmarks import gpu_report
from benchmarks.gpu_report import Part, Stage

HOLDS_A_LOCK_IN_A_CHILD = """
import fcntl, os, sys, time
fcntl.flock(lock := open(sys.argv[1], "w"), fcntl.LOCK_EX)
os.fork()
print("about to hang")
time.sleep(600)
"""


def python(title, code, *arguments):
    return Part(title, ["-S", "-c", code, *arguments])


def test_each_part_is_reported_whatever_the_others_do(tmp_path, monkeypatch):
    lock, report = tmp_path / "lock", tmp_path / "report.md"
    stages = [
        Stage([python("crashes", "import os; os.abort()"), python("fails", "1 / 0")], 0.4),
        Stage([python("hangs", HOLDS_A_LOCK_IN_A_CHILD, str(lock))], 0.05),
        Stage([python("passes", "print(6 * 7)")], 0.4),
    ]
    monkeypatch.setattr(gpu_report, "stages_for", lambda *_: stages)
    assert gpu_report.main(["--seconds", "60", "--out", str(report)]) == 1
    text = report.read_text()
    for expected in (
        *("| crashes | crashed", "| fails | failed", "| hangs | stopped", "| passes | passed"),
        *("ZeroDivisionError", "about to hang", "\n42\n"),
    ):
        assert expected in text
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # It would wait for a child that had been left running.


def test_no_part_starts_after_the_deadline(tmp_path):
    stages = [Stage([python(name, "import time; time.sleep(600)")], 1) for name in "ab"]
    first, second = gpu_report.run_stages(stages, 0.5, tmp_path)
    assert (first.status, second.status) == ("stopped at its time limit", gpu_report.NOT_STARTED)


def test_the_numeric_suite_names_files_that_exist(tmp_path):
    _, tests, *_ = gpu_report.stages_for("cuda", tmp_path)
    assert all(Path(part.arguments[-1].partition("::")[0]).is_file() for part in tests.parts)


@pytest.mark.slow
def test_a_rehearsal_on_the_cpu(tmp_path):
    gpu_report.main(["--device", "cpu", "--seconds", "200", "--out", str(tmp_path / "report.md")])
    text = (tmp_path / "report.md").read_text()
    assert "| Doctor | passed" in text
    assert "| Speed: mlp-tiny | passed" in text
    assert "| failed" not in text
    assert "| crashed" not in text
