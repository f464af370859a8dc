"""Sizes that vary on CUDA: one compilation, a graph for each size that recurs, and one pool."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.compiler.backends.cuda import nvrtc
from poptorch_like.compiler.executable import LibraryCall
from poptorch_like.dynamo import compilation
from poptorch_like.runtime.devices.cudnn import plans
from poptorch_like.runtime.devices.device import choose_devices
from tests.compiler.codegen.test_varying_programs import assert_follows_at_all_sizes
from tests.compiler.codegen.varying_programs import varying_program
from tests.cuda.test_training import Autocast
from tests.oracle import Loss, assert_trains_as_eager, eager_step, sgd
from tests.poptorch_like.executor.test_size_guards import with_gradient
from tests.poptorch_like.executor.test_sizes import assert_follows, compilations

MIB = 1 << 20


def varying(**dimensions):
    return poptorch.Options().varyingDimensions(**dimensions)


def encoder():
    return Loss(nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True))


def sequences(batch, *lengths):
    return [(torch.randn(batch, n, 16), torch.randn(batch, n, 16)) for n in lengths]


def test_a_transformer_trains_on_any_length_in_micro_batches(gpu):
    model, options = encoder(), varying(inputs=1).deviceIterations(2)
    reference = copy.deepcopy(model)
    trainer = poptorch.trainingModel(model, options, sgd(model.parameters()))
    optimizer = sgd(reference.parameters())
    for x, y in sequences(6, 6, 7, 2, 7, 70, 7, 3):
        losses = [
            eager_step(reference, optimizer, *half)
            for half in zip(x.chunk(2), y.chunk(2), strict=True)
        ]
        assert_close(trainer(x, y), losses[-1])
    assert_close(model.state_dict(), reference.state_dict())
    assert compilations(trainer) == 1


def test_an_update_that_widens_its_gradients_serves_every_size(gpu):
    model = Autocast(Loss(nn.Linear(16, 16)), torch.bfloat16)
    batches = [(torch.randn(n, 16), torch.randn(n, 16)) for n in (3, 5, 1, 8)]
    # bfloat16 has eight bits, and the two round at other places.
    trainer = assert_trains_as_eager(model, batches, rtol=1e-2, atol=1e-3)
    assert len({id(entry.programs["update"]) for entry in trainer._traces.entries}) == 1


def test_a_size_that_recurs_is_replayed(stubs):
    executor, counts = poptorch.inferenceModel(lambda x: x.softmax(0), varying(x=0)), []
    for n in (9, 5, 9, 9, 5, 5, 9, 40, 9, 9):
        x = torch.randn(n, 3)
        stubs.reset()
        assert_close(executor(x), x.softmax(0))
        counts.append((stubs.captures, stubs.replays))
    launched, captured, replayed = (0, 0), (1, 0), (0, 1)
    assert counts[:7] == [launched, launched, captured, replayed, captured, replayed, replayed]
    # The input has moved to make room for 40 rows, so the graphs are made again.
    assert counts[7:] == [launched, launched, captured]


ON_ROWS = {
    "scan": lambda x: x.cumsum(0),
    "sort": lambda x: x.sort(0).values + x.topk(2, 0).values.sum(0),
    "variance": lambda x: functional.batch_norm(x, None, None, training=True),
    "total": lambda x: x * x.square().mean(),
    "scatter": lambda x: x[torch.arange(2 * x.shape[0]) % 2] + x.repeat(2, 1),
    "windows": lambda x: functional.avg_pool1d(x.T, 3, 2, 1) + x.T[:, ::2],
    "concatenation": lambda x: torch.cat([x[1:], x.flip(0), x[:1]]),
}


@pytest.mark.parametrize(
    "lengths", [(7, 3, 300, 64), pytest.param((8200, 3, 1025), marks=pytest.mark.slow)]
)
def test_kernels_serve_sizes_far_from_the_traced_one(gpu, lengths):
    def all_of(x):
        return {name: with_gradient(function)(x) for name, function in ON_ROWS.items()}

    executor = poptorch.inferenceModel(all_of, varying(x=0))
    for n in lengths:
        x = torch.randn(n, 4, dtype=torch.float64)
        assert_close(executor(x), all_of(x))
    # Only a sort of more than one run of entries depends on the length.
    assert compilations(executor) == 1 or lengths[0] > 2048


@pytest.mark.skipif(nvrtc.version() is None, reason="NVRTC is not installed")
@pytest.mark.parametrize("is_large", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_nvrtc_takes_symbolic_sizes(is_large):
    """The stubs' compiler allows more conversions. A large tensor has positions of 64 bits."""

    def function(x):
        mixed = torch.cat([x, x[1:].flip(0)]).T.reshape(-1, x.shape[1]).softmax(0)
        return mixed / x.shape[0], x.cumsum(0)

    options = varying(x=[0, 1]).useOfflineIpuTarget().useDevices(["cuda"])
    executor = poptorch.inferenceModel(function, options)
    executor.compile(torch.empty(50000, 10000) if is_large else torch.empty(50, 7))
    program = executor._latest.programs["forward"]
    assert program.varies and program.cubins


@pytest.mark.slow
def test_cudnn_gets_a_plan_for_each_size(gpu):
    def attend(x):
        heads = functional.conv2d(x, kernel, padding=1).flatten(2).mT.unflatten(2, (2, 8))
        heads = heads.transpose(1, 2)
        return functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)

    kernel, function = torch.randn(16, 8, 3, 3).half() / 16, with_gradient(attend)
    executor = poptorch.inferenceModel(function, varying(x=[0, 3]))
    for batch, width in ((2, 5), (3, 32), (2, 3), (3, 32)):
        x = torch.randn(batch, 8, 4, width).half()
        assert_close(executor(x), function(x), rtol=1e-2, atol=2e-2)
    launches = executor._latest.programs["forward"].launches
    assert len({each.op for each in launches if isinstance(each, LibraryCall)}) == 4
    assert compilations(executor) == 1


def test_old_plans_are_dropped_unless_a_graph_replays_them(stubs, monkeypatch):
    monkeypatch.setattr(plans, "_MOST_PLANS", 1)
    gc.collect()
    before, model = stubs.cudnn.live_plans(), nn.Conv2d(2, 2, 1, bias=False)
    executor = poptorch.inferenceModel(model, varying(input=0))
    for n in (9, 9, 8, 7, 6, 5, 9):
        x = torch.randn(n, 2, 1, 1)
        assert_close(executor(x), model(x))
    assert (stubs.replays, stubs.cudnn.live_plans() - before) == (1, 2)


@pytest.mark.slow
def test_a_recurrent_layer_takes_any_batch_and_length(gpu):
    calls = [(torch.randn(*size, 4),) for size in ((3, 2), (5, 7), (9, 3), (2, 6))]
    assert compilations(assert_follows(nn.GRU(4, 3), calls)) == 2


@pytest.mark.slow
def test_a_region_of_torch_compile_takes_any_length(stubs, monkeypatch):
    monkeypatch.setattr(compilation, "device_for", lambda _: choose_devices(["cuda"])[0])
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(4, 3), nn.Softmax(0))
    compiled = torch.compile(model, backend="poptorch_like", dynamic=True)
    for n in (5, 9, 5, 5, 2):
        x = torch.randn(n, 4, requires_grad=True)
        gradients = (torch.autograd.grad(f(x).sin().sum(), x) for f in (compiled, model))
        assert_close(*gradients)
    assert stubs.generated_launches


def test_stages_on_two_gpus_take_any_length(stubs):
    model = Loss(nn.Sequential(nn.Linear(16, 5), poptorch.BeginBlock(nn.Linear(5, 16), ipu_id=1)))
    options = poptorch.Options().useDevices(["cuda:0", "cuda:1"])
    options.setExecutionStrategy(poptorch.ShardedExecution())
    assert compilations(assert_trains_as_eager(model, sequences(3, 4, 7, 30, 2), sgd, options)) == 2


@pytest.mark.slow
def test_the_providers_own_kernels_take_any_length(cuda_programs):
    assert compilations(assert_trains_as_eager(encoder(), sequences(3, 6, 9, 2, 31))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_programs(gpu, seed):
    function, options, inputs = varying_program(seed)
    assert_follows_at_all_sizes(poptorch.inferenceModel(function, options), function, inputs, seed)


def test_sizes_and_executors_share_one_pool_which_goes_with_them(stubs):
    def scorer():
        return poptorch.inferenceModel(lambda x: (x @ x.T).sum(1))

    stubs.checks_accesses = False
    gc.collect()
    before, executors = stubs.held_bytes, [scorer(), scorer()]
    for n in (600, 700, 800, 1024, 600, 600):
        for executor in executors:
            x = torch.randn(n, 2)
            assert_close(executor(x), (x @ x.T).sum(1), rtol=1e-4, atol=1e-3)
    assert stubs.peak_bytes > 4 * MIB and stubs.peak_bytes - before < 5 * MIB
    del executor, executors
    gc.collect()
    # If other executors live on, the pool may stay at twice what those need.
    assert stubs.held_bytes <= 2 * before
