"""A call that is traced or run again for a size that depends on data still acts only once."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.twins import Holder, follows_eager


@pytest.fixture(autouse=True)
def _unfused(monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", "never")


def first(count):
    return torch.arange(7) < count


def smoothed(m, x, mask):
    """Only lowering finds that the convolution needs the count as a number."""
    rows = x[mask]
    m.calls += 1
    if len(rows) > 4:
        m.long_calls += 1
    return functional.conv1d(rows[None, None], torch.ones(1, 1, 2)).sum() * m.calls


@pytest.mark.parametrize("iterations", [1, 2])
def test_a_count_that_lowering_fixes_leaves_python_state_as_in_eager(iterations):
    model, x = Holder(smoothed, calls=0, long_calls=0), torch.randn(7)
    twin = copy.deepcopy(model)
    scorer = poptorch.inferenceModel(model, poptorch.Options().deviceIterations(iterations))
    for mask in map(first, (4, 5)):
        expected = torch.stack([twin(x, mask) for _ in range(iterations)]).squeeze()
        assert_close(scorer(x.repeat(iterations), mask.repeat(iterations)), expected)
        assert (model.calls, model.long_calls) == (twin.calls, twin.long_calls)


def test_a_call_that_runs_again_assigns_and_writes_once():
    def forward(m, x, mask):
        m.total.add_(1)
        m.state = m.state + x.mul_(2)
        return sum(x[mask], x[0])

    def make():
        return Holder(forward, total=torch.zeros(()), state=torch.zeros(7))

    follows_eager(make, *[lambda _, n=n: (torch.ones(7), first(n)) for n in (4, 2, 3, 4)])


def test_a_call_that_runs_again_trains_through_its_arguments():
    def forward(m, codes, mask):
        return sum((row.square().sum() for row in codes[mask]), m.codes.mean())

    def make():
        return Holder(forward, codes=nn.Parameter(torch.linspace(-1, 1, 7)))

    calls = [lambda m, n=n: (m.codes.tanh(), first(n)) for n in (4, 2, 4)]
    follows_eager(make, *calls, training=True)


@pytest.mark.parametrize("iterations", [1, 2])
def test_a_call_that_runs_again_reuses_the_results_of_a_host_function(iterations):
    waiting = []
    take = poptorch.CPU(lambda x: waiting.pop() if x.any() else first(0), "take")

    def forward(x):
        rows = x[take(x)]
        return rows.sum() if len(rows) > 4 else -rows.sum()

    scorer = poptorch.inferenceModel(forward, poptorch.Options().deviceIterations(iterations))
    for length in (6, 2, 5, 3):
        waiting += [first(length)] * iterations
        expected = length if length > 4 else -length
        assert scorer(torch.ones(7 * iterations)).flatten().tolist() == [expected] * iterations
        assert not waiting


class Repeats(nn.Module):
    def forward(self, x, repeats):
        return x.repeat_interleave(repeats)


def test_a_loaded_executable_compiles_again_when_it_needs_more_room(tmp_path):
    x, repeats = torch.randn(3), torch.tensor([1, 0, 2])
    poptorch.inferenceModel(Repeats()).compileAndExport(tmp_path / "file", x, repeats)
    loaded = poptorch.load(tmp_path / "file", trusted=True)
    for factor in (1, 40, 2):
        assert_close(loaded(x, repeats * factor), x.repeat_interleave(repeats * factor))


def test_an_export_has_room_for_its_own_example(tmp_path):
    x, repeats = torch.randn(3), torch.tensor([40, 0, 2])
    poptorch.inferenceModel(Repeats()).compileAndExport(tmp_path / "file", x, repeats)
    loaded = poptorch.load(tmp_path / "file", trusted=True)
    assert_close(loaded(x, repeats), x.repeat_interleave(repeats))
    assert f"Loaded from {tmp_path / 'file'}\n" in loaded.summary()
