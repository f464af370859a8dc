"""Models that take part in their own differentiation, or compute their own weights."""

import pytest
import torch
from torch import distributions, nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import poptorch_like as poptorch
from tests.oracle import Loss, assert_infers_as_eager, eager_step, sgd


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(x, factor):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        return grad * -ctx.factor, None


class RoundedInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        ctx.save_for_backward(x.abs() < 0.5)
        return x.round_()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        grad = grad.clone()
        grad[ctx.saved_tensors[0]] = 0
        return grad


def tensor_hook(net, x):
    hidden = net[0](x)
    hidden.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return net[1:](hidden)


def slope(net, x):
    x = x.clone().requires_grad_()
    y = net(x)
    return y + torch.autograd.grad(y.sum(), x, create_graph=True)[0] ** 2


def inner_step(net, x):
    weights = dict(net.named_parameters())
    grads = torch.autograd.grad(net(x).square().mean(), list(weights.values()), create_graph=True)
    moved = {name: w - 0.1 * grad for (name, w), grad in zip(weights.items(), grads, strict=True)}
    return torch.func.functional_call(net, moved, x)


def likelihoods(net, x):
    y = net(x)
    normal = distributions.Normal(y, y.exp())
    choice = distributions.Categorical(logits=y)
    picked = choice.log_prob(x.argmax(1)) + choice.entropy()
    divergence = distributions.kl_divergence(normal, distributions.Normal(0.0, 1.0))
    coin = distributions.Bernoulli(logits=y).log_prob((x > 0).float())
    return 0.1 * (normal.log_prob(x) + divergence + coin + picked[:, None])


USES = {
    "function": lambda net, x: net[1:](Reversed.apply(net[0](x), 0.5)),
    "function-in-place": lambda net, x: net[1:](RoundedInPlace.apply(net[0](x))),
    "tensor-hook": tensor_hook,
    "grad-of-input": slope,
    "grad-of-weights": inner_step,
    "no-grad": lambda net, x: net(x) * torch.no_grad()(net)(x),
    "checkpoint": lambda net, x: checkpoint(net, x, use_reentrant=False),
    "checkpoint-reentrant": lambda net, x: checkpoint(net[1:], net[0](x), use_reentrant=True),
    "checkpoint-sequential": lambda net, x: checkpoint_sequential(net, 2, x, use_reentrant=False),
    "vmap": lambda net, x: torch.vmap(net)(x),
    "jacobian": lambda net, x: torch.vmap(torch.func.jacrev(net))(x).sum(1),
    "distributions": likelihoods,
}


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).t()


def halve_gradient(weight):
    weight.grad.mul_(0.5)


CHANGES = {
    "forward-hook": lambda m: m.register_forward_hook(lambda _, args, y: y + args[0]),
    "forward-pre-hook": lambda m: m.register_forward_pre_hook(lambda _, args: args[0] * 2),
    "backward-hook": lambda m: m.register_full_backward_hook(lambda _, grads, __: (-grads[0],)),
    "backward-pre-hook": lambda m: m.register_full_backward_pre_hook(lambda _, g: (g[0] * 3,)),
    "weight-hook": lambda m: m.weight.register_hook(torch.sign),
    "accumulated-hook": lambda m: m.weight.register_post_accumulate_grad_hook(halve_gradient),
    "parametrization": lambda m: parametrize.register_parametrization(m, "weight", Symmetric()),
    "weight-norm": parametrizations.weight_norm,
    "whole-weight-norm": lambda m: parametrizations.weight_norm(m, dim=None),
    "old-weight-norm": nn.utils.weight_norm,
    "spectral-norm": parametrizations.spectral_norm,
    "old-spectral-norm": nn.utils.spectral_norm,
}


class Using(nn.Module):
    def __init__(self, use=lambda net, x: net(x), change=lambda layer: None):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.use = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)), use
        change(self.net[2])

    def forward(self, x):
        return self.use(self.net, x)


def assert_twins_train_alike(**parts):
    """Builds the model twice, since hooks on tensors and computed weights cannot be copied."""
    model, reference = Loss(Using(**parts)), Loss(Using(**parts))
    trainer = poptorch.trainingModel(model, optimizer=sgd(model.parameters()))
    optimizer = sgd(reference.parameters())
    for batch in torch.randn(3, 2, 4, 3):
        assert_close(trainer(*batch), eager_step(reference, optimizer, *batch))
    assert_close(model.state_dict(), reference.state_dict())
    assert_close(model(*batch), reference(*batch))


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_autograd_inside_forward(use):
    assert_twins_train_alike(use=use)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_hooks_and_computed_weights(change):
    assert_twins_train_alike(change=change)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_recomputes_the_same_dropout(reentrant):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(256))

        def forward(self):
            y = checkpoint(nn.Dropout(), self.weight * 1, use_reentrant=reentrant)
            return y, poptorch.identity_loss(y, "sum")

    model = Model()
    masked, _ = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 1))()
    assert set(masked.tolist()) == {0, 2}
    assert_close(model.weight.detach(), 1 - masked)


def test_a_sample_carries_its_gradient():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(512))

        def forward(self):
            sample = distributions.Normal(0.0, self.scale).rsample()
            return sample, poptorch.identity_loss(sample, "sum")

    model = Model()
    sample, _ = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 1))()
    assert 0.85 < sample.std() < 1.15
    assert_close(model.scale.detach(), 1 - sample)


PADDING = torch.tensor([[False] * 4, [False, False, True, True]])


def test_attention_in_eval():
    x = torch.randn(2, 4, 8)
    assert_infers_as_eager(nn.MultiheadAttention(8, 2, batch_first=True).eval(), x, x, x, PADDING)


def test_a_transformer_in_eval_takes_its_masks_as_inputs():
    model, x = nn.Transformer(8, 2, 1, 1, 16, batch_first=True).eval(), torch.randn(2, 4, 8)
    runner = poptorch.inferenceModel(model)
    for mask in (model.generate_square_subsequent_mask(4), torch.randn(4, 4)):
        masks = {"tgt_mask": mask, "src_key_padding_mask": PADDING}
        assert_close(runner(x, x, **masks), model(x, x, **masks))
