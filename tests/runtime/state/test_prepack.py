"""Inference packs weights once and repeats calls by a fast path, yet follows every change."""

import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.runtime.state.prepack import PrepackCache
from tests.oracle import Loss


def _net():
    return nn.Sequential(nn.Linear(100, 170), nn.Tanh(), nn.Linear(170, 20))


def _warm(net, x):
    scorer = poptorch.inferenceModel(net)
    for _ in range(3):
        scorer(x)
    return scorer


def _eager_step(net, **flavour):
    net[0](torch.eye(100)[3])[7].backward()  # One element moves.
    torch.optim.Adam(net.parameters(), **flavour).step()


@torch.no_grad()
def _one_element(net):
    net[0].weight[7, 3] = 9


CHANGES = {
    "one element": _one_element,
    "load_state_dict": lambda net: net.load_state_dict(_net().state_dict()),
    "through data": lambda net: net[0].weight.data.mul_(2),
    "through numpy": lambda net: net[0].weight.detach().numpy().fill(0.01),
    "one element of a small weight": lambda net: net[2].weight.data[1, 1].add_(1),
    "one element through data": lambda net: net[0].weight.data[7, 3].add_(9),
    "one row through numpy": lambda net: net[0].weight.detach().numpy()[3].fill(1),
    "through the storage": lambda net: net[0].weight.untyped_storage().fill_(0),
    "new data": lambda net: setattr(net[0].weight, "data", torch.randn(170, 100)),
    "other strides": lambda net: setattr(
        net[0].weight, "data", net[0].weight.data.view(100, 170).t()
    ),
    "new parameter": lambda net: setattr(net[0], "weight", nn.Parameter(torch.randn(170, 100))),
    "new layer": lambda net: net.__setitem__(1, nn.ReLU()),
    "there and back": lambda net: net.half().float(),
    "shared memory": lambda net: net.share_memory()[0].weight.data[3, 3].add_(5),
    "fused optimizer": lambda net: _eager_step(net, fused=True),
    "trainer": lambda net: poptorch.trainingModel(Loss(net))(torch.ones(2, 100), torch.ones(2, 20)),
}


@pytest.mark.parametrize("device_copies", "01")
@pytest.mark.parametrize("change", CHANGES)
def test_the_next_call_sees_a_change(change, device_copies, monkeypatch):
    monkeypatch.setenv("POPTORCH_FORCE_SHADOWS", device_copies)
    net, x = _net(), torch.randn(16, 100)
    scorer = _warm(net, x)
    assert "prepacked weights" in scorer.summary()
    CHANGES[change](net)
    for _ in range(3):
        assert_close(scorer(x), net(x))


def _made_from_an_array(weight):
    array = weight.detach().numpy().copy()
    weight.data = torch.from_numpy(array)
    return array


ALIASES = {
    "data": lambda weight: weight.data,
    "numpy": lambda weight: weight.detach().numpy(),
    "dlpack": lambda weight: np.from_dlpack(weight.detach()),
    "from_numpy": _made_from_an_array,
}


@pytest.mark.parametrize("device_copies", "01")
@pytest.mark.parametrize("alias", ALIASES)
def test_each_write_through_a_kept_alias_is_seen(alias, device_copies, monkeypatch):
    monkeypatch.setenv("POPTORCH_FORCE_SHADOWS", device_copies)
    net, x = _net(), torch.randn(16, 100)
    earlier = ALIASES[alias](net[0].weight)
    scorer = _warm(net, x)
    later = ALIASES[alias](net[2].weight)
    for row, view in enumerate([earlier, later] * 2):
        view[row, 3] = 1
        for _ in range(2):
            assert_close(scorer(x), net(x))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_write_by_another_process_is_seen():
    net, x = _net().share_memory(), torch.randn(16, 100)
    scorer, row = _warm(net, x), net[0].weight.detach().numpy()[5]
    if not (child := os.fork()):
        row[:] = row[::-1].copy()  # No sum of the elements shows this.
        os._exit(0)
    os.waitpid(child, 0)
    assert_close(scorer(x), net(x))


@pytest.mark.parametrize("device_copies", "01")
def test_weights_that_are_only_read_are_neither_packed_again_nor_compared(
    device_copies, monkeypatch
):
    monkeypatch.setenv("POPTORCH_FORCE_SHADOWS", device_copies)
    net, x = _net(), torch.randn(16, 100)
    scorer, kept = _warm(net, x), net.state_dict()
    monkeypatch.setattr(PrepackCache, "note", None)
    monkeypatch.setattr("poptorch_like._writes.same_bytes", None)
    for _ in range(2):
        assert_close(scorer(x), torch.func.functional_call(_net(), kept, x))


@torch.inference_mode()
def test_weights_made_in_inference_mode_are_followed():
    net, x = _net(), torch.randn(16, 100)
    scorer = _warm(net, x)
    _one_element(net)
    assert_close(scorer(x), net(x))


def test_shapes_share_packed_weights_that_are_swapped_out_and_back():
    net, x, y = _net(), torch.randn(16, 100), torch.randn(24, 100)
    scorer, before = _warm(net, x), net[0].weight.detach().clone()
    net[0].weight.data.neg_()
    assert_close(scorer(y), net(y))
    net[0].weight.data.copy_(before)
    assert_close(scorer(x), net(x))
    assert len(scorer._state.prepack_cache._tensors) == 2  # One for each layer.


@pytest.mark.parametrize(
    "other",
    [
        torch.randn(100, 16).t(),
        torch.randn(16, 200)[:, ::2],
        torch.randn(1, 100).expand(16, 100),
        torch.randn(16, 100, requires_grad=True),
        torch.randn(16, 100, dtype=torch.complex64).conj().imag,
        torch.randn(3, 100),
    ],
    ids=["transposed", "strided", "expanded", "tracked", "negated", "shorter"],
)
def test_a_repeated_call_notices_another_kind_of_input(other):
    net = _net()
    scorer = _warm(net, torch.randn(16, 100))
    for _ in range(3):
        assert_close(scorer(other), net(other))


def test_a_repeated_call_reports_a_bad_index_and_keeps_earlier_results():
    table, good = nn.Embedding(5, 3), torch.tensor([1, 2])
    scorer = _warm(table, good)
    kept = scorer(good)
    with pytest.raises(IndexError):
        scorer(torch.tensor([1, 5]))
    assert_close(scorer(good + 1), table(good + 1))
    assert_close(kept, table(good))


@pytest.mark.parametrize("switch", [lambda e: e.train(), lambda e: e.model.train()])
def test_a_repeated_call_follows_the_mode(switch):
    scorer = _warm(nn.Dropout(1.0).eval(), torch.ones(4))
    switch(scorer)
    assert not scorer(torch.ones(4)).any()


LAYERS = {
    "one row": (lambda: nn.Linear(300, 401), (1, 300)),
    "few rows": (lambda: nn.Sequential(nn.Linear(701, 600), nn.GLU(), nn.Linear(300, 1)), (7, 701)),
    "many rows": (lambda: nn.Linear(90, 190), (7, 131, 90)),
    "3x3": (lambda: nn.Conv2d(33, 60, 3, padding=1), (1, 33, 7, 8)),
    "strided": (lambda: nn.Conv2d(200, 230, 3, 2), (1, 200, 5, 5)),
    "grouped": (lambda: nn.Conv2d(64, 96, 3, groups=2), (2, 64, 6, 6)),
    "normed": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(100, 190)), (9, 100)),
    "recurrent": (lambda: nn.GRU(70, 64, bidirectional=True), (3, 2, 70)),
}


@pytest.mark.parametrize(("make", "shape"), LAYERS.values(), ids=list(LAYERS))
def test_prepacked_layers_follow_eager(make, shape):
    layer, x = make().eval(), torch.randn(shape)
    scorer = _warm(layer, x)
    assert "Program prepack" in scorer.summary()
    with torch.no_grad():
        for weight in layer.parameters():
            weight.mul_(0.9)
    # Sums of up to 1800 float32 terms, taken in another order than torch's.
    assert_close(scorer(x), layer(x), rtol=1e-4, atol=2e-5)


def test_prepacked_weights_come_back_from_the_cache(tmp_path):
    net, x = _net(), torch.randn(16, 100)
    for model in (net, _net()):
        scorer = poptorch.inferenceModel(
            model, poptorch.Options().enableExecutableCaching(tmp_path)
        )
        assert_close(scorer(x), model(x))
    assert "Cache: hit" in scorer.summary()
