"""A compiled graph as a node among torch's own: what the user's backward pass may do with it."""

import contextlib
import threading

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch_like as poptorch
from poptorch_like.runtime.region import ActivationPool
from tests.poptorch_like.dynamo.compiling import (
    Wrapped,
    assert_same_gradients,
    compiled,
    gradients,
    products,
    torch_operators,
    twins,
)


def mlp(*extra):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), *extra, nn.Linear(8, 3))


def test_torch_computes_and_copies_nothing(fusion):
    net = nn.Sequential(
        *(nn.Conv2d(2, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(72, 3)),
    )
    model, eager = twins(Wrapped(net))
    x, seed = torch.randn(4, 2, 6, 6).to(memory_format=torch.channels_last), torch.randn(4, 3)
    for each in (model, eager):
        each(x).backward(seed)
        each.zero_grad()
    with torch_operators() as ours:
        model(x).backward(seed)
    with torch_operators() as theirs:
        eager(x).backward(seed)
    assert set(ours) <= {"empty", "detach", "slice", "as_strided"}
    assert {"addmm", "convolution"} <= products(theirs)
    assert_same_gradients(model, eager)
    assert_close(model.state_dict(), eager.state_dict())


def test_several_forward_passes_are_alive_at_once():
    model, eager = twins(Wrapped(mlp()))
    batches = torch.randn(3, 4096, 4)  # Large enough for the pool of activations.
    for each in (model, eager):
        first, second, third = (each(x).square().mean() for x in batches)
        second.backward()
        fourth = each(batches[0] * 2).mean()
        (first * third + fourth).backward()
    assert_same_gradients(model, eager)


def test_a_loop_reuses_the_memory_of_its_activations():
    model, x = compiled(mlp()), torch.randn(8192, 4)
    losses = [model(x).mean()]
    pool = ActivationPool.shared()
    losses[0].backward()
    before = [block.data_ptr() for block in pool._blocks]
    for _ in range(3):
        losses.append(model(x).mean())
        losses[-1].backward()
    assert before and [block.data_ptr() for block in pool._blocks] == before


def test_a_retained_graph_runs_again_and_a_freed_one_does_not():
    model, eager = twins(Wrapped(mlp()))
    x = torch.randn(5, 4)
    for each in (model, eager):
        y = each(x)
        y.sum().backward(retain_graph=True)
        each(x + 1)
        y.square().sum().backward()
        with pytest.raises(RuntimeError, match="a second time"):
            y.sum().backward()
    assert_same_gradients(model, eager)


def test_a_weight_that_changes_before_backward_is_noticed():
    net = mlp()
    y = compiled(net)(torch.randn(5, 4))
    with torch.no_grad():
        net[-1].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("used", [(0,), (1,), (2,), (0, 1), (1, 2), (0, 1, 2)])
def test_outputs_without_a_gradient_add_nothing(used):
    def function(x, a, b):
        hidden = (x * a).relu()
        # The derivative of the root is infinite wherever `hidden` is zero.
        return hidden.square().sum(), hidden.sqrt(), (hidden * b).split(2)[0], hidden.argmax()

    given = torch.tensor([-1.0, 2.0, 0.0, 3.0]), torch.rand(4), torch.rand(4)
    found = []
    for each in (compiled(function), function):
        leaves = [x.clone().requires_grad_() for x in given]
        results = each(*leaves)
        sum(results[i].sum() for i in used).backward()
        found.append(([x.grad for x in leaves], [x.requires_grad for x in results]))
    assert_close(*found, equal_nan=True)
    assert (found[0][0][2] is None) == (2 not in used)


def test_hooks_run_as_in_eager():
    model, eager = twins(Wrapped(mlp()))
    x, seen = torch.randn(5, 4), {model: [], eager: []}
    for each, notes in seen.items():
        first, activation, last = each.net
        first.weight.register_hook(lambda grad: grad * 2)
        last.bias.register_post_accumulate_grad_hook(lambda p, notes=notes: notes.append(p.grad))
        activation.register_forward_hook(lambda module, args, result: result + 1)
        last.register_full_backward_hook(lambda m, grads, _, notes=notes: notes.append(grads[0]))
        y = each(x)
        y.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
        y.square().sum().backward()
    assert len(seen[model]) == 2
    assert_close(seen[model], seen[eager])
    assert_same_gradients(model, eager)


def test_a_custom_function_keeps_its_own_backward(log):
    class Reversal(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.round()

        @staticmethod
        def backward(context, grad):
            return -grad * context.saved_tensors[0]

    def function(x):
        return Reversal.apply(x * 3).square().sum()

    x = torch.randn(6, requires_grad=True)
    assert_close(*(torch.autograd.grad(f(x), x) for f in (compiled(function), function)))
    assert log.compilations == 1 and not log.left_to_torch


def test_a_second_derivative_is_refused_with_a_way_out():
    model, x = compiled(mlp()), torch.randn(5, 4, requires_grad=True)
    with pytest.raises(poptorch.Error, match=r"differentiated twice(.|\n)*force_eager"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)
    with torch.compiler.set_stance("force_eager"):
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    assert slope.requires_grad


def test_a_batch_of_gradients_is_refused():
    x = torch.randn(3, requires_grad=True)
    with pytest.raises(poptorch.Error, match="a batch of gradients"):
        torch.autograd.grad(compiled(lambda x: x.sin())(x), x, torch.eye(3), is_grads_batched=True)


def test_forward_mode_gradients_and_vmap_are_left_to_torch(log):
    function, x = compiled(lambda x: x.sin()), torch.randn(2, 3)
    function(x)
    with forward_ad.dual_level():
        result = forward_ad.unpack_dual(function(forward_ad.make_dual(x, torch.ones(2, 3))))
    assert_close(result.tangent, x.cos())
    assert_close(torch.vmap(function)(x), x.sin())
    assert log.left_to_torch


def test_anomaly_detection_sees_the_compiled_backward_pass(log):
    x = torch.zeros(2, requires_grad=True)
    with torch.autograd.set_detect_anomaly(True), pytest.warns(match="CompiledGraphBackward"):
        y = compiled(lambda x: x.sqrt() * x)(x)
        with pytest.raises(RuntimeError, match="returned nan"):
            y.sum().backward()
    assert not log.left_to_torch


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_nothing_is_saved(mode):
    model, eager = twins(Wrapped(mlp(nn.BatchNorm1d(8))))
    x = torch.randn(5, 4)
    with mode():
        assert_close(y := model(x), eager(x))
    assert y.grad_fn is None
    assert_close(model.state_dict(), eager.state_dict())


def test_a_function_may_leave_gradients_turned_off():
    def function(x):
        y = x * 2
        torch.set_grad_enabled(False)
        return y, x * 3

    with torch.enable_grad():
        y, z = compiled(function)(torch.ones(2, requires_grad=True))
        assert (y.requires_grad, z.requires_grad, torch.is_grad_enabled()) == (True, False, False)


def test_dropout_follows_the_seed_and_its_backward_pass_has_the_same_mask(fusion):
    function = compiled(lambda x: functional.dropout(x, 0.25))
    x = torch.ones(4000, requires_grad=True)
    torch.manual_seed(1)
    first, state, second = function(x), torch.get_rng_state(), function(x)
    assert 0.22 < (first == 0).float().mean() < 0.28
    assert 0.05 < ((first == 0) & (second == 0)).float().mean() < 0.08
    assert_close(torch.autograd.grad(first.sum(), x)[0], first)
    torch.set_rng_state(state)
    assert_close(function(x), second)
    torch.manual_seed(1)
    assert_close(function(x), first)


def _saved_bytes(function):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.nbytes) or x, lambda x: x
    ):
        function()
    return sum(sizes)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_saves_memory_and_draws_its_mask_again(reentrant, log):
    def block(x):
        return functional.dropout(x.exp().sin().exp(), 0.5)

    x = torch.rand(1000, requires_grad=True)
    function = compiled(lambda x: checkpoint(block, x, use_reentrant=reentrant))
    y = function(x)
    slope = x.exp().cos() * x.exp()
    assert_close(torch.autograd.grad(y.sum(), x)[0], y * slope)
    assert _saved_bytes(lambda: function(x)) < 1.2 * x.nbytes
    assert _saved_bytes(lambda: compiled(block)(x)) > 2 * x.nbytes
    assert not log.left_to_torch


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_outside_runs_the_graph_again(reentrant):
    block = compiled(lambda x: functional.dropout(x.exp(), 0.5))
    x = torch.rand(1000, requires_grad=True)
    y = checkpoint(block, x, use_reentrant=reentrant)
    y.sum().backward()
    assert_close(x.grad, y)


def test_a_checkpointed_batch_norm_moves_its_statistics_twice_as_in_eager():
    class Net(Wrapped):
        def forward(self, x):
            return checkpoint(self.net, x, use_reentrant=False)

    model, eager = twins(Net(mlp(nn.BatchNorm1d(8))))
    x = torch.randn(5, 4)
    for each in (model, eager):
        each(x).square().sum().backward()
    assert_same_gradients(model, eager)
    assert_close(model.state_dict(), eager.state_dict())


def test_saved_tensors_may_come_back_in_another_layout():
    model, eager = twins(Wrapped(mlp()))
    x = torch.randn(4, 5).t()

    def unpack(tensor):
        return tensor.t().contiguous().t() if tensor.is_contiguous() else tensor.contiguous()

    with torch.autograd.graph.saved_tensors_hooks(torch.clone, unpack):
        y = model(x)
    y.square().sum().backward()
    eager(x).square().sum().backward()
    assert_same_gradients(model, eager)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_eagers_dtypes(dtype):
    model, eager = twins(Wrapped(mlp(nn.LayerNorm(8))))
    x, results = torch.randn(5, 4), []
    for each in (model, eager):
        for context in (torch.autocast("cpu", dtype), contextlib.nullcontext()):
            with context:
                results.append(each(x))
        results[-2].float().sum().backward()
    # A fused kernel rounds once where eager rounds after each operator.
    tolerance = {"atol": 8 * torch.finfo(dtype).eps, "rtol": 4 * torch.finfo(dtype).eps}
    assert_close(results[0], results[2], **tolerance)
    assert_close(results[1], results[3])
    assert_close(gradients(model), gradients(eager), **tolerance)


def test_kernels_run_on_as_many_threads_as_torch_has():
    net = nn.Sequential(nn.Linear(200, 300), nn.Tanh(), nn.Linear(300, 100))
    model, eager = twins(Wrapped(net))
    x = torch.randn(120, 200)
    torch.set_num_threads(3)
    losses = [[each(x).square().mean() for each in (model, eager)] for _ in range(3)]
    for threads, pair in zip((3, 1, 4), losses, strict=True):
        torch.set_num_threads(threads)
        sum(pair).backward()
        assert_same_gradients(model, eager)


def test_threads_may_share_a_compiled_model():
    net = mlp()
    model, batches, found = compiled(net), torch.randn(4, 64, 4), {}
    model(batches[0])

    def slopes(function, x):
        return torch.autograd.grad(function(x).square().sum(), list(net.parameters()))

    def work(i):
        found[i] = [slopes(model, batches[i]) for _ in range(20)]

    threads = [threading.Thread(target=work, args=[i]) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close(found, {i: [slopes(net, x)] * 20 for i, x in enumerate(batches)})


def test_a_label_out_of_range_names_the_line():
    function = compiled(lambda x, labels: functional.cross_entropy(x, labels))
    x = torch.randn(2, 3, requires_grad=True)
    with pytest.raises(IndexError, match=r"test_autograd\.py"):
        function(x, torch.tensor([0, 3]))
    labels = torch.tensor([0, 2])
    assert_close(function(x, labels), functional.cross_entropy(x, labels))
