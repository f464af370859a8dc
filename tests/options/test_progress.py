"""A compilation says which step it is in."""

import io
import sys
import threading
import types

import pytest
import torch

import poptorch_like as poptorch
from poptorch_like.options import progress


@pytest.mark.parametrize(("terminal", "wanted"), [(True, True), (True, False), (False, True)])
def test_only_a_terminal_gets_a_progress_bar(monkeypatch, terminal, wanted):
    stream = type("Stream", (io.StringIO,), {"isatty": lambda _: terminal})()
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 600)
    options = poptorch.Options().showCompilationProgressBar(wanted)
    poptorch.inferenceModel(torch.sin, options).compile(torch.ones(2))
    assert ("optimizing" in stream.getvalue()) == (terminal and wanted)


def test_a_log_gets_each_step_of_a_slow_compilation(monkeypatch, tmp_path):
    has_line = threading.Event()
    stream = type("Stream", (io.StringIO,), {"flush": lambda _: has_line.set()})()
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setenv("POPTORCH_FUSION", "always")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with poptorch.registerPreCompileHook(lambda: has_line.wait(60)):
        poptorch.inferenceModel(torch.exp).compile(torch.ones(2))
    assert stream.getvalue().splitlines() == [f"Graph compilation: {x}" for x in progress.STEPS]


def test_standard_error_may_be_any_object_that_writes(monkeypatch):
    monkeypatch.setattr(sys, "stderr", types.SimpleNamespace(write=len, flush=lambda: None))
    assert poptorch.inferenceModel(torch.neg)(torch.ones(1)).item() == -1
