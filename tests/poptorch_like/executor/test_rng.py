"""Executors draw independent numbers, follow torch's generator, and resume exactly."""

import pytest
import torch
from torch import nn

import poptorch_like as poptorch


def dropout(options=None):
    return poptorch.inferenceModel(nn.Dropout(), options)


def draws(executor, count=2):
    return [tuple(executor(torch.ones(64)).tolist()) for _ in range(count)]


def test_executors_and_calls_are_independent():
    first, second = dropout(), dropout()
    found = draws(first) + draws(second) + draws(dropout()) + draws(first)
    assert len(set(found)) == len(found)


def test_executors_are_independent_if_their_states_are_read_first():
    executors = [dropout(), dropout()]
    for executor in executors:
        executor.compile(torch.ones(64))
    assert executors[0].rng_state != executors[1].rng_state
    assert draws(executors[0]) != draws(executors[1])


@pytest.mark.parametrize("device_copies", "01")
@pytest.mark.parametrize("drawn_first", [0, 5000])
def test_the_same_seed_repeats_the_draws(drawn_first, device_copies, monkeypatch):
    monkeypatch.setenv("POPTORCH_FORCE_SHADOWS", device_copies)
    first, second, found = dropout(), dropout(), []
    for seed in (5, 5, 6, 5):
        torch.manual_seed(seed)
        torch.rand(drawn_first)
        found.append(draws(first) + draws(second))
    assert found[0] == found[1] == found[3]
    assert len({*found[0], *found[2]}) == 8


def test_a_seed_gives_a_used_executor_the_draws_of_a_new_one():
    torch.manual_seed(5)
    torch.rand(3)
    used, found = dropout(), []
    draws(used)
    for executor in (used, dropout()):
        torch.manual_seed(5)
        found.append(draws(executor))
    assert found[0] == found[1]


def test_restoring_torchs_generator_repeats_the_draws():
    executor = dropout()
    draws(executor)
    with torch.random.fork_rng(devices=[]):
        expected = draws(executor)
    assert draws(executor) == expected


def test_only_a_call_that_draws_moves_torchs_generator():
    executor, before = poptorch.inferenceModel(nn.Dropout().eval()), torch.get_rng_state()
    draws(executor)
    assert len(executor.rng_state) == 2
    assert torch.equal(torch.get_rng_state(), before)


def test_reading_the_state_changes_no_draw():
    found = []
    for reads in (False, True):
        torch.manual_seed(3)
        executor = dropout()
        draws(executor)
        torch.manual_seed(4)
        if reads:
            executor.rng_state = executor.rng_state
        found.append(draws(executor))
    assert found[0] == found[1]


@pytest.mark.parametrize("with_torchs_state", [False, True])
def test_a_state_resumes_under_another_seed(with_torchs_state, tmp_path):
    executor = dropout()
    draws(executor)
    executor.save(tmp_path / "file")
    state, torchs, expected = executor.rng_state, torch.get_rng_state(), draws(executor, 3)
    torch.manual_seed(77)
    executor.rng_state = state
    loaded = poptorch.load(tmp_path / "file")
    if with_torchs_state:
        torch.set_rng_state(torchs)
    assert draws(executor, 3) == draws(loaded, 3) == expected


def test_random_seed_alone_decides_the_draws():
    first, second = (dropout(poptorch.Options().randomSeed(1)) for _ in range(2))
    expected = draws(first, 4)
    found = draws(second)
    torch.manual_seed(9)
    assert found + draws(second) == expected
