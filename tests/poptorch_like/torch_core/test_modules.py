import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import torch_core as tc
from tests.oracle import Loss, assert_trains_as_eager


@pytest.fixture
def layers():
    return [nn.BatchNorm2d(6), nn.Conv2d(6, 4, 1, groups=2), nn.ReLU(), nn.Linear(4, 2)]


@pytest.fixture
def model(layers):
    return nn.Sequential(nn.Sequential(*layers[:2]), nn.Sequential(*layers[2:]))


def test_children(model):
    assert tc.children(model) == [model[0], model[1]]
    assert (tc.num_children(model), tc.range_children(model)) == (2, range(2))


def test_leaves_include_lone_parameters(model, layers):
    assert (tc.first_layer(model), tc.last_layer(model)) == (layers[0], layers[3])
    assert tc.flatten_model(layers[1]) == [layers[1]]
    model.own, model.tied = nn.Parameter(torch.ones(1)), layers[1].weight
    *leaves, holder = tc.flatten_model(model)
    assert leaves == layers
    assert holder.val is tc.children_and_parameters(model)[2].val is model.own
    assert holder("input") == "input"


def test_in_channels(model):
    normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 4, 1))
    assert tc.in_channels(nn.Sequential(normed, nn.Conv2d(4, 5, 1))) == 3
    assert tc.in_channels(model) == 6
    with pytest.raises(Exception, match="No weight layer"):
        tc.in_channels(nn.Sequential(nn.LayerNorm(3)))


def test_get_model(model):
    wrappers = (nn.DataParallel, poptorch.inferenceModel, poptorch.trainingModel, lambda m: m)
    assert all(tc.get_model(wrap(model)) is model for wrap in wrappers)


def test_splitting(model, layers):
    cuts, halves = [2], [layers[:2], layers[2:]]
    for groups in (
        tc.split_model_idx(model, cuts),
        tc.split_model_idx(model, [0, -2, 4]),
        tc.split_model(model, [model[1]]),
        tc.split_model(model, layers[2]),
        tc.split_model(model, [model[0], layers[2]]),
        tc.split_model(splits=halves),
    ):
        assert list(map(list, groups)) == halves
    assert cuts == [2]
    assert [len(group) for group in tc.split_model(model, model[1])] == [2, 1, 1]
    with pytest.raises(ValueError, match="ascend"):
        tc.split_model_idx(model, [3, 1])
    with pytest.raises(ValueError, match="not part"):
        tc.split_model(model, nn.ReLU())


def test_weight_decay_spares_norms_and_biases(layers):
    norm, conv, _, linear = layers
    linear.requires_grad_(False)
    embedding = nn.Embedding(2, 2)
    groups = nn.Sequential(norm, conv, conv), nn.Sequential(linear, embedding)
    expected = [conv.weight], [norm.weight, norm.bias, conv.bias], [embedding.weight], [linear.bias]
    found = tc.split_no_wd_params(groups)
    assert [list(map(id, each)) for each in found] == [list(map(id, each)) for each in expected]


def test_freezing(model, layers):
    assert (tc.requires_grad(model), tc.requires_grad(layers[2])) == (True, None)
    assert tc.requires_grad(model[0], False) is None
    assert tc.one_param(model) is layers[0].weight
    assert list(map(id, tc.trainable_params(model))) == [id(layers[3].weight), id(layers[3].bias)]
    model.extend([nn.BatchNorm1d(1), nn.BatchNorm1d(1, affine=False)])
    tc.set_bn_eval(model)
    assert [module for module in model.modules() if not module.training] == [layers[0]]


def test_halving_spares_batch_norms(model, layers):
    model.append(nn.BatchNorm1d(2, affine=False))
    assert tc.model2half(model) is model
    assert layers[1].weight.dtype == torch.float16
    assert layers[0].weight.dtype == model[2].running_var.dtype == torch.float32
    assert tc.bn2float(layers[0].double()).bias.dtype == torch.float32


def test_initialisation(model, layers):
    norm, conv, _, linear = layers
    before = linear.requires_grad_(False).weight.clone()
    tc.apply_init(model, lambda weight: weight.fill_(3))
    assert (conv.weight.unique().tolist(), conv.bias.unique().tolist()) == ([3], [0])
    assert (norm.weight == 1).all()
    assert torch.equal(tc.init_default(linear, None).weight, before)
    deviation = tc.init_default(nn.Linear(200, 50, bias=False)).weight.std().item()
    assert deviation == pytest.approx((2 / 200) ** 0.5, rel=0.05)


def test_apply_leaf_visits_parents_first(model, layers):
    seen = []
    tc.apply_leaf(model, seen.append)
    assert seen == [model, model[0], *layers[:2], model[1], *layers[2:]]


def test_adamw_is_plain_adam_and_compiles():
    model = Loss(nn.Linear(3, 3))
    optimizer = tc.AdamW(model.parameters())
    assert (type(optimizer), optimizer.defaults["betas"]) == (torch.optim.Adam, (0.9, 0.99))
    assert_trains_as_eager(model, torch.randn(3, 2, 4, 3), lambda p: tc.AdamW(p, weight_decay=0.1))


def test_a_model_returns_from_the_cpu_after_an_error():
    moves = []

    class Remote(nn.Linear):
        def cpu(self):
            moves.append("cpu")
            return self

        def to(self, device):
            moves.append(device.type)

    model = Remote(1, 1, device="meta")
    with pytest.raises(KeyError), tc.ModelOnCPU(model) as inside:
        assert (inside, moves) == (model, ["cpu"])
        raise KeyError
    assert moves == ["cpu", "meta"]


def test_a_loss_without_its_reduction():
    scores, labels = torch.zeros(2, 2), torch.tensor([0, 1])
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 3]), reduction="sum")
    with tc.NoneReduceOnCPU(loss) as each, tc.NoneReduceOnCPU(F.cross_entropy) as plain:
        assert_close(each(scores, labels), torch.tensor([2.0, 8]).log())
        assert_close(plain(scores, labels), torch.tensor([2.0, 2]).log())
    assert loss.reduction == "sum"


def test_what_a_layer_has(model, layers):
    assert [tc.has_params(layer) for layer in layers] == [True, True, False, True]
    assert tc.is_pool_type(nn.AdaptiveAvgPool2d(1)) and not tc.is_pool_type(nn.MaxUnpool2d(2))
    layers[0].requires_grad_(False)
    assert_close(tc.get_param_groups(model), [[*layers[i].parameters()] for i in (1, 3)])


class Doubled(tc.Module):
    def __init__(self, width):
        self.layer = nn.Linear(width, width)

    def __post_init__(self):
        self.factor = self.layer.in_features

    def forward(self, x):
        return self.layer(x) * self.factor


def test_a_module_needs_no_call_of_super_and_keeps_its_layers_after_one():
    class Child(Doubled):
        def __init__(self):
            self.first = nn.Linear(2, 2)
            super().__init__(2)

    assert [name for name, _ in copy.deepcopy(Child()).named_children()] == ["first", "layer"]
    assert_trains_as_eager(Loss(Doubled(2)), torch.randn(2, 2, 3, 2))
