"""`apex.parallel`, in one process and in two."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.apex import parallel
from tests.oracle import Loss, assert_trains_as_eager
from tests.poptorch_like.apex import two_processes

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, root = tmp_path_factory.mktemp("gloo"), Path(__file__).parents[3]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", two_processes.__name__]
    processes = [
        subprocess.Popen([*command, str(rank), folder], cwd=root, env=os.environ | loopback)
        for rank in range(2)
    ]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("check", [check.__name__ for check in two_processes.CHECKS])
def test_in_two_processes(outcomes, check):
    for outcome in outcomes:
        assert outcome[check] == "passed", outcome[check]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.norm = parallel.SyncBatchNorm(3, momentum=None, channel_last=True, fuse_relu=True)

    def forward(self, x):
        return self.norm(self.linear(x), x)


def test_one_replica_is_batch_norm():
    model, x = Residual(), torch.randn(4, 5, 3)
    assert_close(model(x), (nn.BatchNorm1d(3)(model.linear(x).mT).mT + x).relu())
    assert_trains_as_eager(Loss(model), [tuple(torch.randn(2, 4, 5, 3)) for _ in range(3)])


def test_several_replicas_are_refused_in_training_only():
    model, x = Residual(), torch.randn(4, 5, 3)
    with pytest.raises(poptorch.Error, match="among 2 replicas"):
        poptorch.trainingModel(Loss(model), poptorch.Options().replicationFactor(2))(x, x)
    inference = poptorch.inferenceModel(model.eval(), poptorch.Options().replicationFactor(2))
    assert_close(inference(x), model(x))


def test_conversion_keeps_the_tensors_and_spares_instance_norm():
    shared = nn.BatchNorm1d(3, eps=0.1).eval()
    bare = nn.BatchNorm1d(3, affine=False, track_running_stats=False)
    model = nn.Sequential(shared, nn.Sequential(bare, nn.InstanceNorm1d(3)), shared, shared)
    x, parameters = torch.randn(4, 3, 5), list(map(id, model.parameters()))
    expected = model(x)
    converted = parallel.convert_syncbn_model(model)
    kinds = [type(layer) for layer in (*converted[1], converted[0], converted[3])]
    assert kinds == [parallel.SyncBatchNorm, nn.InstanceNorm1d, *[parallel.SyncBatchNorm] * 2]
    assert list(map(id, converted.parameters())) == parameters
    assert_close(converted(x), expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, RuntimeError, "init_process_group"),
        ({"shared_param": False}, ValueError, "shared_param"),
        ({"delay_allreduce": True, "num_allreduce_streams": 2}, ValueError, "delay_allreduce"),
        ({"delay_allreduce": True, "allreduce_trigger_params": []}, ValueError, "delay_allreduce"),
    ],
)
def test_bad_wrapping(arguments, error, message):
    with pytest.raises(error, match=message):
        parallel.DistributedDataParallel(nn.Linear(1, 1), **arguments)
