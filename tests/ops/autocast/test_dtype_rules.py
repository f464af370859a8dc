"""The dtype in which each kind of operation runs, with and without PopTorch's autocast."""

import copy

import pytest
import torch
from torch import distributions, nn
from torch.nn import functional as F
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import (
    autocasting,
)
from tests.oracle import assert_infers_as_eager

HALF, FLOAT = torch.float16, torch.float32


def test_a_dtype_that_is_asked_for_is_honoured():
    def model(h):
        made = [make(2, dtype=FLOAT) for make in (torch.zeros, torch.ones, torch.rand)]
        drawn = distributions.Uniform(h.float(), h.float() + 1).sample()
        return [h + x for x in (h.to(FLOAT), drawn, *made)], torch.rand(2, dtype=HALF)

    sums, narrow = poptorch.inferenceModel(model)(torch.ones(2).half())
    assert [x.dtype for x in (*sums, narrow)] == [FLOAT] * 5 + [HALF]


def test_a_convolution_follows_its_input():
    for weights, given in ((FLOAT, HALF), (HALF, FLOAT)):
        layer, x = nn.Conv1d(2, 2, 2).to(weights), torch.randn(2, 3).to(given)
        assert_close(poptorch.inferenceModel(layer)(x), copy.deepcopy(layer).to(given)(x))


@pytest.mark.filterwarnings("ignore:torch.chain_matmul is deprecated")
def test_the_default_policy_narrows_products_and_widens_mixed_joins():
    index = (torch.tensor([0, 1, 2]),)

    @poptorch.autocast()
    def model(v, m, b, h):
        images = b, b.expand(3, 3, 3, 3), b.expand(3, 3, 3, 3, 3)
        narrowed = [
            *(torch.addbmm(m, b, b), torch.addmm(m, m, m), torch.addmv(v, m, v)),
            *(torch.addr(m, v, v), torch.baddbmm(b, b, b), torch.chain_matmul(m, m, m)),
            *(torch.mv(m, v), torch.conv_tbc(b, b, v), F.linear(m, m)),
            torch.convolution(b, b, None, [1], [0], [1], False, [0], 1),
            *(getattr(torch, f"conv{i}d")(x, x) for i, x in enumerate(images, 1)),
            *(getattr(torch, f"conv_transpose{i}d")(x, x) for i, x in enumerate(images, 1)),
        ]
        widened = [
            *(torch.addcdiv(h, v, h), torch.addcmul(h, h, v), torch.atan2(h, v)),
            *(torch.bilinear(h, h, b), torch.cross(h, v, 0), torch.dot(h, v)),
            *(torch.index_put(h, index, v), torch.stack([h, v]), torch.tensordot(h, v, 1)),
        ]
        return narrowed, widened

    options = poptorch.Options()
    options.Precision.halfFloatCasting(poptorch.HalfFloatCastingBehavior.FloatDowncastToHalf)
    inputs = torch.rand(3), torch.rand(3, 3), torch.rand(3, 3, 3), torch.ones(3).half()
    narrowed, widened = poptorch.inferenceModel(model, options)(*inputs)
    expected = model(*(x.float() for x in inputs))
    assert_close(narrowed, [x.half() for x in expected[0]], rtol=5e-3, atol=0)
    assert_close(widened, expected[1])


def test_a_policy_keeps_its_four_lists_and_an_empty_one_casts_nothing():
    for name in ("fp16", "fp32", "promote", "demote"):
        assert getattr(autocasting.default, name) == getattr(autocasting, f"default_{name}")
        assert getattr(autocasting.Policy(), name) == []
    assert autocasting.default_fp32 == autocasting.default_demote == []
    model, x = poptorch.autocast()(lambda x: (x @ x).softmax(0)), torch.randn(3, 3)
    options = poptorch.Options()
    options.Precision.autocastPolicy(autocasting.Policy())
    assert_close(poptorch.inferenceModel(model, options)(x), model(x))


def test_a_region_leaves_other_dtypes_alone():
    model = poptorch.autocast()(lambda *given: [x @ x for x in given])
    assert_infers_as_eager(model, torch.randn(2, 2).double(), torch.randint(9, (2, 2)))


def test_reductions_norms_and_losses_on_half_work_in_float32_inside():
    def model(x, labels):
        norms = F.layer_norm(x, [4096]), F.group_norm(x[:, None], 1), x.norm(), x.std()
        losses = F.l1_loss(x, 0 * x), F.mse_loss(x / 4, 0 * x), F.cross_entropy(x, labels)
        return x.mean(), x.logsumexp(1), (x / 256).softmax(1), *norms, *losses

    x, labels = torch.randint(600, (2, 4096)).half(), torch.tensor([1, 2])
    expected = tuple(y.half() for y in model(x.float(), labels))
    assert_close(poptorch.inferenceModel(model)(x, labels), expected)


def test_in_a_region_a_loss_whose_terms_overflow_half_is_finite():
    @poptorch.autocast()
    def model(x):
        poisson = F.poisson_nll_loss(x / 50, 0 * x)
        return poisson, F.mse_loss(x, 0 * x), F.kl_div(-x, x + 1, reduction="batchmean")

    x = F.pad(torch.tensor([600.0]), (0, 63))
    assert_close(poptorch.inferenceModel(model)(x.half()), tuple(y.half() for y in model(x)))


def test_half_attention_drops_its_share_and_uses_what_it_kept():
    layer, x = nn.MultiheadAttention(8, 1, dropout=0.25).half(), torch.randn(64, 8).half()
    y, weights = poptorch.inferenceModel(layer)(x, x, x)
    whole, kept = layer.eval()(x, x, x)[1], weights != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.04)
    assert_close(weights, whole * kept / 0.75, rtol=5e-3, atol=1e-5)
    values = F.linear(x, layer.in_proj_weight[16:], layer.in_proj_bias[16:])
    assert_close(y, layer.out_proj(weights @ values), rtol=2e-3, atol=1e-3)
