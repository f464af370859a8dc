"""Small layers for each form of convolution and attention, and their comparison with eager."""

import copy
import math
from collections import Counter

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.compiler.executable import LibraryCall

attend = functional.scaled_dot_product_attention


class Case(nn.Module):
    """`function`, which may be a module, of parameters of these shapes and then the mask."""

    def __init__(self, function, *shapes, mask=None):
        super().__init__()
        self.function, self.operands = function, nn.ParameterList(map(torch.randn, shapes))
        self.register_buffer("mask", mask)

    def forward(self, dtype):
        mask = [] if self.mask is None else [self.mask]
        with torch.autocast("cpu", dtype, enabled=dtype is not torch.float32):
            return self.function(*self.operands, *mask)


class Cases(nn.Module):
    """Several cases in one step, since building its kernels takes most of a test's time."""

    def __init__(self, cases, dtype):
        super().__init__()
        self.cases, self.dtype = nn.ModuleDict(cases), dtype

    def forward(self, seed):
        results = {name: case(self.dtype).float() for name, case in self.cases.items()}
        weighted = (
            y * (seed + torch.arange(y.numel())).sin().view(y.shape) for y in results.values()
        )
        return results, sum(each.sum() for each in weighted)


def trainer_for(model, options=None):
    return poptorch.trainingModel(model, options, torch.optim.SGD(model.parameters(), 1.0))


def library_calls(executor):
    launches = (each for program in executor._latest.programs.values() for each in program.launches)
    return [each for each in launches if isinstance(each, LibraryCall)]


def call_counts(executor):
    return Counter(call.op.removeprefix("cudnn::") for call in library_calls(executor))


TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""Four units in the last place of a tensor's largest entry; float32 sums differ in their order."""


def assert_step_as_eager(cases, dtype, options=None):
    """The results and the gradients equal eager float32's, in a first run and in a replay."""
    model, seed = Cases(cases, dtype), torch.tensor(0.5)
    reference = copy.deepcopy(model)
    reference.dtype, start = torch.float32, copy.deepcopy(model.state_dict())
    with sdpa_kernel(SDPBackend.MATH):
        expected, loss = reference(seed)
    loss.backward()
    expected |= {name: x.grad for name, x in reference.named_parameters() if x.requires_grad}
    trainer = trainer_for(model, options)
    for _ in range(2):
        model.load_state_dict(start)
        found = trainer(seed)[0]
        found |= {name: start[name] - x for name, x in model.named_parameters()}
        for name, exact in expected.items():
            margin = TOLERANCES[dtype] * max(exact.abs().max().item(), 1)
            assert_close(found[name], exact, rtol=0, atol=margin, msg=lambda m, n=name: f"{n}: {m}")
    return trainer


def convolutions():
    return {
        "plain": Case(nn.Conv2d(3, 8, 3, padding=1), (2, 3, 5, 6)),
        "one axis": Case(nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2), (2, 4, 10)),
        "three axes": Case(nn.Conv3d(2, 4, (2, 1, 3), (1, 2, 1), (0, 0, 1)), (2, 2, 3, 4, 5)),
        "groups": Case(nn.Conv2d(4, 6, (3, 2), (2, 1), groups=2, bias=False), (2, 4, 6, 5)),
        "depthwise": Case(nn.Conv2d(8, 8, 3, padding=1, groups=8), (1, 8, 4, 4)),
        "transposed": Case(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), (2, 4, 3, 4)),
        "transposed on one axis": Case(nn.ConvTranspose1d(2, 3, 4, 3, dilation=2), (2, 2, 5)),
    }


def _packed(qkv, **options):
    """As GPT-2 and timm lay out the heads."""
    query, key, value = qkv.unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
    return attend(query, key, value, **options).transpose(1, 2).flatten(2)


def _repeated(query, key, value, mask):
    return attend(query, key.repeat_interleave(2, 1), value.repeat_interleave(2, 1), mask)


class _SelfAttention(nn.MultiheadAttention):
    def forward(self, x, padding):
        later = torch.ones(6, 6, dtype=torch.bool).triu(1)
        return super().forward(x, x, x, padding, need_weights=False, attn_mask=later)[0]


def attentions():
    query, key, grouped = (3, 4, 5, 8), (3, 4, 6, 8), (3, 2, 6, 8)
    # The second sequence is padded on the left, and the third is all padding.
    visible = torch.tensor([[1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1], [0] * 6]).bool()
    padding, earlier = visible.view(3, 1, 1, 6), torch.ones(5, 6, dtype=torch.bool).tril()
    bias = torch.randn(4, 5, 6).bfloat16().float()
    bias[0, 1], bias[1, 2, :4] = -math.inf, -math.inf
    return {
        "packed": Case(lambda x: _packed(x, is_causal=True), (2, 5, 48)),
        "cross": Case(lambda *x: attend(*x, scale=0.5), query, key, (3, 4, 6, 16)),
        "grouped": Case(
            lambda *x: attend(*x, is_causal=True, enable_gqa=True), query, grouped, grouped
        ),
        "padding": Case(attend, query, key, key, mask=padding),
        "repeated": Case(
            lambda *x: _repeated(*x[:3], earlier & x[3]), query, grouped, grouped, mask=padding
        ),
        "bias": Case(attend, query, key, key, mask=bias),
        "narrow heads": Case(attend, (1, 1, 2, 5), (1, 1, 6, 5), (1, 1, 6, 3)),
        "module": Case(_SelfAttention(16, 2, batch_first=True), (3, 6, 16), mask=~visible),
    }
