import copy
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import (
    CommGroupType,
    MeanReductionStrategy,
    OutputMode,
    ReductionType,
)
from tests.models import batch, normed
from tests.oracle import Loss, eager_step, sgd

MODES = [OutputMode.All, OutputMode.Final, OutputMode.Sum, OutputMode.EveryN]


def options_for(iterations, accumulation, replicas, mode, period=None):
    options = poptorch.Options().deviceIterations(iterations).replicationFactor(replicas)
    options.Training.gradientAccumulation(accumulation)
    return options.outputMode(mode, period)


def eager_call(replicas, optimizer, options, data):
    """A call, written out. `replicas` share their parameters, and each has its own buffers."""
    steps, accumulation = options.device_iterations, options.Training.gradient_accumulation
    count = accumulation * len(replicas)
    mean = options.Training.accumulation_and_replication_reduction_type == ReductionType.Mean
    micro_batches = zip(*(tensor.chunk(steps * count) for tensor in data), strict=True)
    results = []
    for _ in range(steps):
        optimizer.zero_grad()
        for replica in replicas * accumulation:
            results.append(replica(*next(micro_batches)))
            (results[-1][1] / (count if mean else 1)).backward()
        optimizer.step()
    return tuple(returned(torch.stack(each), options) for each in zip(*results, strict=True))


def returned(micro_batches, options):
    grid = micro_batches.unflatten(0, (options.device_iterations, -1, options.replication_factor))
    period = options.output_return_period
    kept = {
        OutputMode.All: micro_batches,
        OutputMode.Final: grid[-1, -1],
        OutputMode.Sum: grid.sum((0, 1)),
        OutputMode.EveryN: grid[period - 1 :: period].flatten(0, 2),
    }[options.output_mode]
    return kept[0] if len(kept) == 1 else torch.cat(torch.atleast_1d(list(kept)))


@pytest.mark.parametrize("seed", range(16))
def test_any_batching_follows_the_eager_loop(seed):
    draw = random.Random(seed)
    period = draw.randint(1, 2)
    factors = period * draw.randint(1, 2), draw.randint(1, 3), draw.randint(1, 3)
    options = options_for(*factors, MODES[seed % 4], period)
    reduction = draw.choice([ReductionType.Mean, ReductionType.Mean, ReductionType.Sum])
    options.Training.accumulationAndReplicationReductionType(reduction)
    strategy = draw.choice(list(MeanReductionStrategy))
    options.Training.setMeanAccumulationAndReplicationReductionStrategy(strategy)

    # In float64 a mistake of any size stands out from the rounding.
    model = normed().double()
    reference = copy.deepcopy(model)
    shared = {id(weight): weight for weight in reference.parameters()}
    replicas = [reference] + [copy.deepcopy(reference, dict(shared)) for _ in range(1, factors[2])]
    optimizer = sgd(reference.parameters())
    trainer = poptorch.trainingModel(model, options, sgd(model.parameters()))
    rows = draw.randint(3, 5) * factors[0] * factors[1] * factors[2]
    for _ in range(2):
        data = [tensor.double() for tensor in batch(rows)]
        assert_close(trainer(*data), eager_call(replicas, optimizer, options, data))
    assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize(("mode", "micro_batches"), list(zip(MODES, (24, 2, 2, 12), strict=True)))
def test_output_shapes(mode, micro_batches):
    scores, loss = poptorch.trainingModel(normed(), options_for(4, 3, 2, mode, 2))(*batch(120))
    assert (scores.shape, loss.shape) == ((5 * micro_batches, 3), (micro_batches,))


def test_every_tensor_is_cut_by_its_own_size_and_constants_come_back_once():
    def function(nested, default=torch.arange(2.0)):  # noqa: B008
        return nested["x"][0].sum() + default, torch.ones(3)

    scorer = poptorch.inferenceModel(function, poptorch.Options().deviceIterations(2))
    assert_close(scorer({"x": [torch.arange(6.0)]}), (torch.tensor([3.0, 13.0]), torch.ones(3)))


def test_strict_mode_passes_a_scalar_only_if_nothing_is_cut():
    options = poptorch.Options().strictMode()
    assert poptorch.inferenceModel(torch.neg, options.clone())(torch.tensor(2.0)) == -2
    with pytest.raises(AssertionError, match="Invalid batch dimension"):
        poptorch.inferenceModel(torch.neg, options.deviceIterations(2))(torch.tensor(2))


def test_a_period_must_divide_the_iterations():
    with pytest.raises(poptorch.Error, match="does not divide"):
        poptorch.inferenceModel(torch.neg, options_for(4, 1, 1, OutputMode.EveryN, 3))(batch(4)[0])


def test_inference_scores_every_row_of_a_short_last_batch():
    scorer = poptorch.inferenceModel(lambda x: (-x, x.sum()), options_for(2, 1, 2, OutputMode.All))
    for rows, sums in ((12, [3, 3, 3, 3]), (7, [3, 3, 1]), (1, [1]), (12, [3, 3, 3, 3])):
        assert_close(scorer(torch.ones(rows)), (-torch.ones(rows), torch.tensor(sums).float()))


def test_a_short_last_batch_may_have_other_numbers_and_texts():
    options = poptorch.Options().deviceIterations(2)
    scorer = poptorch.inferenceModel(lambda batch, step: batch["x"] * step, options)
    for step, rows in enumerate((8, 7, 8, 5)):
        x = torch.randn(rows)
        assert_close(scorer({"x": x, "texts": ["a"] * rows}, step), x * step)


@pytest.mark.parametrize(("iterations", "accumulation", "replicas"), [(3, 1, 1), (2, 2, 2)])
@pytest.mark.parametrize("missing", [1, 5, 10])
def test_a_short_last_batch_trains_on_the_mean_of_its_rows(
    iterations, accumulation, replicas, missing
):
    model = Loss(nn.Linear(3, 3))
    reference = copy.deepcopy(model)
    options = options_for(iterations, accumulation, replicas, OutputMode.All)
    trainer = poptorch.trainingModel(model, options, sgd(model.parameters()))
    optimizer, step = sgd(reference.parameters()), 4 * accumulation * replicas
    for rows in (iterations * step, iterations * step - missing, iterations * step):
        x, y = torch.randn(2, rows, 3)
        steps = zip(x.split(step), y.split(step), strict=True)
        scores = [eager_step(reference, optimizer, *batch)[0] for batch in steps]
        assert_close(trainer(x, y)[0], torch.cat(scores))
        assert_close(model.state_dict(), reference.state_dict())


def test_input_groups_shrink_the_batch_and_train_as_eager():
    options = poptorch.Options().replicationFactor(4)
    options.inputReplicaGrouping(2, CommGroupType.Consecutive)
    assert poptorch.DataLoader(options, range(12), 3).combinedBatchSize == 6
    model, batch = Loss(nn.Linear(3, 3)), torch.randn(2, 6, 3)
    reference = copy.deepcopy(model)
    poptorch.trainingModel(model, options, sgd(model.parameters()))(*batch)
    eager_step(reference, sgd(reference.parameters()), *batch)
    assert_close(model.state_dict(), reference.state_dict())


def test_input_groups_must_divide_the_replicas():
    options = poptorch.Options().replicationFactor(4)
    for size, group_type in ((4, CommGroupType.All), (3, CommGroupType.Orthogonal)):
        with pytest.raises(ValueError, match="replicationFactor"):
            options.inputReplicaGrouping(size, group_type)
    options.inputReplicaGrouping(2, CommGroupType.NoGrouping)
    assert poptorch.DataLoader(options, range(12), 3).combinedBatchSize == 12
