"""Code that was written for CUDA compiles, and sees the devices and dtypes that it would there."""

import contextlib
import copy
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.testing import assert_close
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import poptorch_like as poptorch
from poptorch_like import _torch
from poptorch_like.compiler.capture import model as capture
from poptorch_like.compiler.capture.devices import Devices
from tests.cuda.conftest import stubs
from tests.oracle import eager_step, sgd
from tests.sweep.entries import ENTRIES
from tests.twins import Holder

__all__ = ["stubs"]

HALVES = [torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def _without_kernels(monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", "never")


def offline():
    return poptorch.Options().useOfflineIpuTarget().useDevices(["cuda"])


def made_inside(x, device):
    with torch.device(device):
        return x + torch.arange(3)


SPELLINGS = {
    "keyword": lambda x, device: x + torch.arange(3, device=device),
    "device object": lambda x, device: x + torch.ones(3, device=torch.device(device)),
    "tensor": lambda x, device: x * torch.tensor([1.0, 2.0, 3.0], device=device),
    "to": lambda x, device: x + torch.arange(3).to(device),
    "to with a dtype": lambda x, device: x.to(device, torch.float64, non_blocking=True),
    "to by keyword": lambda x, device: x.to(device=device, dtype=torch.int32),
    "method": lambda x, device: getattr(torch.arange(3), device[:4])() + x,
    "like": lambda x, device: torch.ones_like(x, device=device) + x.new_ones(3, device=device),
    "followed": lambda x, device: x + torch.arange(3, device=x.to(device).device),
    "default": made_inside,
    "back": lambda x, device: x.to(device).exp().cpu(),
}


@pytest.mark.parametrize("gpu", ["cuda", "cuda:1"])
@pytest.mark.parametrize("function", SPELLINGS.values(), ids=list(SPELLINGS))
def test_forward_may_name_a_gpu(function, gpu):
    x = torch.randn(2, 3)
    assert_close(poptorch.inferenceModel(lambda x: function(x, gpu))(x), function(x, "cpu"))


def test_a_gpu_may_be_a_number_and_memory_may_be_pinned():
    def forward(x):
        pinned = torch.ones(3, pin_memory=True) + torch.ones(3).pin_memory()
        return x.to(0) + pinned.cuda(0, non_blocking=True) + torch.ones(3, device=0)

    assert_close(poptorch.inferenceModel(forward)(torch.ones(3)), torch.full([3], 4.0))


def test_tensors_report_the_cpu_until_forward_names_a_gpu():
    seen = []

    def forward(x):
        for y in (lambda: x, lambda: x.cuda(1) * 2):
            seen.append((str(y().device), y().is_cuda, y().is_cpu, y().get_device()))
        return x

    poptorch.inferenceModel(forward, offline()).compile(torch.ones(2))
    assert seen == [("cpu", False, True, -1), ("cuda:1", True, False, 1)]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_autocast_acts_on_a_host_model_that_is_compiled_for_cuda(dtype):
    seen, layer = [], nn.Linear(4, 4)

    def forward(x):
        with torch.autocast("cuda", dtype):
            y = layer(x)
            with torch.autocast(x.device.type, enabled=False):
                seen.append(layer(x).dtype)
            seen.extend([y.dtype, y.softmax(0).dtype])
        return y

    poptorch.inferenceModel(forward, offline()).compile(torch.ones(2, 4))
    assert seen == [torch.float32, dtype, torch.float32]
    assert torch.cuda.amp.common.amp_definitely_not_available() != torch.cuda.is_available()


def test_autocast_around_the_call_acts_and_is_guarded(stubs, monkeypatch):
    monkeypatch.delenv("POPTORCH_FUSION")
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    model = poptorch.inferenceModel(layer)
    with _torch.cuda_autocast_allowed(), torch.autocast("cuda", torch.bfloat16):
        mixed = model(x)
    assert_close(mixed, layer(x).bfloat16(), rtol=1.6e-2, atol=1e-2)
    assert_close(model(x), layer(x))


def test_the_cpus_autocast_still_acts_on_a_host_model_that_is_compiled_for_cuda():
    seen = []

    def forward(x):
        with torch.autocast(x.device.type):
            seen.append((x @ x).softmax(0).dtype)
        return x

    poptorch.inferenceModel(forward, offline()).compile(torch.ones(2, 2))
    assert seen == [torch.bfloat16]


def test_weights_on_a_gpu_make_forward_see_it_and_escape_the_cpus_autocast(monkeypatch):
    seen, weight = [], SimpleNamespace(is_cuda=True, device=torch.device("cuda", 1))
    monkeypatch.setattr(capture, "Devices", lambda _, *rest: Devices([weight], *rest))

    def forward(x):
        for device in ("cpu", x.device.type):
            with torch.autocast(device):
                seen.append((x @ x).dtype)
        seen.append(x.device)
        return x

    poptorch.inferenceModel(forward).compile(torch.ones(2, 2))
    assert seen == [torch.float32, torch.float16, weight.device]


@pytest.mark.slow
def test_a_hugging_face_llama_trains_under_cuda_autocast():
    """Its rotary embedding turns autocast off for `x.device.type`."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 50}
    llama = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes))
    tokens, dtypes = torch.randint(50, (2, 8)), []

    def forward(tokens):
        tokens = tokens.cuda()
        with torch.autocast("cuda", torch.bfloat16):
            result = llama(tokens, labels=tokens, use_cache=False)
        dtypes.append(result.logits.dtype)
        return result.loss

    expected, model = llama(tokens, labels=tokens).loss, nn.Sequential(llama)
    model.forward = forward
    trainer = poptorch.trainingModel(model)
    assert_close(trainer(tokens), expected, rtol=1e-2, atol=0)
    assert trainer(tokens) < expected
    assert dtypes[0] == torch.bfloat16


class Mixed(nn.Module):
    """Under CUDA's autocast, or with the casts that it makes written out."""

    def __init__(self, recomputes):
        super().__init__()
        self.layer, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)
        self.recomputes, self.by_hand = recomputes, False

    def block(self, x):
        return self.norm(self.layer(x).relu())

    def forward(self, x, labels):
        if self.by_hand:
            operands = (each.bfloat16() for each in (x, self.layer.weight, self.layer.bias))
            scores = self.norm(functional.linear(*operands).relu().float())
            return scores, functional.cross_entropy(scores, labels)
        x = x.cuda()
        with torch.autocast(x.device.type, torch.bfloat16):
            scores = (
                checkpoint(self.block, x, use_reentrant=False) if self.recomputes else self.block(x)
            )
            return scores, functional.cross_entropy(scores, labels)


@pytest.mark.parametrize("recomputes", [False, True], ids=["plain", "checkpoint"])
def test_training_follows_the_casts_that_cuda_would_make(recomputes):
    model, batch = Mixed(recomputes), (torch.randn(4, 8), torch.randint(8, (4,)))
    reference = copy.deepcopy(model)
    reference.by_hand = True
    eager = reference(*batch)
    ours, by_hand = (
        poptorch.trainingModel(each, optimizer=sgd(each.parameters()))
        for each in (model, reference)
    )
    first = ours(*batch)
    assert_close(first, eager, rtol=1.6e-2, atol=1e-2)  # One rounding to bfloat16.
    assert_close([first, ours(*batch)], [by_hand(*batch), by_hand(*batch)])
    assert_close(model.state_dict(), reference.state_dict())


def test_a_recurrent_layer_runs_in_half_and_is_not_repacked():
    lstm, x = nn.LSTM(4, 4), torch.randn(3, 2, 4)

    def forward(x):
        x = x.cuda()
        lstm.flatten_parameters()
        with torch.autocast("cuda"):
            return lstm(x)[0]

    with warnings.catch_warnings(action="error"):
        result = poptorch.inferenceModel(forward)(x)
    assert_close(result, lstm(x)[0].half(), rtol=0, atol=2e-3)


def test_custom_fwd_casts_its_inputs():
    class Wide(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

    def forward(x):
        x = x.cuda()
        with torch.autocast("cuda"):
            return Wide.apply(x @ x)

    assert poptorch.inferenceModel(forward)(torch.eye(2)).dtype == torch.float32


def test_binary_cross_entropy_is_refused_as_in_eager():
    def forward(x):
        with torch.autocast("cuda"):
            return functional.binary_cross_entropy(x, x)

    with pytest.raises(RuntimeError, match="unsafe to autocast"):
        poptorch.inferenceModel(forward, offline()).compile(torch.rand(3))


class Traced(Exception):
    """Spares the rest of a compilation."""


def result_dtypes(function, arguments):
    torch.set_autocast_enabled("cuda", True)  # The context manager needs a GPU.
    try:
        results = pytree.tree_leaves(function(*arguments[0], **arguments[1]))
    finally:
        torch.set_autocast_enabled("cuda", False)
    return [x.dtype for x in results if torch.is_tensor(x)]


def on_cuda_and_traced(name, dtype):
    """The result dtypes of a sample by torch's own autocast on fake GPU tensors, and in a trace."""
    entry, traced = ENTRIES[name], []
    sample = next(iter(entry.sample_inputs("cpu", torch.float32)))
    arguments = pytree.tree_map_only(
        torch.Tensor,
        lambda x: x.to(dtype) if x.dtype == torch.float32 else x,
        ((sample.input, *sample.args), sample.kwargs),
    )
    with FakeTensorMode():
        fakes = pytree.tree_map_only(
            torch.Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="cuda"), arguments
        )
        expected = result_dtypes(entry.op, fakes)

    def forward(x):
        traced.extend(result_dtypes(entry.op, arguments))
        raise Traced

    with pytest.raises(Traced):
        poptorch.inferenceModel(forward, offline()).compile(torch.ones(1))
    return expected, traced


OPERATORS = """
    addcmul addmm cumsum einsum exp linalg.vector_norm log_softmax logsumexp matmul mean norm pow
    nn.functional.conv2d nn.functional.cross_entropy nn.functional.gelu nn.functional.layer_norm
    nn.functional.linear nn.functional.normalize nn.functional.prelu softmax@with_dtype std sum
"""


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", OPERATORS.split())
def test_an_operator_gives_the_dtypes_of_torchs_own_cuda_autocast(name, dtype):
    expected, traced = on_cuda_and_traced(name, dtype)
    assert traced == expected


@contextlib.contextmanager
def set_as_default(device):
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


@pytest.mark.parametrize("by_default", [torch.device, set_as_default])
def test_the_callers_default_device_does_not_reach_the_compiler(by_default, tmp_path):
    """The meta device stands for a GPU, since nothing can be read from it on the host either."""

    def forward(m, x):
        h = functional.interpolate(m.rnn(x)[0][:, None], scale_factor=2.0, mode="bilinear")
        return (h + torch.arange(8, device=x.device)).square().mean()

    model = Holder(forward, rnn=nn.LSTM(4, 4, batch_first=True))
    reference, batches = copy.deepcopy(model), [torch.randn(2, n, 4) for n in (3, 3, 5)]
    optimizer = torch.optim.Adam(reference.parameters())
    expected = [eager_step(reference, optimizer, x) for x in batches]
    with by_default("meta"):
        trainer = poptorch.trainingModel(model, None, torch.optim.Adam(model.parameters()))
        found = [trainer(x) for x in batches]
        trainer.save(tmp_path / "file", export_model=False)
    assert_close(found, expected)
    assert_close(model.state_dict(), reference.state_dict())
