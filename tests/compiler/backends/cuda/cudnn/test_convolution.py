"""Convolutions through cuDNN, against eager PyTorch."""

import pytest
import torch
from torch import nn

from poptorch_like.runtime.devices.cudnn import api
from tests.compiler.backends.cuda.cudnn.cases import (
    Case,
    Cases,
    assert_step_as_eager,
    call_counts,
    convolutions,
    library_calls,
    trainer_for,
)


@pytest.fixture(autouse=True)
def _without_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def one():
    return {"one": Case(nn.Conv2d(2, 4, 3), (2, 2, 5, 5))}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_each_form_is_three_calls_that_follow_eager(gpu, dtype):
    trainer = assert_step_as_eager(cases := convolutions(), dtype)
    assert call_counts(trainer) == dict.fromkeys(
        ("Conv", "ConvTranspose", "ConvWeightGrad"), len(cases)
    )
    assert all(x.strides[1] == 1 for call in library_calls(trainer) for x in call.views.values())


def test_without_cudnn_each_form_is_matmuls(stubs, monkeypatch):
    def library():
        raise api.CudnnError("cuDNN 9 was not found")

    monkeypatch.setattr(api, "library", library)
    assert not library_calls(assert_step_as_eager(convolutions(), torch.float16))


def test_only_what_cudnn_refuses_is_matmuls(stubs):
    stubs.cudnn.refuses = lambda operations: "DX" in operations[0]
    assert call_counts(assert_step_as_eager(one(), torch.float32)) == {
        "Conv": 1,
        "ConvWeightGrad": 1,
    }


def test_an_output_padding_beyond_the_stride(gpu):
    layer = nn.ConvTranspose1d(2, 3, 2, stride=2, output_padding=2, dilation=3)
    assert_step_as_eager({"layer": Case(layer, (2, 2, 4))}, torch.float32)


def test_an_old_or_disabled_cudnn_is_not_called(stubs):
    stubs.cudnn.version = 91002
    for enabled in (True, False):
        with torch.backends.cudnn.flags(enabled=enabled):
            (trainer := trainer_for(Cases(one(), torch.float32))).compile(torch.tensor(0.0))
        assert not library_calls(trainer)
        stubs.cudnn.reset()


@pytest.mark.parametrize(
    ("dtype", "tf32", "notes"),
    [
        (torch.float32, False, set()),
        (torch.float32, True, {"TENSOR_CORE"}),
        (torch.bfloat16, False, {"TENSOR_CORE"}),
    ],
)
def test_engines_repeat_and_use_tf32_only_where_torch_allows(stubs, dtype, tf32, notes):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32):
        trainer_for(Cases(one(), dtype))(torch.tensor(0.0))
    assert stubs.cudnn.engines_run and all(each == notes for each in stubs.cudnn.engines_run)
