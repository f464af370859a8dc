"""What the stubs cannot show: that the real cuDNN has our enums, and plans for our graphs."""

import json
import pickle
import re
import subprocess
import sys

import pytest
import torch

import poptorch_like as poptorch
from benchmarks.contestants import adam
from benchmarks.workloads import named
from poptorch_like.compiler.backends.cuda import nvrtc
from poptorch_like.compiler.backends.cuda.cudnn import attention
from poptorch_like.runtime.devices.cudnn import api
from tests.compiler.backends.cuda.cudnn import cases
from tests.cuda import real_cudnn

HEADER = real_cudnn.wheel_file("cudnn/include/cudnn_graph.h")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(HEADER is None, reason="needs cuDNN's wheel: `make test-slow` installs it"),
]


@pytest.fixture
def offline(monkeypatch):
    """Options for a target without a GPU, for which no generated kernel is built."""
    monkeypatch.setattr(nvrtc, "build", lambda kernels, _: dict.fromkeys(kernels, b""))
    return poptorch.Options().useOfflineIpuTarget().useDevices(["cuda"])


def calls_of(some_cases, dtype, options):
    trainer = cases.trainer_for(cases.Cases(some_cases, dtype), options)
    trainer.compile(torch.tensor(0.0))
    return cases.library_calls(trainer)


def refused(calls):
    command = [sys.executable, "-m", real_cudnn.__name__]
    done = subprocess.run(command, input=pickle.dumps(calls), stdout=subprocess.PIPE, check=True)
    answers = zip(calls, json.loads(done.stdout), strict=True)
    return [call for call, (supported, workspace) in answers if not supported or workspace is None]


def test_every_number_is_the_header_s():
    pairs = re.findall(r"CUDNN_(\w+)(?: CUDNN_DEPRECATED_ENUM)?\s*=\s*(\d+)", HEADER.read_text())
    ours = {
        **{f"BACKEND_{name}_DESCRIPTOR": number for name, number in api.DESCRIPTORS.items()},
        **{f"TYPE_{name}": number for name, (number, _) in api.TYPES.items()},
        **{f"ATTR_{name}": number for name, (number, _) in api.ATTRIBUTES.items()},
        **api.ENUMS,
    }
    assert {name: int(number) for name, number in pairs if name in ours} == ours


def test_each_form_of_convolution_has_a_plan(offline):
    calls = []
    for dtype, tf32 in ((torch.float32, False), (torch.float32, True), (torch.float16, False)):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32, benchmark=tf32):
            calls += calls_of(cases.convolutions(), dtype, offline)
    assert len(calls) == 9 * len(cases.convolutions()) and not refused(calls)


def test_each_form_of_attention_has_a_plan(offline, monkeypatch):
    def with_everything(*operands):
        return cases.attend(*operands[:3], operands[3].tril(), 0.1, enable_gqa=True)

    shapes, mask = [(2, 4, 70, 64), (2, 2, 70, 64), (2, 2, 70, 64)], torch.rand(70, 70) > 0.5
    hardest = {"everything": cases.Case(with_everything, *shapes, mask=mask)}
    calls = calls_of(cases.attentions() | hardest, torch.bfloat16, offline)
    monkeypatch.setattr(attention, "_MOST_SCORES_BYTES", 0)
    calls += calls_of(hardest, torch.float16, offline)
    # The bfloat16 bias takes a second backward call.
    assert len(calls) == 2 * (len(cases.attentions()) + 2) + 1 and not refused(calls)


@pytest.mark.parametrize("name", ["encoder", "resnet18", "llama"])
def test_each_call_of_a_benchmark_has_a_plan(offline, name):
    model = named(name).model()
    trainer = poptorch.trainingModel(model, offline, adam(model))
    trainer.compile(*named(name).batch())
    assert (calls := cases.library_calls(trainer)) and not refused(calls)


def test_a_wrong_shape_is_refused(offline):
    call = calls_of({"plain": cases.convolutions()["plain"]}, torch.float16, offline)[0]
    wrong = call._replace(attrs=call.attrs | {"strides": (2, 2)})
    assert refused([call, wrong]) == [wrong]
