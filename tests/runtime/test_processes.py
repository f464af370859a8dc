"""Real processes on loopback. Run as a script, this file is one of them."""

import copy
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.runtime.collectives import Peers
from tests.oracle import Loss, eager_step, sgd

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[2]
LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}


def model_for(seed, width=5):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3))
    return Loss(net, nn.functional.cross_entropy)


def joint_batch(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(24, 4, generator=generator), torch.randint(3, (24,), generator=generator)


class Noise(nn.Linear):
    def forward(self, x):
        return torch.rand(8), poptorch.identity_loss(super().forward(x), "sum")


def interrupted(peers, tensors, all_reduce=Peers.all_reduce):
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.1)  # The caller takes note while the all-reduce is under way.
    all_reduce(peers, tensors)


def work(rank, folder, ending):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    options = poptorch.Options()
    options.Distributed.configureProcessId(rank, 2).timeout(60)
    seen = {}

    def share(step):
        return [tensor.chunk(2)[rank] for tensor in joint_batch(step)]

    def fails(name, trainer, *batch):
        before = copy.deepcopy(trainer.state_dict())
        with pytest.raises(poptorch.Error) as caught:
            trainer(*batch)
        assert_close(trainer.state_dict(), before, rtol=0, atol=0)
        seen[name] = str(caught.value)

    model = model_for(rank)
    if ending == "silence":
        poptorch.BeginBlock(model.net[2], ipu_id=1)
        options.replicationFactor(2).useDevices([f"cpu:{i}" for i in range(4)])
    options.Training.gradientAccumulation(3)
    trainer = poptorch.trainingModel(model, options, sgd(model.parameters()))
    trainer(*share(0))
    x, labels = share(1)
    fails("bad data", trainer, x, labels + 3 * rank)
    if rank:
        trainer.destroy()  # One process alone compiles again, and is interrupted.
        with mock.patch.object(Peers, "all_reduce", interrupted), pytest.raises(KeyboardInterrupt):
            trainer(*share(1))
    else:
        trainer(*share(1))
    seen["weights"] = copy.deepcopy(model.state_dict())
    fails("disagreement", poptorch.trainingModel(model_for(0, 5 + rank), options), *share(0))
    seeded = options.clone().randomSeed(0)
    seen["noise"] = poptorch.trainingModel(Noise(4, 1), seeded)(x)[0].tolist()

    with pytest.warns(UserWarning, match="has 2 processes, but this model trains alone"):
        poptorch.trainingModel(model_for(0)).compile(*share(0))

    hasty = options.clone()
    hasty.Distributed.timeout(1 if ending == "silence" else 60)
    trainer = poptorch.trainingModel(model, hasty)
    if rank == 0:
        start = time.monotonic()
        fails("ending", trainer, *share(2))
        assert time.monotonic() - start < 30
    torch.save(seen, folder / f"{rank}.pt")
    if rank == 1:
        while ending == "silence" and not (folder / "0.pt").exists():
            time.sleep(0.05)
        os._exit(0)


def run_in_two_processes(script, folder, *arguments):
    """Run `script` with its rank, `folder` and `arguments`. Returns what each has saved there."""
    commands = ([sys.executable, script, rank, folder, *arguments] for rank in "01")
    children = [subprocess.Popen(command, env=os.environ | ENVIRONMENT) for command in commands]
    try:
        assert [child.wait(120) for child in children] == [0, 0]
    finally:
        for child in children:
            child.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in "01"]


@pytest.mark.parametrize("ending", ["death", "silence"])
def test_two_processes_train_as_one_and_fail_cleanly(tmp_path, ending):
    first, second = run_in_two_processes(__file__, tmp_path, ending)
    reference = model_for(0)
    optimizer = sgd(reference.parameters())
    for step in range(2):
        eager_step(reference, optimizer, *joint_batch(step))
    assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    assert_close(first["weights"], reference.state_dict())
    assert "Another process found bad data" in first["bad data"]
    assert "out of range" in second["bad data"]
    assert all("disagree on the model" in seen["disagreement"] for seen in (first, second))
    assert not set(first["noise"]) & set(second["noise"])
    assert "died or gave no answer" in first["ending"]
    assert "partial" not in first["ending"]


def test_training_without_a_group_is_refused_at_the_first_step():
    options = poptorch.Options()
    options.Distributed.configureProcessId(1, 2)
    model, batch = model_for(0), joint_batch(0)
    assert_close(poptorch.inferenceModel(model, options)(*batch), model(*batch))
    trainer = poptorch.trainingModel(model, options)
    trainer.compile(*batch)
    with pytest.raises(poptorch.Error, match="torchrun"):
        trainer(*batch)


def test_the_process_id_comes_from_the_launcher(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "3")
    group = poptorch.Options().Distributed
    assert (group.processId, group.numProcesses) == (3, 4)
    assert (group.disable().processId, group.numProcesses) == (0, 1)


def test_the_distributed_example_learns_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-port {port}".split()
    command = [sys.executable, *launch, "--master-addr=127.0.0.1", ROOT / "examples/distributed.py"]
    output = subprocess.check_output(command, env=os.environ | ENVIRONMENT, text=True, timeout=180)
    first, second = re.findall(r"of 2: 22 steps an epoch, accuracy ([\d.]+)%", output)
    assert float(first) == float(second) > 94


def test_the_pipeline_example_learns_in_two_stages(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples/pipeline.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "Program stage1/both" in output
    assert float(re.findall(r"([\d.]+)%", output)[-1]) > 94


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
