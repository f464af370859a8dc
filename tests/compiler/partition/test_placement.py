"""Placement never changes results."""

import copy
import random
import re

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch_like as poptorch
from poptorch_like import CommGroupType, Liveness, MeanReductionStrategy, OutputMode, ReductionType
from tests.oracle import Loss, eager_step, sgd

WIDTH, WORDS, ROWS = 6, 9, 4


class Tangled(nn.Module):
    """Has a tied weight, a tensor that skips stages, buffers, dropout and indices to check."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleList(
            [
                nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Dropout(0.25)),
                nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Dropout(0.25)),
                nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Tanh()),
                nn.Linear(WIDTH, WIDTH),
            ]
        )

    def forward(self, words, labels):
        x = first = self.embedding(words)
        for layer in self.layers:
            x = layer(x)
        scores = (x + first) @ self.embedding.weight.T
        return scores, nn.functional.cross_entropy(scores, labels)


def strategy(kind, count, rng):
    blocks = [str(i) for i in range(count)]
    if kind == "serial":
        phased = poptorch.SerialPhasedExecution(*blocks)
        return phased.setTensorsLiveness(rng.choice(list(Liveness)))
    if kind == "parallel":
        phased = poptorch.ParallelPhasedExecution(*blocks)
        return phased.sendTensorsOffChipAfterFwd(rng.random() < 0.5)
    return (poptorch.PipelinedExecution if kind == "pipelined" else poptorch.ShardedExecution)()


def wrap(model, options, training, clip):
    if not training:
        return poptorch.inferenceModel(model, options)
    limit = {"max_grad_norm": 0.5} if clip else {}
    optimizer = poptorch.optim.SGD(
        model.parameters(), lr=0.1, momentum=0.9, use_combined_accum=False, **limit
    )
    return poptorch.trainingModel(model, options, optimizer)


@pytest.mark.parametrize("seed", range(24))
def test_results_equal_the_unannotated_models(seed, monkeypatch):
    rng = random.Random(seed)
    kind = ["pipelined", "sharded", "serial", "parallel", "pipelined"][seed % 5]
    count, devices = rng.randint(1, 4), rng.choice([1, 2, 2, 3, 4, 4])
    training, clip = seed % 4 != 3, rng.random() < 0.5
    iterations, replicas = rng.randint(1, 3), rng.randint(1, 3)
    accumulation = rng.randint(1, 5) if training else 1
    monkeypatch.setenv("POPTORCH_FORCE_SHADOWS", rng.choice("01"))
    monkeypatch.setenv("POPTORCH_FUSION", "always" if seed in (0, 9) else "never")
    options = poptorch.Options().deviceIterations(iterations).replicationFactor(replicas)
    options.randomSeed(seed).outputMode(rng.choice([OutputMode.All, OutputMode.Final]))
    options.Training.gradientAccumulation(accumulation)
    options.Training.accumulationAndReplicationReductionType(
        rng.choice([ReductionType.Mean, ReductionType.Mean, ReductionType.Sum])
    )
    options.Training.setMeanAccumulationAndReplicationReductionStrategy(
        rng.choice([MeanReductionStrategy.Post, MeanReductionStrategy.Running])
    )
    plain = Tangled().double().train(training or rng.random() < 0.5)
    model = copy.deepcopy(plain)
    marked = [model.embedding, *(model.layers[i] for i in sorted(rng.sample(range(4), count - 1)))]
    for i, module in enumerate(marked):
        poptorch.BeginBlock(module, str(i), ipu_id=i)
    spread = options.clone().useDevices([f"cpu:{i}" for i in range(devices)])
    spread.setExecutionStrategy(strategy(kind, count, rng))
    executor, reference = wrap(model, spread, training, clip), wrap(plain, options, training, clip)

    for _ in range(2):
        batch = torch.randint(WORDS, (2, iterations * accumulation * replicas * ROWS))
        assert_close(executor(*batch), reference(*batch))
    assert_close(model.state_dict(), plain.state_dict())
    separate = count if devices > 1 or kind in ("serial", "parallel") else 1
    summary = executor.summary()
    assert len(re.findall("^Stage ", summary, re.M)) == separate
    passes = re.findall(r"^Program stage\d/(?:forward|both):", summary, re.M)
    assert len(passes) == (separate if separate > 1 else 0)


@pytest.mark.parametrize(
    ("kind", "groups"),
    [(CommGroupType.Consecutive, [0, 0, 1, 1]), (CommGroupType.Orthogonal, [0, 1, 0, 1])],
)
def test_an_input_group_shares_its_micro_batch(kind, groups):
    options = poptorch.Options().deviceIterations(2).replicationFactor(4)
    options.inputReplicaGrouping(2, kind).useDevices(["cpu:0", "cpu:1"])
    x = torch.randn(2, 2, 3)
    result = poptorch.inferenceModel(torch.neg, options)(x.flatten())
    assert_close(result, -x[:, groups].flatten())


@pytest.mark.parametrize("micro_batch", range(4))
def test_bad_data_in_any_stage_or_device_group_stops_the_whole_update(micro_batch):
    model = Tangled()
    poptorch.BeginBlock(model.layers[2], ipu_id=1)
    before = copy.deepcopy(model.state_dict())
    options = poptorch.Options().replicationFactor(2).useDevices([f"cpu:{i}" for i in range(4)])
    options.Training.gradientAccumulation(3)
    trainer = poptorch.trainingModel(model, options)
    batch = torch.randint(WORDS, (2, 6 * ROWS))
    bad = batch.clone()
    bad[micro_batch // 2, micro_batch * ROWS] = WORDS
    with pytest.raises(IndexError):
        trainer(*bad)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    trainer(*batch)
    assert not torch.equal(model.embedding.weight, before["embedding.weight"])


def test_loss_scaling_spans_the_stages_and_the_lanes():
    def trained(devices):
        torch.manual_seed(0)
        model = Loss(nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)))
        poptorch.BeginBlock(model.net[2], ipu_id=1)
        options = poptorch.Options().replicationFactor(3).useDevices(devices)
        options.Training.gradientAccumulation(3).setAutomaticLossScaling(True)
        optimizer = poptorch.optim.Adam(
            model.parameters(), max_grad_norm=0.1, accum_type=torch.float32
        )
        trainer = poptorch.trainingModel(model, options, optimizer)
        batches = torch.randn(3, 2, 9, 3)
        # Tanh saturates, so that only the first stage's gradient is not finite.
        batches[1, 0, 4, 0] = torch.inf
        history = []
        for batch in batches:
            trainer(*batch)
            history.append(copy.deepcopy(model.state_dict()))
        return history

    history = trained([f"cpu:{i}" for i in range(4)])
    assert_close(history[1], history[0], rtol=0, atol=0)
    assert_close(history, trained(["cpu"]))


def test_the_cache_keeps_stages_and_checkpoints_apart(tmp_path):
    class Net(nn.Sequential):
        def forward(self, x):
            x = self[0](x).sin().sin()
            return self[1]((poptorch.recomputationCheckpoint(x) if self.keeps else x).sin())

    def run(ipu, keeps):
        torch.manual_seed(0)
        model = Loss(Net(nn.Linear(3, 3), poptorch.BeginBlock(nn.Linear(3, 3), ipu_id=ipu)))
        model.net.keeps = keeps
        options = poptorch.Options().enableExecutableCaching(tmp_path)
        options.useDevices(["cpu:0", "cpu:1"]).Training.gradientAccumulation(3)
        trainer = poptorch.trainingModel(model, options)
        trainer(*torch.randn(2, 3, 3))
        return model.state_dict(), trainer.summary()

    cases = [(0, False), (1, False), (1, True), (1, True)]
    weights, summaries = zip(*(run(*case) for case in cases), strict=True)
    assert_close(weights, weights[:1] * 4)
    assert ["Cache: hit" in summary for summary in summaries] == [False, False, False, True]
    assert "Stage 1" in summaries[-1]


class Through(nn.Module):
    """Three layers, the later two in blocks, called as `route` says."""

    def __init__(self, route):
        super().__init__()
        self.route = route
        self.a = nn.Sequential(nn.utils.spectral_norm(nn.Linear(3, 3)), nn.BatchNorm1d(3))
        self.b = poptorch.BeginBlock(nn.Sequential(nn.Linear(3, 3), nn.Dropout()), ipu_id=1)
        self.c = poptorch.BeginBlock(nn.Linear(3, 3), ipu_id=2)

    def forward(self, x):
        return self.route(self.a, self.b, self.c, x)


def crossing(half, mask, b, c):
    return c(b(half.float()) * mask + half)


def kept(a, b, c, x):
    return c(poptorch.recomputationCheckpoint(b(a(x)).sin()).sin())


ROUTES = {
    "buffers written in two stages": lambda a, b, c, x: c(a(b(a(x)))),
    "a checkpoint around stages": lambda a, b, c, x: checkpoint(
        lambda y: c(b(y).sin()), a(x), use_reentrant=False
    ),
    "a reentrant checkpoint": lambda a, b, c, x: c(checkpoint(b, a(x), use_reentrant=True)),
    "a kept value": kept,
    "a stage without gradients": lambda a, b, c, x: c(b(a(x)).detach()),
    "an unused stage": lambda a, b, c, x: c([a(x), b(x)][0]),
    "half and bool cross": lambda a, b, c, x: crossing(a(x).half(), x > 0, b, c),
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=list(ROUTES))
def test_unusual_routes_through_a_pipeline(route, monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", "never")
    model, batch = Loss(Through(route)), torch.randn(2, 40, 3)
    plain = copy.deepcopy(model)
    poptorch.removeBlocks(plain)
    options = poptorch.Options().useDevices(["cpu:0", "cpu:1", "cpu:2"]).randomSeed(0)
    options.deviceIterations(2).Training.gradientAccumulation(5)
    assert_close(*(poptorch.trainingModel(each, options)(*batch) for each in (model, plain)))
    assert_close(model.state_dict(), plain.state_dict())


def test_a_saved_file_keeps_stages_and_checkpoints(tmp_path, monkeypatch):
    def recomputed(executor):
        programs = executor._latest.executable.programs.items()
        return {name: sum(node.origin.recomputed for node in g.nodes) for name, g in programs}

    monkeypatch.setenv("POPTORCH_FUSION", "never")
    options = poptorch.Options().useDevices(["cpu:0", "cpu:1"]).randomSeed(0)
    options.Training.gradientAccumulation(5)
    trainer, batch = poptorch.trainingModel(Loss(Through(kept)), options), torch.randn(2, 20, 3)
    trainer.compileAndExport(tmp_path / "saved", *batch)
    loaded = poptorch.load(tmp_path / "saved")
    assert_close(loaded(*batch), trainer(*batch))
    assert recomputed(loaded) == recomputed(trainer)
    assert recomputed(loaded)["stage1/backward"] > 0


@pytest.mark.parametrize("devices", [["cpu"], ["cpu:0", "cpu:1"]])
def test_replicas_train_a_weight_that_forward_writes(devices):
    model = Loss(nn.Embedding(3, 2, max_norm=0.5))
    plain, batch = copy.deepcopy(model), (torch.tensor([0, 1, 1, 0]), torch.randn(4, 2))
    options = poptorch.Options().replicationFactor(2).useDevices(devices)
    trainer = poptorch.trainingModel(model, options, sgd(model.parameters()))
    optimizer = sgd(plain.parameters())
    for _ in range(2):
        trainer(*batch)
        eager_step(plain, optimizer, *batch)
    assert_close(model.state_dict(), plain.state_dict())


def test_each_replica_writes_a_profile_of_its_own(tmp_path):
    options = poptorch.Options().replicationFactor(2).useDevices(["cpu:0", "cpu:1"])
    executor = poptorch.inferenceModel(torch.neg, options.enableProfiling(tmp_path))
    executor(torch.ones(2))
    assert "Time per op kind" in executor.summary()
    assert sorted(file.name.split("_")[1] for file in tmp_path.rglob("*.json")) == ["0", "1"]
