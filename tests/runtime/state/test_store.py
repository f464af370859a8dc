import subprocess
import sys
import weakref

import torch

import poptorch_like as poptorch
from poptorch_like import _writes
from poptorch_like.runtime.state import store
from tests.twins import Holder

CPU = torch.device("cpu")


def test_a_contiguous_tensor_is_its_own_device_buffer_until_it_moves(monkeypatch):
    monkeypatch.delenv("POPTORCH_FORCE_SHADOWS", raising=False)
    host = torch.ones(3)
    first = store.device_buffer(host, CPU)
    assert first.tensor.data_ptr() == host.data_ptr()
    assert store.device_buffer(host, CPU) is first
    host.data = torch.zeros(3)
    assert store.device_buffer(host, CPU).tensor.data_ptr() == host.data_ptr()


def test_a_device_copy_is_uploaded_only_after_a_write_of_the_hosts():
    host = torch.ones(2, 3).t()
    device_buffer = store.device_buffer(host, CPU)
    device_buffer.upload_if_changed()
    device_buffer.tensor.mul_(2)
    device_buffer.upload_if_changed()
    device_buffer.download()
    assert device_buffer.tensor.is_contiguous()
    assert (host == 2).all()
    host.add_(1)
    device_buffer.upload_if_changed()
    assert (device_buffer.tensor == 3).all()


def test_a_buffer_can_be_resized_and_written_between_calls(monkeypatch):
    monkeypatch.setenv("POPTORCH_FORCE_SHADOWS", "1")
    model = Holder(lambda m: m.table.sum(), table=torch.ones(2))
    scorer = poptorch.inferenceModel(model)
    assert scorer() == 2
    model.table.resize_(5).fill_(3)
    assert scorer() == 15


def test_a_weight_keeps_no_mark_after_its_buffer_is_gone():
    host = torch.ones(1 << 15)
    store.device_buffer(host, CPU).write_count()
    assert host.resize_(1 << 16).fill_(2).sum() == 1 << 17


def test_the_store_keeps_nothing_alive():
    host = torch.ones(2, 3).t()
    device_buffer = store.device_buffer(host, CPU)
    alive = weakref.ref(host), weakref.ref(device_buffer)
    del host, device_buffer
    assert [reference() for reference in alive] == [None, None]


def test_a_device_copy_follows_statistics_that_an_eager_call_moved(monkeypatch):
    monkeypatch.setenv("POPTORCH_FORCE_SHADOWS", "1")
    norm, x = torch.nn.BatchNorm1d(8192), torch.randn(4, 8192)
    scorer = poptorch.inferenceModel(norm.eval())
    scorer(x)
    norm.train()(x * 5)
    torch.testing.assert_close(scorer(x), norm.eval()(x))


def test_the_mappings_are_listed_once_for_all_weights_of_a_checkpoint(monkeypatch, tmp_path):
    torch.save({str(i): torch.randn(4) for i in range(3)}, tmp_path / "file")
    weights, listings = torch.load(tmp_path / "file", mmap=True), []
    private_files = _writes._private_files
    monkeypatch.setattr(_writes, "_private_files", lambda: listings.append(1) or private_files())
    store.BoundState(weights, dict.fromkeys(weights, CPU))
    assert listings == [1]


# At exit, Python empties this package's modules before it empties torch's.
OUTLIVES_THE_PACKAGE = """
import gc, torch, poptorch_like
options = poptorch_like.Options().showCompilationProgressBar(False)
torch.kept = poptorch_like.inferenceModel(torch.nn.Linear(2, 2), options)
torch.kept(torch.ones(1, 2))
assert poptorch_like._writes.WriteCounter in map(type, gc.get_objects())
"""


def test_an_executor_that_outlives_the_package_prints_nothing_at_exit():
    command = [sys.executable, "-c", OUTLIVES_THE_PACKAGE]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
