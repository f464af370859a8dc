"""The backend of torch.compile runs its graphs on generated CUDA kernels."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from poptorch_like.compiler.pipeline import Pipeline
from poptorch_like.runtime.devices import cuda
from poptorch_like.runtime.devices.cuda_programs import Replayed
from tests.cuda.test_training import MODELS, Autocast
from tests.oracle import eager_step, sgd
from tests.poptorch_like.dynamo.compiling import compiled


@pytest.fixture
def place(gpu):
    torch.compiler.reset()
    return "cpu" if gpu else "cuda"


def trained(wrap, model, batches, place):
    model = copy.deepcopy(model).to(place)
    step, optimizer = wrap(model), sgd(model.parameters())
    losses = [eager_step(step, optimizer, *(x.to(place) for x in batch)) for batch in batches]
    return losses, model.state_dict()


@pytest.mark.parametrize(
    "name", ["mlp", *(pytest.param(x, marks=pytest.mark.slow) for x in ("resnet", "bert", "llama"))]
)
def test_three_steps_follow_eager(name, place, gpu):
    model, make_batch = MODELS[name]()
    batches = [make_batch() for _ in range(3)]
    assert_close(*(trained(wrap, model, batches, place) for wrap in (compiled, lambda x: x)))
    assert gpu is None or gpu.launches


@pytest.mark.slow
def test_fused_attention_saves_what_its_backward_pass_needs(place):
    model, make_batch = MODELS["llama"]()
    batches = [make_batch() for _ in range(3)]
    mixed = Autocast(model, torch.bfloat16)
    ours, eagers = (trained(wrap, mixed, batches, place)[0] for wrap in (compiled, lambda x: x))
    assert_close(ours, eagers, rtol=2 * torch.finfo(torch.bfloat16).eps, atol=0)


def test_unaligned_arguments_are_read_written_and_saved(place):
    def function(x, total, w):
        total.add_(x)
        return (x * w).sin()

    found, given = [], torch.randn(3, 9, device=place)
    for each in (compiled(function), function):
        x, total, w = (row.clone()[1:] for row in given)
        y = each(x, total, w.requires_grad_())
        found.append((y, total, torch.autograd.grad(y, w, given[0, 1:])))
    assert_close(*found)


def test_one_compilation_serves_all_lengths(place, monkeypatch):
    net = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8)).to(place)
    ours = compiled(net, dynamic=True)
    for length in (3, 5, 3):
        x = torch.randn(length, 4, device=place, requires_grad=True)
        assert_close(*(torch.autograd.grad(f(x).sin().sum(), x) for f in (ours, net)))
        monkeypatch.delattr(Pipeline, "compile_region", raising=False)


def test_a_run_is_replayed_only_at_the_addresses_of_its_capture(stubs, monkeypatch):
    loaded, load = [], cuda.CudaEngine.load

    def noting(engine, program, *args, **kwargs):
        loaded.append((load(engine, program, *args, **kwargs), program))
        return loaded[-1][0]

    monkeypatch.setattr(cuda.CudaEngine, "load", noting)
    compiled(lambda x: x * 2 + 1)(torch.ones(4))
    ((session, program),) = loaded
    assert isinstance(session, Replayed)
    run = session.by_address(dict.fromkeys([*program.inputs, *program.outputs], (4,)), {}, ())
    pairs, replays = torch.zeros(2, 2, 4), []
    for i in (0, 1, 0, 0, 1, 0, 1):
        x, y = pairs[i]
        x.normal_()
        run([x.data_ptr(), y.data_ptr()])
        assert_close(y, x * 2 + 1)
        replays.append(stubs.replays)
    assert replays == [0, 0, 0, 1, 1, 2, 3]
