"""What torch runs between compiled parts, and what the log says of it."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import poptorch_like as poptorch
from tests.poptorch_like.dynamo.compiling import compiled, products, torch_operators


@torch.library.custom_op("tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() ** 2)


opaque.register_fake(torch.empty_like)
opaque.register_autograd(
    lambda ctx, grad: 2 * ctx.saved_tensors[0] * grad,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def _branch(x):
    return x.sin() if x.sum().item() > 0 else x.cos()


def _without_gradients(x):
    with torch.no_grad():
        scale = torch.special.bessel_j0(x * 2) + 1
    return x * scale


def _under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        y = opaque(x).float().round() @ torch.eye(4)
    return x * y + (y.dtype == torch.bfloat16)


def _through_complex_numbers(x):
    spectrum = torch.fft.fft(x)
    return (spectrum * torch.special.bessel_j0(x.detach()) * 2j).imag


MIDDLES = {
    "value": (_branch, None),
    "data-dependent-shape": (lambda x: x * x[x > 0].sum(), None),
    "factorisation": (lambda x: x + torch.linalg.det(x), "linalg_det"),
    "complex-result": (_through_complex_numbers, "bessel_j0"),
    "custom-op": (opaque, "opaque"),
    "without-gradients": (_without_gradients, "bessel_j0"),
    "under-autocast": (_under_autocast, "opaque"),
    "in-a-checkpoint": (
        lambda x: checkpoint(lambda y: opaque(y @ y), x, use_reentrant=False),
        "opaque",
    ),
    "in-vmap": (lambda x: torch.vmap(lambda row: row * row.diag().det())(x), "det"),
}


@pytest.mark.parametrize(("middle", "operator"), MIDDLES.values(), ids=list(MIDDLES))
def test_torch_runs_only_what_cannot_be_compiled(middle, operator, log):
    def function(x, w):
        return (middle(x @ w) @ w).square().sum()

    def step(each):
        loss = each(x, w)
        return loss, *torch.autograd.grad(loss, (x, w))

    x, w = (torch.randn(4, 4, dtype=torch.float64, requires_grad=True) for _ in range(2))
    ours = compiled(function)
    assert_close(step(ours), step(function))
    with torch_operators() as operators:
        step(ours)
    assert not products(operators)
    if operator:
        assert any(operator in line and __file__ in line for line in log.left_to_torch)
    else:
        assert any(__file__ in line for line in log.starting("Dynamo breaks"))


def test_an_operator_in_each_layer_is_logged_once(log):
    def function(x):
        for _ in range(4):
            x = opaque(x).tanh()
        return x

    x = torch.randn(3)
    assert_close(compiled(function)(x), function(x))
    assert len(log.left_to_torch) == 1


def test_a_sparse_gradient_stays_sparse(log):
    net, ids = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 2)), torch.tensor([1, 5])
    ours, eager = (torch.autograd.grad(f(ids).sum(), net[0].weight) for f in (compiled(net), net))
    assert ours[0].is_sparse
    assert_close(ours, eager)
    assert ["sparse" in line for line in log.left_to_torch] == [True]


def test_a_subclass_is_left_to_torch_only_if_it_computes_by_itself(log):
    class Labelled(nn.Parameter):
        pass

    ours, (a, b) = compiled(lambda x: x.sin() + 1), torch.randn(2, 3)
    assert_close(ours(Labelled(a)), a.sin() + 1)
    assert not log.left_to_torch
    pair = ours(TwoTensor(a.clone(), b.clone()))
    assert_close((pair.a, pair.b), (a.sin() + 1, b.sin() + 1))
    assert ["TwoTensor" in line for line in log.left_to_torch] == [True]


def test_a_float_that_keeps_changing_stops_compiling(log):
    def function(x, scale):
        return (x @ x * scale).tanh() @ x

    ours, x = compiled(function), torch.randn(3, 3)
    for scale in (0.1, 0.2, 0.3):
        assert_close(ours(x, scale), function(x, scale))
    before = log.compilations
    with torch_operators() as operators:
        results = [ours(x, scale) for scale in (0.4, 0.5)]
    assert_close(results, [function(x, scale) for scale in (0.4, 0.5)])
    assert log.compilations == before and not products(operators)


def test_sizes_that_follow_from_the_data_enter_the_next_part(log):
    def function(x):
        kept = x[x[:, 0] > 0]
        return functional.softmax(kept @ x.t(), 1).sum(0) * x.sum().item()

    ours = compiled(function, fullgraph=True)
    for count in (3, 5, 2, 4, 1, 0, 6):
        x = torch.rand(6, 2)
        x[count:] *= -1
        assert_close(ours(x), function(x))


def test_options_are_refused_and_a_mode_is_not():
    x = torch.ones(2)
    assert_close(compiled(lambda x: x + 1, mode="max-autotune")(x), x + 1)
    with pytest.raises(Exception, match="no options, but was given epilogue_fusion") as caught:
        compiled(lambda x: x + 2, options={"epilogue_fusion": True})(x)
    assert isinstance(caught.value.inner_exception, poptorch.Error)
