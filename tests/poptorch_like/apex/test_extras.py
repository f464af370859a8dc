"""Apex's smaller names, which published programs import."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.apex import amp, amp_C, fp16_utils
from poptorch_like.apex.amp._amp_state import _amp_state
from poptorch_like.apex.multi_tensor_apply import multi_tensor_applier
from poptorch_like.apex.optimizers import FusedLAMB, FusedMixedPrecisionLamb
from tests.oracle import eager_step, sgd


def test_amp_state_reads_and_sets_the_scale_that_is_used():
    model = nn.Linear(2, 2)
    optimizer = sgd(model.parameters())
    amp.initialize(model, optimizer, opt_level="O2", verbosity=0)
    (scaler,) = amp._amp_state.loss_scalers
    assert scaler.loss_scale() == 2**16 and scaler.dynamic
    assert _amp_state.opt_properties.master_weights and _amp_state.opt_properties.opt_level == "O2"
    scaler._loss_scale = 8
    with amp.scale_loss(model(torch.ones(2)).sum() * 0 + 1, optimizer) as scaled:
        scaled.backward()
    assert (scaled.item(), scaler._unskipped) == (8, 1)
    with pytest.raises(AttributeError):
        scaler._scale_seq_len = 10


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_cast_model_type_false_leaves_the_weights_in_float32(level):
    model = nn.Linear(2, 1, bias=False)
    optimizer, before = sgd(model.parameters()), model.weight.detach().clone()
    amp.initialize(
        model, optimizer, opt_level=level, cast_model_type=False, loss_scale=4, verbosity=0
    )
    with amp.scale_loss(model(torch.ones(2)).sum(), optimizer) as scaled:
        scaled.backward()
    optimizer.step()
    assert_close(model.weight, before - 0.05)


def test_the_small_tools_of_fp16_utils():
    model = nn.Linear(2, 2)
    model.child, model.bias.grad = nn.Linear(2, 2), torch.tensor([3.0, 4])
    assert fp16_utils.to_python_float(fp16_utils.clip_grad_norm(model.parameters(), 1)) == 5
    assert fp16_utils.to_python_float([2.5]) == 2.5
    fp16_utils.convert_module(model, torch.half)
    assert_close(model.bias.grad, torch.tensor([0.6, 0.8]).half())
    assert (model.weight.dtype, model.child.weight.dtype) == (torch.half, torch.float)
    assert fp16_utils.tofp16()(torch.ones(1)).dtype == torch.half


def test_the_applier_scales_adds_and_measures_lists_and_flags_an_overflow():
    flag, halves = torch.zeros(1, dtype=torch.int32), [torch.tensor([x]).half() for x in (3e4, 4e4)]
    outs = [torch.empty(1), torch.empty(1)]
    multi_tensor_applier(amp_C.multi_tensor_scale, flag, [halves, outs], 4)
    multi_tensor_applier(amp_C.multi_tensor_axpby, flag, [halves, outs, outs], 2, -0.25, -1)
    assert_close(outs, [x.float() for x in halves])
    total, each = multi_tensor_applier(amp_C.multi_tensor_l2norm, flag, [halves], True)
    assert_close((total, each), (torch.tensor([5e4]), torch.tensor([3e4, 4e4])))
    assert flag == 0
    multi_tensor_applier(amp_C.multi_tensor_scale, flag, [[halves[0] * math.inf], outs[:1]], 1)
    assert flag == 1


class Pushed(nn.Linear):
    """Its gradient is the input, in any dtype."""

    def forward(self, x):
        return (self.weight * x).sum()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_mixed_precision_lamb_follows_lamb_in_float32(is_compiled):
    model = Pushed(4, 1, bias=False).half()
    twin = copy.deepcopy(model).float()
    ours = FusedMixedPrecisionLamb(model.parameters(), 1e-4, 5, reduced_precision_dtype=torch.half)
    theirs = FusedLAMB([{"params": twin.parameters(), "step": 5}], 1e-4)
    trainer = poptorch.trainingModel(model, optimizer=ours) if is_compiled else None
    for x in torch.randn(4).half().expand(12, 4):
        trainer(x) if trainer else eager_step(model, ours, x)
        eager_step(twin, theirs, x.float())
    assert_close(ours.state[model.weight]["master_weight"], twin.weight, rtol=1e-6, atol=0)
    assert_close(model.weight, twin.weight.half())
    assert ours.state_dict()["param_groups"][0]["step"] == 17
