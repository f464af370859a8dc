"""`python -m poptorch_like run`, and the aliases that it installs."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import poptorch_like as poptorch
from poptorch_like.cli import main

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[3]
PROGRAM = """
import logging, multiprocessing, os, subprocess, sys, threading
os.environ["POPTORCH_LOG_LEVEL"] = "ERR"
import apex.part, neighbour, popart, poptorch, poptorch.optim, poptorch_core, torch
from poptorch.ops import identity_loss
from poptorch.options import ConfigFileError

def child():
    print("spawned", poptorch.__name__, flush=True)

def stuck():
    yield torch.ones(1)
    threading.Event().wait()

if __name__ == "__main__":
    import poptorch_like
    assert poptorch is poptorch_like and sys.modules["poptorch.optim"] is poptorch_like.optim
    assert logging.getLogger("poptorch::python").level == logging.ERROR
    assert poptorch_core.Error is poptorch.Error
    print(sys.argv[1:], int(popart.RecomputationType.Pipeline), apex.part.WHO, flush=True)
    channel = poptorch.profiling.Channel("mine")
    with channel.tracepoint("children"):
        process = multiprocessing.get_context("spawn").Process(target=child)
        process.start()
        process.join()
        code = "import poptorch.enums as e, apex.part; print(e.__name__, apex.part.WHO)"
        subprocess.run([sys.executable, "-c", code], check=True)
    assert channel.instrument(neighbour, "double").double(2) == 4
    batches = iter(poptorch.AsynchronousDataAccessor(stuck()))
    poptorch.identity_loss(1, "sum")
"""


def test_a_program_runs_unchanged_with_its_children_and_exits(tmp_path):
    for name, text in {
        "app/train.py": PROGRAM,
        "app/neighbour.py": "def double(x): return 2 * x",
        "app/poptorch/notes.txt": "A folder is not a package.",
        "site/apex/__init__.py": "",
        "site/apex/part.py": "WHO = 'installed'",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, (ROOT, tmp_path / "site"))),
        "PVTI_OPTIONS": '{"enable": "true", "directory": "traces"}',
    }
    done = subprocess.run(
        [sys.executable, "-m", "poptorch_like", "run", "app/train.py", "-m", "--help"],
        cwd=tmp_path,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.stdout.splitlines() == [
        "['-m', '--help'] 3 installed",
        "spawned poptorch_like",
        "poptorch_like.enums installed",
    ], done.stderr
    assert done.returncode == 1
    assert "train.py" in done.stderr.splitlines()[1]
    assert "identity_loss needs a torch.Tensor" in done.stderr
    (trace,) = (tmp_path / "traces").iterdir()
    events = json.loads(trace.read_text())["traceEvents"]
    assert [event["name"] for event in events] == ["mine.children", "mine.double"]


def test_importing_the_package_shadows_nothing():
    assert importlib.util.find_spec("popart") is None


def test_a_missing_script_is_named(capsys):
    with pytest.raises(SystemExit):
        main(["run", "nowhere.py"])
    assert "no file 'nowhere.py'" in capsys.readouterr().err


def test_the_submodules_import_and_the_exception_hook_is_not_ours():
    for name in ("optim", "options", "enums", "ops", "profiling", "autocasting", "testing"):
        assert importlib.import_module(f"poptorch_like.{name}") is getattr(poptorch, name)
    assert poptorch.options.ConfigFileError is poptorch.ConfigFileError
    assert not sys.excepthook.__module__.startswith("poptorch")
