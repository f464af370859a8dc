"""The layer norms, and the methods beside mixed precision."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import functional as cf
from poptorch_like.apex import amp
from poptorch_like.apex.normalization import FusedLayerNorm
from tests.oracle import Loss, sgd


@pytest.mark.parametrize("settings", [{}, {"bias": False}, {"elementwise_affine": False}], ids=str)
@pytest.mark.parametrize(
    ("surgery", "kind"),
    [
        (cf.apply_fused_layernorm, FusedLayerNorm),
        (cf.apply_low_precision_layernorm, cf.LPLayerNorm),
    ],
)
def test_a_norm_keeps_its_weights_and_settings(surgery, kind, settings):
    old = nn.LayerNorm(2, eps=3, **settings)
    for parameter in old.parameters():
        nn.init.constant_(parameter, 4)
    model = nn.Sequential(old)
    surgery(model, None)
    assert type(model[0]) is kind
    assert (model[0].weight is old.weight, model[0].bias is old.bias) == (True, True)
    scale, shift = (1 if old.weight is None else 4), (0 if old.bias is None else 4)
    assert_close(model(torch.tensor([1.0, 3])), torch.tensor([-0.5, 0.5]) * scale + shift)


def test_the_precision_comes_in_either_order():
    optimizer = sgd(nn.Linear(1, 1).parameters())
    for arguments in [(optimizer, "amp_bf16"), (cf.Precision.AMP_BF16, optimizer)]:
        model = cf.apply_low_precision_layernorm(nn.Sequential(nn.LayerNorm(2)), *arguments)
        assert model[0].low_dtype == torch.bfloat16
    with pytest.warns(cf.NoEffectWarning):
        cf.apply_low_precision_layernorm(model, None, "fp32")
    with pytest.raises(ValueError, match="amp_fp16"):
        cf.apply_low_precision_layernorm(model, precision="fp8")
    with torch.autocast("cpu", torch.bfloat16):
        assert model(torch.ones(2)).dtype == torch.bfloat16


@pytest.mark.parametrize(("name", "low"), [("amp_fp16", torch.half), ("amp_bf16", torch.bfloat16)])
def test_a_low_precision_norm_bypasses_the_policy(name, low):
    model, x = nn.Sequential(nn.LayerNorm(8)), torch.randn(4, 8)
    cf.apply_low_precision_layernorm(model, name)
    model = amp.initialize(model, opt_level="O1", verbosity=0)
    rounded = x.to(low).float()
    centred = rounded - rounded.mean(1, keepdim=True)
    expected = centred / (centred.square().mean(1, keepdim=True) + 1e-5).sqrt()
    assert_close(model(x), expected.to(low).float())
    assert_close(poptorch.inferenceModel(model)(x), expected.to(low).float())


def test_an_o2_model_is_clipped_and_frozen_on_its_masters():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model, optimizer = amp.initialize(
        model, sgd(model.parameters()), opt_level="O2", loss_scale=8, verbosity=0
    )
    with amp.scale_loss(model(torch.randn(2, 4)).sum(), optimizer) as loss:
        loss.backward()
    cf.apply_gradient_clipping(model, "norm", 0.5)
    masters = list(amp.master_params(optimizer))
    assert_close(nn.utils.get_total_norm([p.grad for p in masters]), torch.tensor(0.5))
    optimizer.step()
    cf.freeze_layers(model, optimizer, 1)
    assert set(amp.master_params(optimizer)) == set(optimizer.state) == set(masters[2:])
    cf.apply_factorization(model, min_features=4, optimizers=optimizer)
    trained = [p for p in amp.master_params(optimizer) if p.requires_grad]
    assert_close(trained, [p.float() for p in model[1].parameters()])


@pytest.mark.filterwarnings("ignore:The model keeps recompiling")
def test_the_dynamic_loss_scale_survives_new_shapes_and_freezing():
    model = Loss(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)))
    model, optimizer = amp.initialize(model, sgd(model.parameters()), opt_level="O2", verbosity=0)
    trainer, scales = poptorch.trainingModel(model, optimizer=optimizer), []
    for rows, duration in [(4, 0), (2, 0), (2, 1), (4, 1)]:
        cf.freeze_layers(trainer, optimizer, duration)
        trainer(torch.ones(rows, 3), torch.full((rows, 3), 1e4))  # Each step overflows.
        scales.append(amp.state_dict()["loss_scaler0"]["loss_scale"])
    assert scales == [2**15, 2**14, 2**13, 2**12]
