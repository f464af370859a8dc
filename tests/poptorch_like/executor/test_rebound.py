"""Assigning a buffer in `forward` leaves the tensor that it was before as it is."""

import pytest
import torch
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.twins import Holder, follows_eager


@pytest.fixture(autouse=True, params="01")
def _device_copies(request, monkeypatch):
    monkeypatch.setenv("POPTORCH_FORCE_SHADOWS", request.param)


def carry(m, x):
    m.state = m.state + x
    return m.state * 1


def test_a_state_is_reset_from_a_kept_tensor():
    def reset(m):
        m.state = m.start
        return (torch.ones(2),)

    def make():
        return Holder(carry, state=torch.zeros(2), start=torch.zeros(2))

    follows_eager(make, *[reset, lambda _: (torch.ones(2),)] * 3)


def test_two_buffers_made_from_one_tensor_go_their_own_ways():
    def forward(m, x):
        m.mean, m.square = (m.mean + x) / 2, (m.square + x * x) / 2
        return m.square - m.mean**2

    def make():
        zeros = torch.zeros(2)
        return Holder(forward, mean=zeros, square=zeros)

    follows_eager(make, *[lambda _: (torch.tensor([2.0, 4.0]),)] * 3)


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x[:], torch.Tensor.numpy])
def test_earlier_states_keep_their_values(keep):
    start = torch.zeros(1)
    model, kept = Holder(carry, state=start), [start]
    scorer = poptorch.inferenceModel(model)
    for step in range(1, 9):
        scorer(torch.ones(1))
        if step in (1, 2, 6, 7):
            kept.append(keep(model.state))
        if step == 7:
            scorer.detachFromDevice()
    assert [x.item() for x in (*kept, model.state)] == [0, 1, 2, 6, 7, 8]


def test_a_buffer_that_would_miss_the_writes_to_its_new_tensor_is_refused():
    def forward(m, x):
        result = m.total.add_(x) * m.last
        m.last = m.total
        return result

    scorer = poptorch.inferenceModel(Holder(forward, total=torch.ones(1), last=torch.ones(1)))
    with pytest.raises(poptorch.Error, match="assigns total to the buffer last"):
        scorer(torch.ones(1))


def test_a_state_that_nobody_keeps_is_not_cloned_again():
    model = Holder(carry, state=torch.zeros(1))
    scorer, seen = poptorch.inferenceModel(model), []
    for _ in range(6):
        scorer(torch.ones(1))
        seen.append(id(model.state))
    assert len(set(seen[2:])) == 1


def test_replicas_keep_their_own_states():
    model = Holder(carry, state=torch.zeros(1))
    scorer, kept = poptorch.inferenceModel(model, poptorch.Options().replicationFactor(2)), []
    for step in range(1, 5):
        assert_close(scorer(torch.tensor([1.0, 10.0])), torch.tensor([1.0, 10.0]) * step)
        kept.append(model.state)
    assert torch.cat(kept).tolist() == [1, 2, 3, 4]


def test_a_loaded_executable_leaves_the_old_tensor_too(tmp_path):
    scorer = poptorch.inferenceModel(Holder(carry, state=torch.zeros(1)))
    scorer.compileAndExport(tmp_path / "file", torch.ones(1))
    loaded = poptorch.load(tmp_path / "file", trusted=True)
    start = loaded.state
    assert [loaded(torch.ones(1)).item() for _ in range(3)] == [1, 2, 3]
    assert start.item() == 0
