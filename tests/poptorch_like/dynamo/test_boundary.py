"""Layouts, writes and aliases of the tensors that enter and leave a compiled graph."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from tests.poptorch_like.dynamo.compiling import compiled, torch_operators

LAYOUTS = {
    "contiguous": lambda x: x[:4, :6].clone(),
    "transposed": lambda x: x[:6, :4].clone().t(),
    "sliced": lambda x: x[1:5, 1:7],
    "stepped": lambda x: x[::2, 1:7],
    "expanded": lambda x: x[:1, :6].expand(4, 6),
    "empty": lambda x: x[:0, :6],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_argument_is_read_where_it_lies(layout):
    def function(x, w):
        return (x * w).sin() @ w, x + 1

    base, w = torch.randn(8, 8, requires_grad=True), torch.randn(6, requires_grad=True)
    x, ours = LAYOUTS[layout](base), compiled(function)
    ours(x, w)
    with torch_operators() as operators:
        results = ours(x, w)
    expected = function(x, w)
    assert not {"copy_", "clone"}.intersection(operators)
    assert_close(results, expected, check_stride=layout != "empty")
    assert_close(
        *(
            torch.autograd.grad(a.sum() + b.square().sum(), (base, w), retain_graph=True)
            for a, b in (results, expected)
        )
    )


def _written_through_a_view(x, y):
    x[1:3].mul_(y[0])
    return x.sin()


def _written_after_use(x, y):
    z = x.relu() * y
    x.add_(1)
    return z


def _written_without_gradients(x, y):
    with torch.no_grad():
        x.mul_(0.5)
    return x * y


def _views_of_one_result(x, y):
    z = x * y
    return z, z[1], z.t(), z.detach()[2:], z


def _overlapping_slices(x, y):
    z = (x * y).exp()
    return z[:3], z[1:]


FUNCTIONS = {
    "itself": lambda x, y: (x, x + y),
    "view-of-argument": lambda x, y: (x[1:, ::2], x.t(), y.detach(), x * y),
    "only-a-view": lambda x, y: x.unsqueeze(1),
    "expanded-result": lambda x, y: (x * y).sum(0).expand(3, 6),
    "slice-of-result": lambda x, y: (x * y)[:, 2],
    "views-of-one-result": _views_of_one_result,
    "overlapping-slices": _overlapping_slices,
    "equal-results": lambda x, y: (x + y, x + y, x.clone()),
    "constant": lambda x, y: (torch.ones(3), x * y),
    "other-dtype": lambda x, y: (x.view(torch.int32), x * y),
    "written": lambda x, y: x.mul_(y).relu_(),
    "written-through-a-view": _written_through_a_view,
    "written-after-use": _written_after_use,
    "written-without-gradients": _written_without_gradients,
    "overwritten": lambda x, y: x.copy_(y * 2) + 1,
    "swapped": lambda x, y: (t := x.clone(), x.copy_(y), y.copy_(t))[0],
}


def _facts(tensors):
    """What a caller can tell about these tensors, other than their values."""
    pairs = itertools.combinations(tensors, 2)
    return (
        [(x.stride(), x.requires_grad) for x in tensors],
        [
            (a is b, a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr())
            for a, b in pairs
        ],
    )


@pytest.mark.parametrize(
    ("layout", "trains"),
    [
        pytest.param("contiguous", "", marks=pytest.mark.slow),
        ("transposed", "xy"),
        ("stepped", "y"),
    ],
    ids=["plain", "both-train", "one-trains"],
)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_writes_and_aliases_are_eagers(name, layout, trains, log):
    function, seen = FUNCTIONS[name], []
    given = torch.randn(2, 8, 8)
    for each in (compiled(function), function):
        leaves = [x.clone().requires_grad_(n in trains) for x, n in zip(given, "xy", strict=True)]
        args = [LAYOUTS[layout](leaf * 1) for leaf in leaves]
        results = each(*args)
        tensors = [*args, *(results if isinstance(results, tuple) else [results])]
        were_written = [x._version > 0 for x in args]
        if trains:
            sum(x.square().sum() for x in tensors if x.requires_grad).backward()
        seen.append((tensors, [leaf.grad for leaf in leaves], _facts(tensors), were_written))
    assert_close(*seen)
    assert not log.left_to_torch


def test_a_result_may_be_written_before_the_backward_pass():
    def function(x):
        return x.sin() * 2

    x = torch.randn(5, requires_grad=True)
    assert_close(
        *(torch.autograd.grad(f(x).relu_().sum(), x) for f in (compiled(function), function))
    )


def test_arguments_that_come_to_share_written_memory_give_eagers_result(log):
    def function(x, y):
        x.add_(1)
        return x * y

    ours = compiled(function)
    for second in (slice(4, 8), slice(2, 6), slice(4, 8)):
        memory, expected = torch.arange(8.0), torch.arange(8.0)
        assert_close(ours(memory[:4], memory[second]), function(expected[:4], expected[second]))
        assert_close(memory, expected)
    assert len(log.left_to_torch) == 1


def test_an_argument_that_is_transposed_in_place_stays_so():
    def function(x):
        y = x + 1
        x.t_()
        return x @ y

    x = torch.randn(2, 3)
    expected = x.clone()
    assert_close((compiled(function)(x), x), (function(expected), expected))


def test_attention_has_the_strides_that_eager_gives_it(log):
    def function(x):
        heads = x.view(2, 5, 2, 8).transpose(1, 2)
        attended = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
        return attended, attended.transpose(1, 2).view(2, 5, 16) * 2

    x = torch.randn(2, 5, 16, requires_grad=True)
    ours, eager = compiled(function)(x), function(x)
    assert_close(ours, eager, check_stride=True)
    assert_close(*(torch.autograd.grad(y.sin().sum(), x) for _, y in (ours, eager)))
    assert not log.left_to_torch
