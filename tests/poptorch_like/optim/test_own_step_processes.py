"""An optimizer's own step in two real processes. Run as a script, this file is one of them."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.poptorch_like.optim.test_own_step import Choice, adagrad
from tests.runtime.test_processes import run_in_two_processes

OPTIMIZERS = {
    "own step": adagrad,
    "compiled": lambda model: torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.5),
}
SIGNS = torch.tensor([[1.0, 1], [1, -1], [-1, -1]])
"""For each update, the branch that each process takes."""


def model_for(seed):
    torch.manual_seed(seed)
    return Choice()


def batch_for(update, rank):
    generator = torch.Generator().manual_seed(2 * update + rank)
    x, y = torch.randn(4, 3, generator=generator), torch.randn(4, 2, generator=generator)
    return x.abs() * SIGNS[update, rank], y


def work(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    options, weights = poptorch.Options(), {}
    options.Distributed.configureProcessId(rank, 2).timeout(60)
    for name, make in OPTIMIZERS.items():
        model = model_for(rank)
        trainer = poptorch.trainingModel(model, options, make(model))
        for update in range(len(SIGNS)):
            trainer(*batch_for(update, rank))
        weights[name] = model.state_dict()
    torch.save(weights, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_processes_that_take_different_branches_train_as_one(tmp_path, monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", "never")
    first, second = run_in_two_processes(__file__, tmp_path)
    assert_close(first, second, rtol=0, atol=0)
    for name, make in OPTIMIZERS.items():
        reference = model_for(0)
        optimizer = make(reference)
        for update in range(len(SIGNS)):
            optimizer.zero_grad()
            for rank in range(2):
                (reference(*batch_for(update, rank)) / 2).backward()
            optimizer.step()
        assert_close(first[name], reference.state_dict())


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]))
