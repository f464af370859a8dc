"""Sparse embeddings follow an eager loop, and their updates cost only the rows that they touch."""

import copy
import functools

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import poptorch_like as poptorch
import poptorch_like.functional as cf
from tests.poptorch_like.optim.test_torch_rules import through_a_file

LENGTH = 3000
OPTIMIZERS = {
    "SGD": functools.partial(optim.SGD, lr=0.5),
    "Adagrad": functools.partial(optim.Adagrad, lr=0.1, lr_decay=0.1, eps=1e-3),
    "SparseAdam": functools.partial(optim.SparseAdam, lr=0.1, betas=(0.8, 0.9), eps=1e-3),
}
each_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=list(OPTIMIZERS))


@pytest.fixture(autouse=True, scope="module")
def _after_torch_compile():
    """Its first use wraps `SparseAdam.step`, which must keep its compiled rule."""
    torch.compile(torch.neg, backend="eager")(torch.ones(1))


class Lookup(nn.Module):
    """The table is used twice. A row that only has a gradient of zero still counts as touched."""

    def __init__(self, **options):
        super().__init__()
        self.table, self.head = nn.Embedding(LENGTH, 4, sparse=True, **options), nn.Linear(4, 1)

    def embed(self, ids):
        return self.table(ids[:, :2]).sum(1) * self.table(ids[:, 2]) + 0 * self.table(ids[:, 3])

    def forward(self, ids, y):
        return nn.functional.mse_loss(self.head(self.embed(ids)), y)


class Bags(Lookup):
    def __init__(self, **options):
        super().__init__()
        self.table = nn.EmbeddingBag(LENGTH, 4, sparse=True, **options)

    def embed(self, ids):
        if self.table.mode == "mean":
            return self.table(ids)
        offsets, weights = torch.arange(len(ids)) * 3, (ids.flatten() % 3).float()
        return self.table(ids.flatten(), offsets, per_sample_weights=weights)


def batch(rows=8):
    """Few distinct indices, so that they repeat. They include the first and the last."""
    return (torch.randint(-6, 6, (rows, 4)) % LENGTH), torch.randn(rows, 1)


class Run:
    def __init__(self, make, model=None, options=None, parts=1):
        self.model, self.parts = model or Lookup(), parts
        self.reference = copy.deepcopy(self.model)
        self.ours, self.theirs = (
            [make([each.table.weight]), optim.Adam(each.head.parameters())]
            for each in (self.model, self.reference)
        )
        options = options or poptorch.Options()
        options.Training.gradientAccumulation(parts // options.replication_factor)
        self.trainer = poptorch.trainingModel(self.model, options, self.ours)
        self.before_step = lambda: None

    def step(self, *batches, **tolerances):
        for ids, y in batches or (batch(), batch(), batch()):
            self.trainer(ids, y)
            self.reference.zero_grad()
            for part in zip(ids.chunk(self.parts), y.chunk(self.parts), strict=True):
                (self.reference(*part) / self.parts).backward()
            self.before_step()
            with torch.sparse.check_sparse_tensor_invariants(False):
                for optimizer in self.theirs:
                    optimizer.step()
            self.check(**tolerances)

    def check(self, **tolerances):
        assert_close(self.model.state_dict(), self.reference.state_dict(), **tolerances)
        ours, theirs = (
            {key: torch.as_tensor(value).to_dense() for key, value in state.items()}
            for state in (
                self.ours[0].state[self.model.table.weight],
                self.theirs[0].state[self.reference.table.weight],
            )
        )
        assert_close(ours, theirs, check_dtype=False, **tolerances)

    def assert_costs_only_its_rows(self):
        """Only the table and its moments have its size: no other slot, and no computed value."""
        entry = self.trainer._latest
        large = (x for x in entry.executable.slots.values() if LENGTH in x.type.shape)
        assert {slot.role.name for slot in large} <= {"WEIGHT", "MOMENT"}
        assert all(each.activation_bytes < LENGTH * 8 for each in entry.programs.values())


@each_optimizer
@pytest.mark.parametrize("fusion", ["always", "never"])
def test_an_update_touches_only_its_rows(make, fusion, monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", fusion)
    run = Run(make, Lookup(padding_idx=-2), parts=2)
    run.step()
    run.step((torch.full((8, 4), LENGTH - 2), torch.randn(8, 1)))  # Nothing but padding.
    run.assert_costs_only_its_rows()
    assert "own step" not in run.trainer.summary()


@each_optimizer
@pytest.mark.parametrize("options", [{"mode": "mean", "padding_idx": 0}, {"mode": "sum"}], ids=str)
def test_bags(make, options):
    run = Run(make, Bags(**options))
    run.step()
    run.assert_costs_only_its_rows()


@pytest.mark.parametrize("name", ["SGD", "SparseAdam"])
def test_sizes_that_vary(name):
    run = Run(OPTIMIZERS[name], parts=2)
    run.step(*map(batch, (8, 12, 30, 6, 16)))
    assert len(run.trainer._traces.entries) == 2


@pytest.mark.usefixtures("memory")
@pytest.mark.parametrize("spread", ["replicas", "stages"])
def test_several_devices_a_running_mean_and_a_loss_scale(spread):
    model, options = Lookup(), poptorch.Options().useDevices(["cpu:0", "cpu:1"])
    options.Training.setAutomaticLossScaling(True)
    strategy = poptorch.MeanReductionStrategy.Running
    options.Training.setMeanAccumulationAndReplicationReductionStrategy(strategy)
    if spread == "replicas":
        options.replicationFactor(2)
    else:
        poptorch.BeginBlock(model.head, ipu_id=1)
    Run(OPTIMIZERS["SparseAdam"], model, options, parts=4).step()


@pytest.mark.parametrize("kind", ["norm", "value"])
def test_clipping_sees_the_sum_for_a_repeated_index(kind):
    run = Run(OPTIMIZERS["SGD"])
    cf.apply_gradient_clipping(run.trainer, kind, 0.05)

    def clip():
        run.reference.table.weight.grad = run.reference.table.weight.grad.to_dense()
        getattr(nn.utils, f"clip_grad_{kind}_")(run.reference.parameters(), 0.05)

    run.before_step = clip
    run.step()
    run.assert_costs_only_its_rows()


@each_optimizer
def test_a_bad_index_changes_nothing(make):
    run = Run(make)
    run.step(batch())
    ids, y = batch()
    with pytest.raises(IndexError):
        run.trainer(ids + 1000, y)
    run.check()
    run.step(batch())


def test_rows_that_forward_renormalizes():
    Run(OPTIMIZERS["SparseAdam"], Bags(mode="mean", max_norm=1.0)).step()


def test_momentum_moves_every_row_and_goes_on_from_a_sparse_velocity():
    run = Run(functools.partial(optim.SGD, lr=0.1, momentum=0.9))
    run.step()
    run.ours[0].load_state_dict(copy.deepcopy(run.theirs[0].state_dict()))
    run.step()


def test_sparse_adams_checkpoints_go_both_ways(tmp_path):
    run = Run(OPTIMIZERS["SparseAdam"], parts=2)
    run.step()
    saved = [through_a_file(each[0].state_dict()) for each in (run.ours, run.theirs)]
    run.ours[0].load_state_dict(saved[1])
    run.theirs[0].load_state_dict(saved[0])
    run.step()
    run.trainer.exportStep(tmp_path / "exported")
    run.trainer.save(tmp_path / "saved")
    loaded, data = poptorch.load(tmp_path / "saved"), batch()
    loaded(*data)
    run.step(data)
    assert_close(loaded.state_dict(), run.reference.state_dict())


class Lazy(optim.Optimizer):
    """Shrinks the rows that were looked up, whatever their gradients are."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        (weight,) = self.param_groups[0]["params"]
        weight[weight.grad.coalesce().indices()[0]] *= 0.9
        weight -= weight.grad


@pytest.mark.usefixtures("memory")
@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("make", [Lazy, OPTIMIZERS["SparseAdam"]], ids=["Lazy", "SparseAdam"])
def test_an_own_step_gets_a_sparse_gradient(make, hooked):
    run = Run(make, Lookup(padding_idx=1), parts=2)
    run.ours[1].register_step_post_hook(lambda *_: None)
    if hooked:
        run.model.table.weight.register_post_accumulate_grad_hook(lambda _: None)
    run.step()


def test_a_half_table_is_rounded_once():
    model = Lookup().bfloat16()
    expected = copy.deepcopy(model)
    expected.table.sparse = False
    ids, y = batch()
    for each in (model, expected):
        poptorch.trainingModel(each, optimizer=optim.SGD(each.parameters(), 0.5))(ids, y.bfloat16())
    # The dense gradient is rounded for each lookup, and the sparse one is not.
    assert_close(model.state_dict(), expected.state_dict(), rtol=2**-7, atol=2**-7)


class Selecting(Lookup):
    def embed(self, ids):
        return super().embed(ids) + self.table(ids[ids > 5] - 100).sum(0)


def test_indices_whose_number_depends_on_the_data():
    Run(OPTIMIZERS["SparseAdam"], Selecting()).step()


class Tied(Lookup):
    def embed(self, ids):
        return super().embed(ids) + self.table.weight[0]


def test_a_table_that_is_also_used_in_another_way_has_a_dense_gradient():
    Run(OPTIMIZERS["Adagrad"], Tied()).step()
    with pytest.raises(poptorch.Error, match=r"that of table\.weight is dense"):
        Run(OPTIMIZERS["SparseAdam"], Tied()).step()
