"""Apex's norms against their formulas, eagerly and compiled."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.apex import normalization
from poptorch_like.apex.normalization.fused_layer_norm import (
    FusedLayerNorm,
    FusedRMSNorm,
    MixedFusedLayerNorm,
    MixedFusedRMSNorm,
)
from tests.oracle import Loss, assert_trains_as_eager

OUTPUT_TYPES = {
    FusedLayerNorm: torch.float16,
    FusedRMSNorm: torch.float16,
    MixedFusedLayerNorm: torch.float32,
    MixedFusedRMSNorm: torch.float32,
}


def formula(x, eps, weight=1.0, bias=0.0, *, centred):
    x = x.double()
    x = x - x.mean((1, 2), keepdim=True) if centred else x
    return x / (x.square().mean((1, 2), keepdim=True) + eps).sqrt() * weight + bias


@pytest.mark.parametrize(("cls", "dtype"), OUTPUT_TYPES.items())
def test_half_input_whose_squares_overflow(cls, dtype):
    norm, x = cls((3, 4)), (torch.randn(2, 3, 4) * 1000).half()
    for term in norm.parameters():
        nn.init.normal_(term)
    expected = formula(x, 1e-5, *norm.parameters(), centred=isinstance(norm, FusedLayerNorm))
    assert_close(norm(x), expected.to(dtype))
    assert_close(poptorch.inferenceModel(norm)(x), expected.to(dtype))


def test_default_epsilons():
    x, weight, bias = torch.randn(2, 3, 4) * 1e-3, torch.randn(3, 4), torch.randn(3, 4)
    pairs = [
        (normalization.fused_layer_norm(x, (3, 4)), formula(x, 1e-6, centred=True)),
        (normalization.fused_rms_norm(x, (3, 4)), formula(x, 1e-6, centred=False)),
        (
            normalization.fused_layer_norm_affine(x, weight, bias, (3, 4)),
            formula(x, 1e-6, weight, bias, centred=True),
        ),
        (
            normalization.fused_rms_norm_affine(x, weight, (3, 4)),
            formula(x, 1e-6, weight, centred=False),
        ),
        (FusedLayerNorm((3, 4), elementwise_affine=False)(x), formula(x, 1e-5, centred=True)),
        (FusedRMSNorm((3, 4), elementwise_affine=False)(x), formula(x, 1e-5, centred=False)),
    ]
    for actual, expected in pairs:
        assert_close(actual, expected.float())


def test_trains_as_eager():
    net = nn.Sequential(nn.Linear(3, 4), FusedLayerNorm(4), nn.Linear(4, 4), FusedRMSNorm(4))
    assert_trains_as_eager(Loss(net), [(torch.randn(5, 3), torch.randn(5, 4)) for _ in range(3)])


def test_state_is_that_of_torch():
    assert_close(FusedLayerNorm(4).state_dict(), nn.LayerNorm(4).state_dict())
    assert_close(FusedRMSNorm(4).state_dict(), nn.RMSNorm(4).state_dict())


def test_mixed_norms_are_always_affine():
    with pytest.warns(UserWarning, match="always affine"):
        MixedFusedLayerNorm(4, elementwise_affine=True)
    with pytest.raises(RuntimeError, match="always affine"):
        MixedFusedRMSNorm(4, elementwise_affine=False)


def test_the_function_also_serves_as_its_module():
    assert normalization.fused_layer_norm.FusedLayerNorm is FusedLayerNorm
