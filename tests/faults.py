"""Faults that need a process of their own. `test_faults.py` runs each function by its name."""

import contextlib
import copy
import gc
import os
import re
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.oracle import Loss


@contextlib.contextmanager
def room_for(megabytes):
    """Only large blocks run out: native code may abort if it cannot get a small one."""
    blocks = [bytearray(1 << 19) for _ in range(128)]
    del blocks[::2]  # The holes serve the small ones.
    used = int(re.search(r"VmSize:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def large_between_small():
    """An update that runs out of memory at the large layer has written a small one."""
    torch.manual_seed(0)
    model = Loss(nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 4096), nn.Linear(4096, 8)))
    optimizer = poptorch.optim.Adam(model.parameters())
    return poptorch.trainingModel(model, optimizer=optimizer), optimizer


def out_of_memory():
    """With more and more room, the first call fails at each of its allocations in turn."""
    torch.set_num_threads(1)
    data = torch.randn(2, 1024, 8).unbind()  # Enough rows that fused kernels need memory too.
    trainer, optimizer = large_between_small()
    reference, reference_optimizer = large_between_small()
    trainer.compile(*data)
    start, phases = copy.deepcopy(trainer.state_dict()), set()
    for megabytes in range(4, 400, 4):
        if trainer.isAttachedToDevice():
            trainer.detachFromDevice()
        try:
            with room_for(megabytes):
                trainer(*data)
            break
        except poptorch.RecoverableError as error:
            phases.add(re.search(r"while (\w+)", str(error))[1])
            assert_close(trainer.state_dict(), start, rtol=0, atol=0)
    assert phases == {"starting", "running"}
    trainer(*data)
    for _ in range(2):
        reference(*data)
    assert_close(trainer.state_dict(), reference.state_dict(), rtol=0, atol=0)
    states = (each.state_dict()["state"] for each in (optimizer, reference_optimizer))
    assert_close(*states, rtol=0, atol=0)

    # A constant of 64 MB is copied while it is compiled.
    table = torch.rand(1 << 24)
    scorer = poptorch.inferenceModel(lambda x: (x * table).max())
    try:
        with room_for(16):
            scorer(torch.ones(1))
    except poptorch.RecoverableError as error:
        assert "while compiling" in str(error)
    assert not scorer.isCompiled()
    assert scorer(torch.ones(1)) == table.max()


class Rows(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.transform(torch.full([256], index / 8)), torch.zeros(256)


def collecting(row):
    gc.collect()
    return row


def workers():
    torch.set_num_threads(2)  # So that each session has a thread of its own.
    trainer = poptorch.trainingModel(Loss(nn.Linear(256, 256)))
    trainer(torch.zeros(4, 256), torch.zeros(4, 256))

    def train_on(transform, expected, **how):
        options = poptorch.Options()
        how = {"multiprocessing_context": "fork", "num_workers": 1, "timeout": 120} | how
        batches = list(poptorch.DataLoader(options, Rows(transform), 4, **how))
        assert_close([x for x, _ in batches], [*expected(rows).split(4)])
        assert all(trainer(*batch)[1].isfinite() for batch in batches)

    rows, layer = torch.arange(8)[:, None].expand(8, 256) / 8, nn.Linear(256, 256)
    train_on(torch.neg, torch.neg, multiprocessing_context="spawn")
    train_on(torch.neg, torch.neg, mode=poptorch.DataLoaderMode.Async)

    # The worker's collector finds an executor that this process has not yet collected.
    gc.disable()
    cycle = [poptorch.inferenceModel(layer)]
    cycle[0](rows[0])
    cycle.append(cycle)
    del cycle
    time.sleep(0.2)  # Its thread goes to sleep.
    train_on(collecting, torch.clone)
    gc.enable()

    # The worker compiles an executor; then calls one that another thread is in the middle of.
    scorer = poptorch.inferenceModel(layer)
    train_on(scorer, layer)
    scorer(rows[0])
    meeting = threading.Barrier(2)

    def hold():
        with scorer._lock:
            meeting.wait()
            meeting.wait()

    threading.Thread(target=hold, daemon=True).start()
    meeting.wait()
    train_on(scorer, layer)
    meeting.wait()

    # A child that ends as a program does, and so frees all that it has.
    if not (child := os.fork()):
        signal.alarm(120)
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0


if __name__ == "__main__":
    globals()[sys.argv[1]]()
