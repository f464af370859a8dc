"""Long runs, interruptions, threads and bad input."""

import contextlib
import copy
import gc
import multiprocessing
import random
import re
import signal
import sys
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.executor import traces
from tests.oracle import Loss

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and sets timers")


def classifier():
    net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Linear(16, 3))
    return Loss(net, nn.functional.cross_entropy)


def wrapped(model, iterations=1):
    optimizer = poptorch.optim.Adam(model.parameters())
    options = poptorch.Options().deviceIterations(iterations).randomSeed(0)
    return poptorch.trainingModel(model, options, optimizer), optimizer


def batch(rows):
    return torch.randn(rows, 8), torch.randint(3, (rows,))


def footprint():
    """Resident MiB, and threads."""
    gc.collect()
    status = Path("/proc/self/status").read_text()
    kib, threads = (int(re.search(rf"{key}:\s+(\d+)", status)[1]) for key in ("VmRSS", "Threads"))
    return kib / 1024, threads


def assert_flat(work, rounds):
    for _ in range(rounds // 10):
        work()
    memory, threads = footprint()
    for _ in range(rounds):
        work()
    later_memory, later_threads = footprint()
    assert later_memory < memory + 8
    assert later_threads <= threads


@on_linux
@pytest.mark.slow
def test_memory_and_threads_are_flat_over_100000_steps():
    trainer, data = wrapped(classifier())[0], batch(4)
    assert_flat(lambda: trainer(*data), 100_000)


@on_linux
@pytest.mark.slow
def test_memory_and_threads_are_flat_over_200_executors():
    # A new process has the collector's own settings, and no heap that other tests have left.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        fresh.submit(assert_flat, train_a_new_executor, 200).result()


def train_a_new_executor():
    wrapped(classifier())[0](*batch(4))


@pytest.mark.parametrize("trains", [True, False], ids=["training", "inference"])
def test_a_dropped_executor_frees_the_weights_without_a_collection(trains, memory):
    model = classifier()
    executor = wrapped(model)[0] if trains else poptorch.inferenceModel(model.eval())
    for rows in (4, 4, 4, 5, 6):
        executor(*batch(rows))
    storages = [weakref.ref(weight.untyped_storage()) for weight in model.parameters()]
    gc.disable()
    try:
        del model, executor
        assert [storage() for storage in storages] == [None] * 6
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:The model keeps recompiling")
def test_the_executables_kept_are_bounded(monkeypatch):
    monkeypatch.setattr(traces, "MAX_ENTRIES", 8)
    monkeypatch.setattr(traces, "MAX_ATTACHED", 3)
    scaler = poptorch.inferenceModel(lambda x: x * int(x.shape[0]))
    for size in range(1, 12):
        assert scaler(torch.ones(size)).sum() == size**2
    assert "of 8 kept" in scaler.summary()
    entries = list(scaler._traces.entries)
    assert sum(entry.runner is not None for entry in entries) == 3
    assert scaler(torch.ones(5)).sum() == 25
    assert {*map(id, scaler._traces.entries)} == {*map(id, entries)}


@on_linux
def test_an_interrupt_at_any_moment_leaves_a_whole_update():
    model, (x, labels) = classifier(), batch(4)
    reference, reference_optimizer = wrapped(twin := copy.deepcopy(model))
    trainer, optimizer = wrapped(model, iterations=5)
    data, rng = (x.repeat(5, 1), labels.repeat(5)), random.Random(0)
    trainer(*data)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(200):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-3))
                while True:
                    trainer(*data)
    finally:
        signal.signal(signal.SIGALRM, before)
    for _ in range(int(model.net[1].num_batches_tracked)):
        reference(x, labels)
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    states = (each.state_dict()["state"] for each in (optimizer, reference_optimizer))
    assert_close(*states, rtol=0, atol=0)


def test_threads_may_share_an_inference_executor():
    net = classifier().net.eval()
    scorer, inputs = poptorch.inferenceModel(net), [batch(2 + i % 2)[0] for i in range(200)]
    expected = [net(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(scorer, inputs)), expected)
