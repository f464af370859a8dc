"""Saving over a file changes its content and nothing else, and leaves nothing beside it."""

import os
import signal
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.runtime import archive

X = torch.ones(4)


@pytest.fixture
def scorer(tmp_path):
    """It is saved as `file`, and has other weights since."""
    scorer = poptorch.inferenceModel(nn.Linear(4, 4))
    scorer.compileAndExport(tmp_path / "file", X)
    scorer.model.reset_parameters()
    return scorer


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_permissions_stay(scorer, tmp_path, mode):
    scorer.exportStep(tmp_path)
    for path in tmp_path.iterdir():
        path.chmod(mode)
    scorer.save(tmp_path / "file")
    scorer.exportStep(tmp_path)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {mode}


@pytest.mark.parametrize("link", [os.symlink, os.link], ids=["symbolic", "hard"])
def test_a_link_is_written_through(scorer, tmp_path, link):
    link(tmp_path / "file", tmp_path / "latest")
    scorer.save(tmp_path / "latest")
    assert (tmp_path / "latest").samefile(tmp_path / "file")
    assert_close(poptorch.load(tmp_path / "file")(X), scorer(X))
    assert sorted(os.listdir(tmp_path)) == ["file", "latest"]


def test_a_name_may_take_all_the_bytes_that_the_file_system_allows(scorer, tmp_path):
    scorer.save(path := tmp_path / ("模" * 85))
    assert_close(poptorch.load(path)(X), scorer(X))


def test_a_pipe_stays_a_pipe(scorer, tmp_path):
    pipe, copy = tmp_path / "pipe", tmp_path / "copy"
    os.mkfifo(pipe)
    reader = threading.Thread(target=lambda: copy.write_bytes(pipe.read_bytes()), daemon=True)
    reader.start()
    scorer.save(pipe)
    reader.join()
    assert pipe.is_fifo()
    assert_close(poptorch.load(copy)(X), scorer(X))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_killed_save_leaves_nothing_after_the_next(scorer, tmp_path):
    before = (tmp_path / "file").read_bytes()
    if not (child := os.fork()):
        try:
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
            scorer.save(tmp_path / "file")
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert (len(os.listdir(tmp_path)), (tmp_path / "file").read_bytes()) == (2, before)
    scorer.save(tmp_path / "file")
    assert os.listdir(tmp_path) == ["file"]


def test_a_save_in_progress_is_not_taken_for_a_killed_one(tmp_path):
    with archive.overwriting(tmp_path / "file") as slow:
        slow.write(b"last")
        with archive.overwriting(tmp_path / "file") as quick:
            quick.write(b"first")
    assert (tmp_path / "file").read_bytes() == b"last"
