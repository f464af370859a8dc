"""Each new layer against its formula."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from poptorch_like import functional as cf
from tests.oracle import Loss, assert_trains_as_eager


def blurred(x):
    x = F.pad(x, (1, 1, 1, 1))
    x = x[..., :-2, :] + 2 * x[..., 1:-1, :] + x[..., 2:, :]
    return (x[..., :-2] + 2 * x[..., 1:-1] + x[..., 2:]) / 16


def test_a_blurred_pool():
    x = torch.randn(2, 3, 7, 8)
    model = cf.apply_blurpool(nn.Sequential(nn.MaxPool2d(3, (2, 3), padding=1)))
    assert_close(model(x), blurred(F.max_pool2d(x, 3, 1, 1))[..., ::2, ::3])
    assert list(model.state_dict()) == ["0.filt2d"]


@pytest.mark.parametrize("first", [True, False])
def test_a_blurred_convolution(first):
    conv, x = nn.Conv2d(16, 5, 3, stride=(1, 2)), torch.randn(2, 16, 7, 8)
    weight, bias = conv.weight, conv.bias
    model = cf.apply_blurpool(nn.Sequential(conv), blur_first=first)
    dense = F.conv2d(blurred(x), weight, bias) if first else blurred(F.conv2d(x, weight, bias))
    assert_close(model(x), dense[..., ::2])
    assert model[0].conv.weight is weight


@pytest.mark.parametrize(("convs", "pools"), [(True, False), (False, True)])
def test_blurpool_chooses_its_layers(convs, pools):
    layers = nn.Conv2d(16, 1, 1, 2), nn.MaxPool2d(2), nn.Conv2d(15, 16, 1, 2), nn.Conv2d(16, 16, 1)
    model = cf.apply_blurpool(nn.Sequential(*layers), convs, pools)
    changed = [new is not old for new, old in zip(model, layers, strict=True)]
    assert changed == [convs, pools, False, False]


@pytest.mark.parametrize(("latent", "hidden"), [(3.9, 3), (0.25, 2)])
def test_squeeze_excite(latent, hidden):
    conv, narrow, x = nn.Conv2d(4, 10, 1), nn.Conv2d(10, 3, 1), torch.randn(2, 4, 5, 6)
    model = cf.apply_squeeze_excite(nn.Sequential(conv, narrow), latent, min_channels=4)
    w1, w2 = model[0].se.parameters()
    y = conv(x)
    gates = torch.sigmoid(torch.relu(y.sum((2, 3)) / 30 @ w1.T) @ w2.T)
    assert_close(model[0](x), torch.einsum("nchw,nc->nchw", y, gates))
    assert w1.shape == (hidden, 10)
    assert model[1] is narrow


@pytest.mark.parametrize("names", [("pool_and_mlp.2", "pool_and_mlp.4"), ("squeeze", "excite")])
def test_squeeze_excite_loads_composers_keys_and_its_own_and_saves_composers(names):
    model = cf.apply_squeeze_excite(nn.Sequential(nn.Conv2d(4, 4, 1, bias=False)), 2, 4)
    values = [torch.randn(shape) for shape in ((4, 4, 1, 1), (2, 4), (4, 2))]
    keys = ["0.conv.weight", *(f"0.se.{name}.weight" for name in names)]
    checkpoint = dict(zip(keys, values, strict=True))
    model.load_state_dict(checkpoint)
    assert_close([*model.parameters()], values)
    assert list(checkpoint) == keys
    assert [*model.state_dict()][1:] == [f"0.se.pool_and_mlp.{i}.weight" for i in (2, 4)]


def test_gyro_dropout_loads_composers_checkpoint_which_has_no_bank():
    model, plain = (nn.Sequential(nn.Linear(2, 2), nn.Dropout()) for _ in range(2))
    cf.apply_gyro_dropout(model, 4, 1, 0.5, 2, 1)
    expected = {key: x.clone() for key, x in model.state_dict().items()} | plain.state_dict()
    model.load_state_dict(plain.state_dict())
    assert_close(model.state_dict(), expected)
    with pytest.raises(RuntimeError, match=r"Missing key.*calls"):
        model.load_state_dict({key: x for key, x in expected.items() if key != "1.calls"})


FACTORS = {
    "share": (nn.Linear(8, 12), 0.25, [(2, 8), (12, 2), (12,)]),
    "at-least-1": (nn.Linear(8, 12, bias=False), 0.01, [(1, 8), (12, 1)]),
    "just-smaller": (nn.Linear(8, 8, bias=False), 3, [(3, 8), (8, 3)]),
    "no-smaller": (nn.Linear(8, 8, bias=False), 4, [(8, 8)]),
    "narrow": (nn.Linear(7, 99, bias=False), 1, [(99, 7)]),
    "conv": (nn.Conv2d(8, 8, 3, bias=False), 7, [(7, 8, 3, 3), (8, 7, 1, 1), (8,)]),
    "groups": (nn.Conv2d(8, 8, 3, groups=2, bias=False), 1, [(8, 4, 3, 3)]),
}


@pytest.mark.filterwarnings("ignore::poptorch_like.functional.NoEffectWarning")
@pytest.mark.parametrize(("layer", "latent", "shapes"), FACTORS.values(), ids=list(FACTORS))
def test_the_shapes_of_factors(layer, latent, shapes):
    model = cf.apply_factorization(nn.Sequential(layer), True, True, 8, latent, 8, latent)
    assert [p.shape for p in model.parameters()] == shapes


def test_a_factorized_convolution_keeps_its_geometry():
    conv = nn.Conv2d(8, 8, 3, stride=2, padding=2, dilation=2, padding_mode="reflect")
    model = cf.apply_factorization(nn.Sequential(conv), min_channels=8)
    first, second, bias = model.parameters()
    x, weight = torch.randn(1, 8, 7, 7), torch.einsum("or,rihw->oihw", second[..., 0, 0], first)
    assert_close(model(x), F.conv2d(F.pad(x, [2] * 4, "reflect"), weight, bias, 2, 0, 2))


def test_attention_reads_a_factorized_projection():
    attention, x = nn.MultiheadAttention(8, 1), torch.randn(1, 3, 8)
    cf.apply_factorization(attention, min_features=8)
    values = x @ attention.in_proj_weight[16:].T  # A lone token attends to itself.
    assert_close(attention(x, x, x)[0], attention.out_proj(values))


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d])
def test_ghost_batchnorm(kind):
    x = torch.randn(7, 2, *[3] * int(kind.__name__[-2]))
    model = cf.apply_ghost_batchnorm(nn.Sequential(kind(2, momentum=0.6)), 3)
    dims, pieces, running = [0, *range(2, x.dim())], [], 0
    for piece in (x[:3], x[3:6], x[6:]):
        centred = piece - piece.mean(dims, keepdim=True)
        pieces.append(centred / (centred.square().mean(dims, keepdim=True) + 1e-5).sqrt())
        running = 0.8 * running + 0.2 * piece.mean(dims)
    assert_close(model(x), torch.cat(pieces))
    layer = model[0].batchnorm
    assert_close(layer.running_mean, running)
    assert (type(model[0]).__name__, layer.momentum) == (f"Ghost{kind.__name__}", 0.6)
    with pytest.raises(ValueError, match="ghost_batch_size=3"):
        model(x[:2])
    assert_close(model.eval()(x[:2]), F.batch_norm(x[:2], layer.running_mean, layer.running_var))


def test_ghost_batchnorm_compiles_a_cumulative_average():
    net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, momentum=None))
    model = cf.apply_ghost_batchnorm(Loss(net), 4)
    assert_trains_as_eager(model, [(torch.randn(8, 3), torch.randn(8, 3)) for _ in range(3)])


def test_weight_standardization():
    conv = nn.Conv1d(1, 2, 4)
    weight = conv.weight = nn.Parameter(torch.tensor([[[0.0, 0, 4, 4]], [[7, 7, 7, 7]]]))
    assert cf.apply_weight_standardization(conv) == 1
    assert_close(conv.weight, torch.tensor([[[-1.0, -1, 1, 1]], [[0, 0, 0, 0]]]))
    assert conv.parametrizations.weight.original is weight
    assert_close(conv.half().weight, torch.tensor([[[-1, -1, 1, 1]], [[0, 0, 0, 0]]]).half())


class Backwards(nn.Module):
    def __init__(self, traceable):
        super().__init__()
        self.late, self.early, self.traceable = nn.Conv2d(2, 2, 1), nn.Conv3d(2, 2, 1), traceable
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += 1
        return self.late(self.early(x)) if self.traceable or x.sum() > 0 else x


@pytest.mark.parametrize(("traceable", "changed"), [(True, "early"), (False, "late")])
def test_weight_standardization_spares_the_last_layers(traceable, changed, caplog):
    model = Backwards(traceable)
    assert cf.apply_weight_standardization(model, 1) == 1
    assert nn.utils.parametrize.is_parametrized(getattr(model, changed))
    assert ("cannot trace" in caplog.text) != traceable
    assert model.calls == 0


def test_channels_last_keeps_the_values():
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Conv3d(2, 2, 2))
    before = model[0].weight.clone()
    assert cf.apply_channels_last(model) is None
    assert model[0].weight.stride() == (12, 1, 6, 3)
    assert torch.equal(model[0].weight, before)
