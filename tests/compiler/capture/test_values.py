"""Python that looks at tensors' values, or draws its own."""

import collections
import copy
import math
import random
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.oracle import Loss, assert_infers_as_eager, assert_trains_as_eager

READS = {
    "branch": lambda x: x if x.sum() > 0 else -x,
    "item": lambda x: x / x.abs().max().item(),
    "float": lambda x: x * float(x[0]),
    "tolist": lambda x: x * x.tolist()[0],
    "numpy": lambda x: x * x.numpy()[0],
    "asarray": lambda x: x * np.asarray(x)[0],
    "equal": lambda x: x * torch.equal(x, x.abs()),
    "allclose": lambda x: x * torch.allclose(x, x.abs()),
    "contains": lambda x: x * (1 in x),
    "size": lambda x: torch.zeros(x[0].long()),
    "open-slice": lambda x: x[x[0].long() :],
    "unrelated-bounds": lambda x: x[x[0].long() : x[1].long() + 1],
    "draw": lambda x: x if torch.rand([]) < 0.5 else -x,
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_is_refused_at_the_users_line(read):
    with pytest.raises(poptorch.Error) as refusal:
        poptorch.inferenceModel(read)(torch.tensor([1.0, 2.0]))
    assert f"{__file__}:{read.__code__.co_firstlineno}" in str(refusal.value)


def test_constants_can_be_read():
    table = torch.tensor([2, 0, 1])

    def model(x):
        made = torch.arange(3) * 2
        y = x[made.tolist()[1]] * made.numpy().sum() + torch.from_numpy(table.numpy() + 1)
        return y[table[0] :] if made.any() else y

    assert_infers_as_eager(model, torch.randn(3, 3))


def test_a_tensor_is_made_from_a_list_of_tensors():
    def model(x):
        return torch.tensor([[x[0], 2], [x.sum(), x.argmax()]]), x.new_tensor([x.argmin()])

    assert_infers_as_eager(model, torch.randn(3))


@pytest.mark.parametrize("container", [collections.deque, set, lambda items: (x for x in items)])
def test_tensors_in_an_opaque_container_are_refused(container):
    for model, argument in (
        (lambda x: container([x + 1]), torch.ones(1)),
        (lambda items: sum(items), container([torch.ones(1)])),
    ):
        with pytest.raises(poptorch.Error, match="Convert it to a list"):
            poptorch.inferenceModel(model)(argument)


def test_printing_says_what_is_known(capsys):
    def model(x):
        print(x, f"{x.sum():.3f}", torch.arange(2), f"{torch.tensor(0.5):.2f}", sep="\n")
        return x + 1

    assert poptorch.inferenceModel(model)(torch.ones(1)) == 2
    assert capsys.readouterr().out.splitlines() == [
        "tensor(<traced>, size=(1,), dtype=torch.float32)",
        "tensor(<traced>, size=(), dtype=torch.float32)",
        "tensor([0, 1])",
        "0.50",
    ]


@pytest.mark.parametrize(
    "check",
    [
        lambda x: torch._assert_async((x > 0).all(), "failed"),
        lambda x: torch._check_tensor_all(x > 0),
        lambda x: torch.distributions.Normal(x, x, validate_args=True),
    ],
)
def test_a_value_check_is_made_on_every_run(check):
    runner = poptorch.inferenceModel(lambda x: (check(x), x + 1)[1])
    assert runner(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(poptorch.Error, match="failed"):
        runner(torch.tensor([1.0, -1.0]))


def raises_if_negative(x):
    if x is not None and x.min() < 0:
        raise ValueError(f"{x.min().item()} is negative")


def raises_unless_small(x):
    if not 0 <= x.min() <= 1 or (x > 5).any().item():
        raise ValueError


def returns_if_unchanged(x):
    if torch.equal(x, x.abs()):
        return
    raise ValueError


GUARDS = [
    *(raises_if_negative, raises_unless_small, returns_if_unchanged),
    # Compiled here, since pytest rewrites the asserts of this file.
    types.FunctionType(
        compile("def f(x): assert x.allclose(x.abs())", "", "exec").co_consts[0], {}
    ),
]


@pytest.mark.parametrize("guard", GUARDS)
def test_a_branch_that_only_raises_is_checked_on_every_run(guard):
    runner = poptorch.inferenceModel(lambda x: (guard(x), x + 1)[1])
    assert runner(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(poptorch.Error, match=rf"(?s)own check.*{guard.__name__}"):
        runner(torch.tensor([1.0, -1.0]))


def test_a_number_is_not_guessed_for_a_branch_that_raises():
    def model(x):
        if math.isnan(x.sum()):
            raise ValueError
        return x

    with pytest.raises(poptorch.Error, match="reads a tensor's value"):
        poptorch.inferenceModel(model)(torch.ones(2))


def assigned(x, i):
    x[i : i + 2] = x[:2] * 2
    x[i, 1] = 9
    x[:, i] += 1
    return x


def written_through(x, i):
    x[i][i].add_(5)
    x[i : i + 2].mul_(2)
    return x


def base_written_later(x, i):
    row, rows = x[i], x[i : i + 2]
    x.add_(1)
    row.neg_()
    i += 1
    x.mul_(3)
    return rows + row


INDEXED = {
    "row": lambda x, i: x[i],
    "window": lambda x, i: x[i : i + 4],
    "window-before": lambda x, i: x[i + 1 - 1 : 3 + i],
    "from-the-end": lambda x, i: x[i - 8 : i - 6],
    "stepped": lambda x, i: x[None, ..., i : i + 4 : 2],
    "scaled": lambda x, i: x[i * 2 : (i + 1) * 2],
    "spelled-twice": lambda x, i: x[i.view(1)[0].int() : i.view(1)[0].int() + 2],
    "both-axes": lambda x, i: x[i : i + 2, -1 - i],
    "with-a-list": lambda x, i: x[[0, 3], i],
    "narrow": lambda x, i: x.narrow(-1, i - 7, 4),
    "select": lambda x, i: torch.select(x, 1, i),
    "assigned": assigned,
    "written-through": written_through,
    "base-written-later": base_written_later,
}


@pytest.mark.parametrize("index", INDEXED.values(), ids=INDEXED)
def test_a_tensor_may_say_where(index):
    class Model(nn.Linear):
        def forward(self, x, i):
            y = index(super().forward(x), i.clone())
            return y, poptorch.identity_loss(y.sin(), "mean")

    assert_trains_as_eager(Model(3, 8), [(torch.randn(8, 3), torch.tensor(i)) for i in (0, 3, 1)])


@pytest.mark.parametrize("start", [5, -2, -9])
def test_a_window_out_of_range_fails_the_call(start):
    runner = poptorch.inferenceModel(lambda x, i: x[i : i + 4])
    assert runner(torch.arange(8), torch.tensor([4])).tolist() == [4, 5, 6, 7]
    with pytest.raises(IndexError, match="out of range"):
        runner(torch.arange(8), torch.tensor([start]))


def test_a_queue_is_filled_at_its_pointer():
    class Queue(nn.Linear):
        def forward(self, x):
            y = super().forward(x) + self.rows.sum(0)
            self.rows[self.at : self.at + 2] = y.detach()
            self.at.add_(2).remainder_(4)
            return y

    queue = Queue(3, 3)
    queue.register_buffer("rows", torch.zeros(4, 3))
    queue.register_buffer("at", torch.tensor(0))
    assert_trains_as_eager(Loss(queue), [tuple(torch.randn(2, 2, 3)) for _ in range(3)])


def test_tensors_may_be_made_on_the_ipu():
    def model(x):
        made = torch.ones(2, device="ipu") + torch.arange(2, device=x.device)
        moved = torch.tensor([1, 2], device=torch.device("ipu:0")) + torch.ones(2).to("ipu")
        return x.ipu() + made + moved

    assert_close(poptorch.inferenceModel(model)(torch.zeros(2)), torch.tensor([3.0, 5.0]))


GLOBAL = {random: random.random.__self__, np.random: np.random.mtrand._rand}
OWN = {"python": random.Random(0), "numpy": np.random.default_rng(0)}


@pytest.mark.parametrize("source", [random, np.random, *OWN.values()], ids=["random", "np", *OWN])
def test_a_python_draw_is_made_on_each_call_but_not_by_compile(source):
    runner = poptorch.inferenceModel(lambda x: x + source.random())
    twin, x = copy.deepcopy(GLOBAL.get(source, source)), torch.zeros((), dtype=torch.float64)
    runner.compile(x)
    assert [runner(x).item() for _ in range(3)] == [twin.random() for _ in range(3)]
    assert source.random() == twin.random()


SEEDED = {
    "factories": lambda x: x + torch.rand(x.shape) + torch.randint(9, (8,)) + torch.randperm(8),
    "like": lambda x: x + torch.randn_like(x.t()).t(),
    "in place": lambda x: x.clone().normal_() + x,
    "dropout": lambda x: torch.nn.functional.dropout(x, 0.5),
    "constant probabilities": lambda x: x + torch.multinomial(torch.ones(8), 8),
}


@pytest.mark.parametrize("name", SEEDED)
def test_draws_after_a_seed_in_forward_are_eagers(name):
    def function(x):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            fixed = SEEDED[name](x)
        return fixed, torch.rand(4)

    scorer, free = poptorch.inferenceModel(function), set()
    for rows in (2, 2, 3, 4):
        x = torch.rand(rows, 8)
        fixed, other = scorer(x)
        torch.testing.assert_close(fixed, function(x)[0])
        free.add(tuple(other.tolist()))
    assert len(free) == 4


def test_a_seeded_draw_that_depends_on_an_input_is_refused():
    scorer = poptorch.inferenceModel(lambda x: (torch.manual_seed(0), x.bernoulli())[1])
    with pytest.raises(poptorch.Error, match="seeds torch's generator"):
        scorer(torch.ones(2) / 2)


def test_tracing_torchs_own_draws_does_not_warn_or_move_its_generator():
    before = torch.get_rng_state()
    with warnings.catch_warnings(action="error"):
        poptorch.inferenceModel(nn.Dropout()).compile(torch.ones(4))
    assert torch.equal(torch.get_rng_state(), before)
