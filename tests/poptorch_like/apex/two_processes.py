"""The checks that each of two gloo processes runs. `test_parallel.py` starts them."""

import copy
import datetime
import json
import sys
import traceback
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch_like as poptorch
from poptorch_like.apex import amp, parallel
from poptorch_like.apex.optimizers import FusedAdam, FusedSGD
from tests.oracle import Loss, eager_step


def seeded(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))


def training_equals_one_process_on_the_joint_batch(rank):
    alone = Loss(network(0))
    model = Loss(parallel.convert_syncbn_model(network(rank)))
    wrapped = parallel.DistributedDataParallel(model, message_size=10, gradient_predivide_factor=8)
    ours, theirs = (FusedSGD(m.parameters(), lr=0.1, momentum=0.9) for m in (model, alone))
    for step in range(3):
        x, y = seeded(step, 8, 3), seeded(step + 9, 8, 2)
        eager_step(wrapped, ours, x.chunk(2)[rank], y.chunk(2)[rank])
        eager_step(alone, theirs, x, y)
    assert_close(model.state_dict(), alone.state_dict())


def statistics_weigh_uneven_and_empty_batches(rank):
    for sizes, offset in (([2, 5], 0), ([7, 0], 0), ([3, 4], 1e4)):
        x, weights = seeded(0, 7, 5, 3) + offset, seeded(1, 7, 5, 3)
        z, own = seeded(2, 7, 5, 3), x.split(sizes)[rank].clone().requires_grad_()
        synced = parallel.SyncBatchNorm(3, momentum=None, channel_last=True, fuse_relu=True)
        y = synced(own, z.split(sizes)[rank])
        y.backward(weights.split(sizes)[rank])
        plain, whole = nn.BatchNorm1d(3, momentum=None).double(), x.double().requires_grad_()
        expected = (plain(whole.mT).mT + z).relu()
        expected.backward(weights.double())
        assert_close(synced.state_dict(), plain.float().state_dict())
        if not offset:  # float32 cannot hold a mean of 1e4 to the tolerance of the outputs.
            assert_close(y, expected.float().split(sizes)[rank])
            assert_close(own.grad, whole.grad.float().split(sizes)[rank])


def a_group_of_one_is_local(rank):
    group = parallel.create_syncbn_process_group(1)
    x = seeded(rank, 4, 3)
    assert_close(parallel.SyncBatchNorm(3, process_group=group)(x), nn.BatchNorm1d(3)(x))
    assert distributed.get_world_size(parallel.create_syncbn_process_group(2)) == 2
    with pytest.raises(ValueError, match="must divide"):
        parallel.create_syncbn_process_group(3)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = (nn.Parameter(torch.ones(1)) for _ in range(3))

    def forward(self, x, both):
        y = x.clone().requires_grad_() * self.first
        return checkpoint(lambda y: y * self.second, y, use_reentrant=True) if both else y


def sums_once_despite_checkpoints_and_branches(rank):
    model = Branches()
    wrapped = parallel.DistributedDataParallel(model, gradient_average=False)
    wrapped(torch.tensor([2.0 + rank]), both=rank == 0).backward()
    assert (model.first.grad, model.second.grad, model.unused.grad) == (5, 2, None)


def reduction_can_be_suspended_and_copied(rank):
    original = parallel.DistributedDataParallel(Branches())
    for wrapped in (copy.deepcopy(original), original):
        wrapped.disable_allreduce()
        wrapped(torch.tensor([1.0 + rank]), both=False).backward()
        assert wrapped.module.first.grad == 1 + rank
        wrapped.enable_allreduce()
        wrapped(torch.tensor([1.0 + rank]), both=False).backward()
        assert wrapped.module.first.grad == 3


def half_gradients_can_be_summed_in_float32(rank):
    wrapped = parallel.DistributedDataParallel(Branches().half(), allreduce_always_fp32=True)
    wrapped(torch.tensor([49152.0]).half(), both=False).backward()
    assert wrapped.module.first.grad == 49152


def amp_masters_start_from_rank_0(rank):
    model = network(rank)
    optimizer = FusedAdam(model.parameters())
    amp.initialize(model, optimizer, opt_level="O2", verbosity=0)
    parallel.DistributedDataParallel(model)
    assert_close(list(amp.master_params(optimizer)), list(network(0).parameters()), rtol=0, atol=0)


def the_reducer_waits_to_be_told(rank):
    model = network(rank)
    model[1].running_mean.fill_(rank)
    reducer = parallel.Reducer(model)
    assert_close(model[0].weight, network(0)[0].weight)
    assert model[1].running_mean.tolist() == [rank] * 4
    (model[3].bias * rank).sum().backward()
    assert model[3].bias.grad.tolist() == [rank] * 2
    reducer.reduce()
    assert model[3].bias.grad.tolist() == [0.5] * 2
    listed = [torch.full((2, 3), 2.0 * rank).T, torch.tensor(4.0 * rank).double()]
    parallel.Reducer(listed).reduce()
    assert_close(listed, [torch.ones(3, 2), torch.tensor(2.0).double()])


def different_models_are_refused(rank):
    with pytest.raises(RuntimeError, match="rank 1 differ"):
        parallel.DistributedDataParallel(nn.Linear(2, 2 + rank))


def compiling_is_refused(rank):
    batch = seeded(0, 4, 3), seeded(1, 4, 2)
    with pytest.raises(poptorch.Error, match="replicationFactor"):
        poptorch.trainingModel(parallel.DistributedDataParallel(Loss(network(0))))(*batch)
    with pytest.raises(poptorch.Error, match="among 2 replicas"):
        poptorch.trainingModel(Loss(parallel.convert_syncbn_model(network(0))))(*batch)


CHECKS = [
    training_equals_one_process_on_the_joint_batch,
    statistics_weigh_uneven_and_empty_batches,
    a_group_of_one_is_local,
    sums_once_despite_checkpoints_and_branches,
    reduction_can_be_suspended_and_copied,
    half_gradients_can_be_summed_in_float32,
    amp_masters_start_from_rank_0,
    the_reducer_waits_to_be_told,
    different_models_are_refused,
    compiling_is_refused,
]


def main(rank, folder):
    """Write each check's traceback, or "passed", to `<rank>.json`."""
    store, patience = (folder / "store").as_uri(), datetime.timedelta(seconds=60)
    distributed.init_process_group("gloo", store, patience, world_size=2, rank=rank)
    outcomes = {}
    for check in CHECKS:
        try:
            check(rank)
            outcomes[check.__name__] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[check.__name__] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
