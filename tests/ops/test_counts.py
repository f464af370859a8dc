"""Sizes that depend on data follow eager PyTorch at every count, and compile once."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.oracle import assert_trains_as_eager, sgd
from tests.versions import recompiling_on_oldest_torch


@pytest.fixture(autouse=True)
def _unfused(monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", "never")


def masks(size=7, counts=(4, 0, 7, 1, 2)):
    return [torch.randperm(size) < count for count in counts]


def written(x, mask):
    y, rows = x.clone(), x[mask]
    rows[:, 1] *= 2
    y[mask] = rows.tanh()
    y[mask, 0] = 5
    return y


def attention(x, mask):
    rows = x[mask]
    return (rows @ x[~mask].T).softmax(-1) @ x[~mask], (rows @ rows.T).log_softmax(0)


def distinct(x, mask):
    numbers = (x.detach() * mask[:, None]).round()
    options = {"return_inverse": True, "return_counts": True}
    flat, rows = numbers.unique(**options), numbers.long().unique(dim=0, **options)
    return *flat, *rows, *numbers.unique_consecutive(**options), numbers[mask].unique()


CASES = {
    "rows": lambda x, mask: (x[mask], x.T[:, mask], x[mask, 1], x[mask].sum(), x[mask].mean(0)),
    "select": lambda x, mask: (x.masked_select(mask[:, None] & (x > 0)).exp(), x[x > 0]),
    "positions": lambda x, mask: (mask.nonzero(), *torch.where(mask[:, None] & (x > 0))),
    "reshapes": lambda x, mask: (x[mask].T.reshape(-1).cumsum(0), x[mask].flip(0).repeat(2, 1)),
    "joins": lambda x, mask: (torch.cat([x[mask], x, x[~mask]]), functional.pad(x[mask], [1] * 4)),
    "sorted": lambda x, mask: (*x[mask].sort(0), x[mask].sort(0, descending=True)[0]),
    "twice": lambda x, mask: x[mask][x[mask][:, 0] > 0] * len(x[mask]),
    "equal-masks": lambda x, mask: x[mask] * x.cos()[mask.int() > 0],
    "repeats": lambda x, mask: (x.repeat_interleave(mask * 3, 0), mask.long().bincount()),
    "loop": lambda x, mask: poptorch.for_loop(4, lambda y: [y - y.mean(0).sin()], [x[mask]])[0],
    "in-a-loop": lambda x, mask: poptorch.for_loop(3, lambda y: [y + y[y > 0].sum() / 30], [x])[0],
    "halves": lambda x, mask: (x.repeat(2, 1)[mask.repeat(2)].sum(1), x * (len(x[mask]) // 2)),
    "spread": lambda x, mask: (x[mask].var(0), x[mask].std()),
    "written": written,
    "attention": attention,
    "distinct": distinct,
}


def with_gradient(function):
    def run(x, mask):
        x = x.detach().requires_grad_()
        results = function(x, mask)
        results = list(results) if isinstance(results, tuple) else [results]
        if terms := [y.sin().sum() for y in results if y.requires_grad]:
            results += torch.autograd.grad(terms, x)
        return [y.detach() for y in results]

    return run


def assert_follows_eager(function, batches, compilations):
    compiled = poptorch.inferenceModel(function)
    for batch in batches:
        assert_close(compiled(*batch), function(*batch), equal_nan=True)
    assert len(compiled._traces.entries) == compilations


@pytest.mark.parametrize(
    "name", [recompiling_on_oldest_torch(x) if x == "attention" else x for x in CASES]
)
def test_one_compilation_serves_every_count(name):
    batches = [(torch.randn(7, 3), mask) for mask in masks()]
    assert_follows_eager(with_gradient(CASES[name]), batches, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rows", "joins", "repeats", "attention"])
def test_the_batch_may_vary_too(name):
    batches = [(torch.randn(n, 3), torch.rand(n) < 0.5) for n in (7, 9, 12, 5)]
    assert_follows_eager(with_gradient(CASES[name]), batches, 2)


def test_a_selection_is_padded_back_to_a_length_that_varies():
    def function(x, mask):
        return functional.pad(x[mask], (0, x.shape[0] - x[mask].shape[0]))

    compiled = poptorch.inferenceModel(function)
    for length, count in ((8, 8), (9, 9), (10, 3), (7, 7), (12, 0)):
        batch = torch.randn(length), *masks(length, [count])
        assert_close(compiled(*batch), function(*batch))


def test_one_compilation_draws_from_selections_of_every_length():
    def draw(weights, mask):
        return torch.multinomial(weights[mask], 1)

    batches = [(torch.eye(7)[6], torch.arange(7) >= first) for first in (3, 1, 5)]
    assert_follows_eager(draw, batches, 1)


def branch(x, mask):
    rows = x[mask]
    return rows.amax(0) if rows.shape[0] > 0 else x[0]


PYTHON = {
    "branch": (branch, 2),
    "squeeze": (lambda x, mask: x[mask.nonzero().squeeze()], 2),
    "first-three": (lambda x, mask: x[mask][:3], 4),
    "every-other": (lambda x, mask: x[mask][::2], 4),
    "diagonal": (lambda x, mask: x[mask].diagonal(2), 2),
    "at-least-one": (lambda x, mask: x / torch.sym_max(len(x[mask]), 1), 2),
    "each-row": (lambda x, mask: sum((row * i for i, row in enumerate(x[mask])), x[0]), 5),
}


@pytest.mark.parametrize(("function", "compilations"), PYTHON.values(), ids=list(PYTHON))
def test_a_count_that_breaks_an_assumption_compiles_again_once(function, compilations):
    batches = [(torch.randn(7, 3), mask) for mask in masks() * 2]
    assert_follows_eager(function, batches, compilations)


def test_repeats_outgrow_their_capacity():
    batches = [(torch.randn(3), torch.tensor([n, 0, 2])) for n in (20, 100, 7, 150)]
    assert_follows_eager(torch.repeat_interleave, batches, 2)


class Neighbours(nn.Linear):
    def forward(self, x, adjacency):
        sources, targets = adjacency.nonzero().T
        return x.index_add(0, targets, super().forward(x[sources]))


def test_a_sparse_selection_takes_little_room_until_it_needs_more(tmp_path):
    model, x = Neighbours(64, 64).double(), torch.randn(100, 64).double()
    compiled, room = poptorch.inferenceModel(model), []
    sparse, other, dense = (torch.rand(100, 100) < share for share in (0.01, 0.02, 0.9))
    for adjacency in (sparse, other, dense):
        assert_close(compiled(x, adjacency), model(x, adjacency))
        room.append(compiled._latest.programs["forward"].activation_bytes)
        if adjacency is sparse:
            compiled.save(tmp_path / "model.poptorch")
    assert room[0] == room[1] < room[2] / 8
    assert_close(poptorch.load(tmp_path / "model.poptorch")(x, dense), model(x, dense))


def test_bincount_may_outgrow_its_minlength():
    batches = [(torch.tensor([0, top, 1]),) for top in (2, 3, 9, 5)]
    assert_follows_eager(lambda x: x.bincount(minlength=4), batches, 2)


def test_a_shape_that_fits_only_the_true_count():
    def in_fours(x, mask):
        return x[mask].view(4, -1).sum(0)

    def scaled(x, mask, factors):
        return x[mask] * factors

    assert_follows_eager(in_fours, [(torch.randn(15), mask) for mask in masks(15, (8, 12))], 2)
    compiled = poptorch.inferenceModel(scaled)
    for mask, count in zip(masks(counts=(3, 5, 1)), (3, 5, 4), strict=True):
        batch = torch.randn(7), mask, torch.randn(count)
        assert_close(compiled(*batch), scaled(*batch))


def test_counts_reach_python_state_and_results():
    class Counting(nn.Module):
        def forward(self, x, mask):
            self.rows, self.count = x[mask], x[mask].shape[0]
            return len(self.rows)

    model = Counting()
    compiled = poptorch.inferenceModel(model)
    for mask in masks(counts=(3, 0, 5)):
        x = torch.randn(7)
        assert compiled(x, mask) == model.count == mask.sum() and type(model.count) is int
        assert_close(model.rows, x[mask])


def test_sizes_that_do_not_fit_raise_as_in_eager():
    compiled = poptorch.inferenceModel(lambda x, a, b: x[a] + x[b])
    x, (three, other, four) = torch.randn(7), masks(counts=(3, 3, 4))
    assert_close(compiled(x, three, other), x[three] + x[other])
    with pytest.raises(RuntimeError, match=r"size|broadcast"):
        compiled(x, three, four)
    assert_close(compiled(x, four, four), 2 * x[four])


class Labelled(nn.Module):
    """Trains on the rows that have a label."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv1d(2, 2, 2), nn.Linear(4, 3)

    def forward(self, x, labels):
        scores = self.head(self.stem(x[labels >= 0]).flatten(1))
        return scores, functional.cross_entropy(scores, labels[labels >= 0], reduction="sum")


def labelled(mask):
    # What is not selected must not reach a gradient, whatever it holds.
    x = torch.randn(len(mask), 2, 3).where(mask[:, None, None], torch.nan)
    return x, torch.randint(3, mask.shape).where(mask, -1)


@pytest.mark.parametrize("fusion", ["never", "always"])
def test_training_follows_eager(fusion, monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", fusion)
    options = poptorch.Options().outputMode(poptorch.OutputMode.All)
    trainer = assert_trains_as_eager(Labelled(), map(labelled, masks()), options=options)
    assert len(trainer._traces.entries) == 1


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(128, 128) for _ in range(2))

    def forward(self, x, mask):
        y = x.clone()
        for expert, chosen in zip(self.experts, (mask, ~mask), strict=True):
            y[chosen] = expert(y[chosen]).tanh()
        return functional.mse_loss(y, x)


@pytest.mark.parametrize("fusion", ["never", "always"])
def test_wide_layers_multiply_only_the_selected_rows(fusion, monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", fusion)
    trainer = assert_trains_as_eager(Routed(), [(torch.randn(7, 128), mask) for mask in masks()])
    assert "MatMul" not in {node.op for node in trainer._latest.portable.programs["gradient"].nodes}


def test_a_guess_does_not_raise_the_models_own_error():
    def checked(x, mask):
        if len(x[mask]) == 3:
            raise ValueError("three")
        return x[mask]

    x, (two, three) = torch.randn(7), masks(counts=(2, 3))
    compiled = poptorch.inferenceModel(checked)
    assert_close(compiled(x, two), x[two])
    with pytest.raises(ValueError, match="three"):
        compiled(x, three)


def test_the_cache_holds_programs_for_counts_and_sizes_that_vary(tmp_path):
    options = poptorch.Options().enableExecutableCaching(str(tmp_path))
    for _ in range(2):
        compiled = poptorch.inferenceModel(branch, options.clone())
        for rows, count in ((7, 3), (9, 4), (8, 0), (5, 5)):
            batch = torch.randn(rows, 3), *masks(rows, [count])
            assert_close(compiled(*batch), branch(*batch))
    assert [entry.provenance for entry in compiled._traces.entries].count("Cache: hit") == 2


def test_micro_batches_may_differ_in_their_counts():
    model, batches = Labelled(), list(map(labelled, masks(counts=(4, 0, 7, 1))))
    reference, expected = copy.deepcopy(model), []
    optimizer = sgd(reference.parameters())
    for pair in (batches[:2], batches[2:]):
        optimizer.zero_grad()
        for batch in pair:
            scores, loss = reference(*batch)
            (loss / 2).backward()
            expected.append(scores)
        optimizer.step()
    options = poptorch.Options().deviceIterations(2).outputMode(poptorch.OutputMode.All)
    options.Training.gradientAccumulation(2)
    trainer = poptorch.trainingModel(model, options, sgd(model.parameters()))
    scores, _ = trainer(*map(torch.cat, zip(*batches, strict=True)))
    assert_close(scores, torch.cat(expected))
    assert_close(model.state_dict(), reference.state_dict())


def test_micro_batches_that_take_other_branches_are_refused():
    compiled = poptorch.inferenceModel(branch, poptorch.Options().deviceIterations(2))
    with pytest.raises(poptorch.Error, match=r"(?s)depends on the data.*x\[mask\].*same branches"):
        compiled(torch.randn(14, 3), torch.cat(masks(counts=(3, 0))))


def test_a_drawn_mask_selects_the_same_rows_in_both_passes():
    def sample(x):
        return x[torch.rand(len(x)) < 0.5]

    x = torch.arange(200.0)
    compiled = poptorch.inferenceModel(with_gradient(lambda x, _: sample(x)))
    (rows, grad), (others, _) = compiled(x, None), compiled(x, None)
    assert 60 < len(rows) < 140 and not rows.equal(others)
    assert_close(grad, x.cos() * torch.isin(x, rows))


def test_a_saved_step_serves_other_counts(tmp_path):
    first, second = map(labelled, masks(counts=(4, 2)))
    trainer = poptorch.trainingModel(Labelled())
    trainer(*first)
    trainer.save(tmp_path / "model.poptorch")
    assert_close(poptorch.load(tmp_path / "model.poptorch")(*second), trainer(*second))
    with pytest.raises(poptorch.Error, match="shape of a result depends on the data"):
        trainer.exportStep(tmp_path / "step")
