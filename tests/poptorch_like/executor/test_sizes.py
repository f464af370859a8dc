"""Sizes that vary from call to call compile once more, and then never again."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.oracle import Loss, assert_trains_as_eager, eager_step, sgd

LENGTHS = (6, 9, 2, 17, 64, 3, 31, 6, 9)


def compilations(executor):
    return len(executor._traces.entries)


def assert_follows(function, calls, options=None):
    executor = poptorch.inferenceModel(function, options)
    for args in calls:
        assert_close(executor(*args), function(*args))
    return executor


def rows(*lengths):
    return [(torch.randn(n, 4),) for n in lengths or LENGTHS]


def test_a_transformer_trains_on_any_length():
    model = Loss(nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True))
    batches = [(torch.randn(3, n, 16), torch.randn(3, n, 16)) for n in LENGTHS]
    trainer = assert_trains_as_eager(model, batches)
    assert compilations(trainer) == 2
    assert "Sizes that vary: dimension 1 of inputs[0] is s0" in trainer.summary()


def test_nodes_and_edges_vary_apart():
    def gather_neighbours(x, edges):
        return torch.zeros_like(x).index_add_(0, edges[1], x[edges[0]]) / x.size(0) ** 0.5

    calls = [(torch.randn(n, 4), torch.randint(n, (2, 70 - n))) for n in LENGTHS]
    assert compilations(assert_follows(gather_neighbours, calls)) == 2


def test_sizes_of_zero_and_one_compile_on_their_own():
    executor = assert_follows(lambda x: x.squeeze().sum(0), rows(5, 7, 1, 0, 3, 1))
    assert compilations(executor) == 4


def test_a_size_that_breaks_a_guard_compiles_again():
    executor = assert_follows(lambda x: x * 2 if x.shape[0] > 8 else x - 1, rows())
    assert compilations(executor) == 3


def test_sizes_that_were_equal_may_part():
    calls = [(torch.randn(a, 4), torch.randn(b, 4)) for a, b in ((3, 3), (5, 5), (4, 7), (9, 2))]
    assert compilations(assert_follows(lambda x, y: x @ y.T, calls)) == 3


def test_a_size_that_follows_from_another_needs_no_symbol():
    def step(past, new, mask):
        return torch.cat([past, new]) * mask[:, None]

    calls = [(torch.randn(n, 4), torch.randn(1, 4), torch.randn(n + 1)) for n in LENGTHS]
    assert compilations(assert_follows(step, calls)) == 2


def test_the_summary_names_the_line_that_fixes_a_size():
    def unrolled(x):
        return sum(x[i] * i for i in range(x.shape[0]))

    summary = assert_follows(unrolled, rows(3, 4, 5)).summary()
    assert f"dimension 0 of x is fixed, since {__file__}:" in summary


def test_a_size_is_an_int_to_the_model():
    executor = assert_follows(lambda x: x + isinstance(x.shape[0], int), rows())
    assert compilations(executor) == 2


def test_returned_sizes_are_those_of_the_call():
    executor = assert_follows(lambda x: (x + 1, x.shape, x.numel() - 1), rows())
    assert compilations(executor) == 2


def test_a_stored_size_is_that_of_the_call():
    class Counts(nn.Module):
        def forward(self, x):
            self.length, self.latest = x.shape[0], x * 2
            return x + 1

    model = Counts()
    executor = poptorch.inferenceModel(model)
    for (x,) in rows(3, 5, 8):
        executor(x)
        assert type(executor.length) is int
        assert_close((executor.length, executor.latest), (len(x), x * 2))


def test_an_integer_that_varies_is_an_input():
    x = torch.randn(70, 4)
    executor = assert_follows(lambda x, at: x[at : at + 2] * at, [(x, n) for n in LENGTHS])
    assert compilations(executor) == 2


def test_an_index_error_names_the_size_of_the_call():
    executor = assert_follows(lambda x, i: x[i], [(x, torch.tensor([1])) for (x,) in rows(4, 5)])
    with pytest.raises(IndexError, match=r"\b13\b"):
        executor(torch.randn(13, 4), torch.tensor([20]))


@pytest.mark.parametrize("dims", [0, [-2], {0: "rows"}])
def test_named_dimensions_compile_once(dims):
    options = poptorch.Options().varyingDimensions(x=dims).strictMode()
    assert compilations(assert_follows(lambda x: x.softmax(0), rows(), options)) == 1


@pytest.mark.parametrize("devices", [["cpu"], ["cpu:0", "cpu:1"]])
def test_iterations_accumulation_and_stages(devices):
    layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    model = Loss(layers)
    reference = copy.deepcopy(model)
    poptorch.BeginBlock(layers[2], ipu_id=1)
    options = poptorch.Options().deviceIterations(2).useDevices(devices)
    options.Training.gradientAccumulation(4)
    trainer = poptorch.trainingModel(model, options, sgd(model.parameters()))
    optimizer = sgd(reference.parameters())
    for batch, length in ((2, 5), (3, 7), (2, 11), (5, 2)):
        x, y = torch.randn(2, 8 * batch, length, 4)
        for step in zip(x.chunk(2), y.chunk(2), strict=True):
            eager_step(reference, optimizer, *step)
        trainer(x, y)
        assert_close(model.state_dict(), reference.state_dict())
    assert compilations(trainer) == 2


def test_dropout_draws_for_every_size():
    executor = poptorch.inferenceModel(lambda x: functional.dropout(x, 0.25))
    for n in (50, 70, 4001):
        kept = executor(torch.ones(n, 8)) != 0
    assert kept.float().mean() == pytest.approx(0.75, abs=0.01)
    assert len(kept.unique(dim=0)) > 150
    assert compilations(executor) == 2


def test_executables_share_their_gradient_buffers_and_their_update(fusion):
    batches = [(torch.randn(n, 4), torch.randn(n, 2)) for n in (3, 5, 1, 3)]
    trainer = assert_trains_as_eager(Loss(nn.Linear(4, 2)), batches)
    are_tensors = sorted(map(torch.is_tensor, trainer._state.shared.values()))
    assert (compilations(trainer), are_tensors) == (3, [False, True, True])


def test_strided_arguments_and_results_keep_their_order():
    def function(x):
        return (x * 2).T

    executor = poptorch.inferenceModel(function)
    for n in (5, 7, 30, 11):
        x = torch.randn(4, n + 1)[:, :-1]
        assert_close(executor(x), function(x), check_stride=True)
    assert compilations(executor) == 2


def test_results_are_kept_while_sizes_and_weights_change():
    model = nn.Linear(4, 3)
    executor, results, expected = poptorch.inferenceModel(model), [], []
    for step, (x,) in enumerate(rows(3, 5, 5, 5, 900, 2, 7, 7)):
        if step % 3 == 0:
            model.weight = nn.Parameter(torch.randn(3, 4))
        results.append(executor(x))
        expected.append(model(x))
    assert_close(results, expected)
    assert compilations(executor) == 2
