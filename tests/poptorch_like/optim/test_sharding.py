"""Sharded optimizer state in real processes. Run as a script, this file is one of them."""

import copy
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.oracle import Loss, eager_step
from tests.poptorch_like.optim import test_sparse_embeddings as sparse
from tests.runtime.test_processes import joint_batch, run_in_two_processes

OPTIMIZERS = {
    "Adam": lambda weights: torch.optim.Adam(weights, 0.01, weight_decay=0.1),
    "LAMB": lambda weights: poptorch.optim.LAMB(weights, 0.01, weight_decay=0.1),
    "Adafactor": torch.optim.Adafactor,
}


def model_for(seed):
    """Two processes divide the sizes of the first layer, and not those of the last."""
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 7), nn.Linear(7, 3))
    return Loss(net, nn.functional.cross_entropy)


def options_for(rank, fewest=None):
    options, location = poptorch.Options(), poptorch.TensorLocationSettings()
    if fewest is not None:
        location.minElementsForReplicatedTensorSharding(fewest)
    options.TensorLocations.setOptimizerLocation(location.useReplicatedTensorSharding())
    options.Distributed.configureProcessId(rank, 2).timeout(60)
    return options


def elements_of(optimizer, key):
    return [state[key].numel() for state in optimizer.state.values() if key in state]


def moments(optimizer):
    return copy.deepcopy(optimizer.state_dict()["state"])


def sparse_run(rank):
    torch.manual_seed(0)
    model, batches = sparse.Lookup(padding_idx=1), [sparse.batch() for _ in range(3)]
    options = poptorch.Options() if rank is None else options_for(rank)
    return sparse.Run(sparse.OPTIMIZERS["SparseAdam"], model, options), batches


def work(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    seen = {}

    def train(trainer, *steps):
        for step in steps:
            trainer(*(tensor.chunk(2)[rank] for tensor in joint_batch(step)))

    run, batches = sparse_run(rank)
    for data in batches:
        run.trainer(*(tensor.chunk(2)[rank] for tensor in data))
    seen["sparse"] = run.model.state_dict()

    for name in ("Adafactor", "LAMB", "Adam"):
        model, options = model_for(rank), options_for(rank)
        if name == "LAMB":
            poptorch.BeginBlock(model.net[2], ipu_id=1)
            options.useDevices(["cpu:0", "cpu:1"]).setExecutionStrategy(poptorch.ShardedExecution())
        optimizer = OPTIMIZERS[name](model.parameters())
        trainer = poptorch.trainingModel(model, options, optimizer)
        train(trainer, 0, 1)
        seen[name] = copy.deepcopy(model.state_dict()), moments(optimizer)
    seen["elements"] = elements_of(optimizer, "exp_avg_sq")

    # Process 0 alone saves and loads, while the other is already in its next call.
    if rank == 0:
        trainer.save(folder / "saved")
    train(trainer, 2)
    checkpoint = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    train(trainer, 9)
    model.load_state_dict(checkpoint[0])
    optimizer.load_state_dict(checkpoint[1])
    with optimizer.register_step_post_hook(lambda *_: None):
        train(trainer, 3)
    train(trainer, 4)
    with optimizer.register_step_post_hook(lambda *_: None):
        train(trainer, 5)
    train(trainer, 6)
    x, labels = (tensor.chunk(2)[rank] for tensor in joint_batch(7))
    with pytest.raises(poptorch.Error):
        trainer(x, labels + 3 * rank)
    seen["elements at the end"] = elements_of(optimizer, "exp_avg_sq")
    dist.destroy_process_group()
    if rank == 0:
        while not (folder / "1.pt").exists():
            time.sleep(0.05)
        time.sleep(0.5)  # The other's script has ended by now.
        seen["end"] = model.state_dict(), optimizer.state_dict()
    torch.save(seen, folder / f"{rank}.pt")


def eager(name, steps):
    model = model_for(0)
    optimizer = OPTIMIZERS[name](model.parameters())
    for step in range(steps):
        eager_step(model, optimizer, *joint_batch(step))
    return model, optimizer


@pytest.mark.slow
@pytest.mark.parametrize(("fusion", "shadows"), [("never", "1"), ("always", "0")])
def test_two_processes_hold_half_each_and_train_as_one(fusion, shadows, tmp_path, monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", fusion)
    monkeypatch.setenv("POPTORCH_FORCE_SHADOWS", shadows)
    both = first, second = run_in_two_processes(__file__, tmp_path)
    for name in OPTIMIZERS:
        assert_close(first[name], second[name], rtol=0, atol=0)
        model, optimizer = eager(name, 2)
        assert_close(first[name], (model.state_dict(), moments(optimizer)))
    for seen in both:
        assert seen["elements"] == seen["elements at the end"] == [128, 32, 224, 4, 11, 2]
    run, batches = sparse_run(None)
    run.step(*batches)
    assert_close(first["sparse"], run.reference.state_dict())

    loaded = poptorch.load(tmp_path / "saved")
    loaded(*joint_batch(2))
    assert_close(loaded.state_dict(), eager("Adam", 3)[0].state_dict())
    model, optimizer = eager("Adam", 0)
    model.load_state_dict(first["end"][0])
    optimizer.load_state_dict(first["end"][1])
    poptorch.trainingModel(model, optimizer=optimizer)(*joint_batch(7))
    assert_close(model.state_dict(), eager("Adam", 8)[0].state_dict())


def compiled(make, fewest=None):
    model = model_for(0)
    optimizer = make(model.parameters())
    poptorch.trainingModel(model, options_for(1, fewest), optimizer).compile(*joint_batch(0))
    return optimizer


def test_small_tensors_stay_whole_and_a_state_dict_needs_no_peer_before_the_first_update():
    optimizer = compiled(OPTIMIZERS["Adam"], fewest=100)
    assert elements_of(optimizer, "exp_avg") == [128, 64, 224, 7, 21, 3]
    assert optimizer.state_dict()["state"][0]["exp_avg"].shape == (64, 4)


def test_state_that_the_rule_needs_at_once_stays_whole_with_a_warning():
    def muon(weights):
        return torch.optim.Muon([weight for weight in weights if weight.ndim == 2])

    with pytest.warns(
        UserWarning, match="state for 3 weights, such as net.0.weight, is not sharded"
    ):
        assert elements_of(compiled(muon), "momentum_buffer") == [256, 448, 21]


def test_one_process_holds_everything():
    model, options = model_for(0), options_for(0)
    options.Distributed.disable()
    optimizer = OPTIMIZERS["Adam"](model.parameters())
    poptorch.trainingModel(model, options, optimizer)(*joint_batch(0))
    assert elements_of(optimizer, "exp_avg") == [256, 64, 448, 7, 21, 3]


if __name__ == "__main__":
    warnings.simplefilter("error")
    work(int(sys.argv[1]), Path(sys.argv[2]))
