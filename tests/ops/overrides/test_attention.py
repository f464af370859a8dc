"""Half-precision attention is traced as one operator, and computes what torch's math form does."""

import copy
from collections import Counter

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch_like as poptorch
from poptorch_like.ops.registry import OVERRIDES
from tests.oracle import sgd

attend = functional.scaled_dot_product_attention
MASK = torch.tensor([[1, 1, 0, 1, 0, 1], [0, 0, 0, 0, 0, 0]]).bool().view(2, 1, 1, 6)


class Attending(nn.Module):
    """Its parameters are the query, the key and the value of `function`."""

    def __init__(self, function, groups=4):
        super().__init__()
        shapes = (2, 4, 5, 8), (2, groups, 6, 8), (2, groups, 6, 8)
        self.operands = nn.ParameterList(torch.randn(shape) for shape in shapes)
        self.function = function

    def forward(self, mask):
        y = self.function(*(x.bfloat16() for x in self.operands), mask)
        return y, y.float().square().sum()


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.x = nn.Parameter(torch.randn(2, 6, 16))
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(self, mask):
        with torch.autocast("cpu"):
            y = self.layer(self.x, src_key_padding_mask=mask[:, 0, 0])
        return y, y.square().sum()


def operators(executable):
    nodes = (node for graph in executable.programs.values() for node in graph.nodes)
    return Counter(node.op for node in nodes if node.op not in ("Constant", "Reshape"))


def trained(model):
    model = copy.deepcopy(model)
    options = poptorch.Options().randomSeed(1).useDevices(["cpu"])
    trainer = poptorch.trainingModel(model, options, sgd(model.parameters()))
    return trainer, [*trainer(MASK), *model.parameters()]


def in_math_form(model, monkeypatch):
    for function in (attend, functional.multi_head_attention_forward):
        monkeypatch.delitem(OVERRIDES, function)
    return trained(model)


def checkpointed(*operands):
    return checkpoint(lambda *x: attend(*x, 0.25).tanh(), *operands, use_reentrant=False)


SAME_PROGRAM = {
    "grouped": lambda: Attending(lambda *x: attend(*x, 0.25, enable_gqa=True), groups=2),
    "checkpoint": lambda: Attending(checkpointed),
    "encoder": Encoder,
}


@pytest.mark.parametrize("make", SAME_PROGRAM.values(), ids=list(SAME_PROGRAM))
def test_the_cpu_runs_the_math_form(make, monkeypatch):
    trainer, results = trained(model := make())
    plain, expected = in_math_form(model, monkeypatch)
    assert operators(trainer._latest.portable)["AttentionGrad"] == 1
    assert operators(trainer._latest.executable) == operators(plain._latest.executable)
    assert_close(results, expected, rtol=0, atol=0)


def with_penalty(query, key, value, mask):
    y = attend(query, key, key, mask, 0.25)
    return y + torch.autograd.grad(y.square().sum(), query, create_graph=True)[0]


OTHER_USES = {
    "causal": lambda q, k, v, _: attend(q, k, v, is_causal=True, scale=0.3),
    "three axes": lambda *x: attend(*(each[0] for each in x), 0.25),
    "second order": with_penalty,
    "learned bias": lambda q, k, v, _: attend(q, k, v, k[:, :, :, 0].unsqueeze(2)),
    "torch.func": lambda q, k, v, _: torch.func.grad(lambda q: attend(q, k, v).sum())(q),
    "broadcast batch": lambda q, k, v, _: attend(q, k[:1], v[:1]),
}


@pytest.mark.parametrize("function", OTHER_USES.values(), ids=list(OTHER_USES))
def test_other_uses_give_what_the_math_form_gives(function, monkeypatch):
    results = trained(model := Attending(function))[1]
    # Second-order gradients are summed in another order, after each is rounded to bfloat16.
    for ours, theirs in zip(results, in_math_form(model, monkeypatch)[1], strict=True):
        assert_close(ours, theirs, rtol=0, atol=2**-6 * theirs.abs().max().item())


def test_a_wrong_call_raises_torch_s_error():
    scorer = poptorch.inferenceModel(Attending(lambda *x: attend(*x, is_causal=True)))
    with pytest.raises(RuntimeError, match="attn_mask should not be set"):
        scorer(MASK)


def test_one_program_serves_every_length():
    def function(x, visible):
        return attend(x, x, x, is_causal=True) + attend(x, x, x, visible)

    scorer = poptorch.inferenceModel(function, poptorch.Options().useDevices(["cpu"]))
    for length in (5, 7, 11, 13):
        x, visible = torch.randn(2, 3, length, 8).half(), torch.rand(2, 1, 1, length) > 0.3
        assert_close(scorer(x, visible), function(x, visible), rtol=0, atol=4e-3)
    assert len(scorer._traces.entries) == 2


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (1, 2, 0, 3), (0, 1, 3, 2)])
def test_the_result_has_eager_s_strides(order):
    def function(x):
        x = x.permute(order)
        results = attend(x, x, x), attend(x, x, x, None, 0.5), attend(x, x, x[..., :2])
        return [y.stride() for y in (*results, attend(x, x[:1], x[:1]), attend(*[x[0]] * 3))]

    x = torch.randn(2, 3, 5, 4)
    assert poptorch.inferenceModel(function)(x) == function(x)


def test_the_result_is_contiguous_where_the_user_has_chosen_the_math_form():
    def function(x):
        return attend(*[x.transpose(1, 2)] * 3).view(6, 5, 4)

    x, choose_math = torch.randn(2, 5, 3, 4), sdpa_kernel(SDPBackend.MATH)
    expected = choose_math(function)(x)
    assert_close(poptorch.inferenceModel(choose_math(function))(x), expected)
    with sdpa_kernel(SDPBackend.MATH):
        assert_close(poptorch.inferenceModel(function)(x), expected)


def test_heads_can_be_merged_by_a_view_as_in_eager():
    def function(x):
        heads = x.unflatten(2, (2, 4)).transpose(1, 2)
        return attend(heads, heads, heads).transpose(1, 2).view(x.shape)

    scorer = poptorch.inferenceModel(function)
    for x in (torch.randn(2, length, 8) for length in (5, 7)):
        assert_close(scorer(x), function(x))


def test_one_program_serves_every_number_of_features(traces):
    scorer = poptorch.inferenceModel(lambda x: attend(x, x, x))
    for x in (torch.randn(2, 2, size, size) for size in (5, 7, 11)):
        assert_close(scorer(x), attend(x, x, x))
    assert len(traces) == 2


def test_an_export_has_only_standard_operators(tmp_path):
    trainer, _ = trained(Attending(lambda *x: attend(*x, 0.25)))
    trainer.exportStep(tmp_path)
    model = onnx.load(tmp_path / "step.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert {"Softmax", "Attention"} & {node.op_type for node in model.graph.node} == {"Softmax"}


def test_a_saved_executable_keeps_its_attention(tmp_path):
    model = Attending(lambda q, k, v, mask: attend(q, k, v, mask, scale=0.3))
    scorer = poptorch.inferenceModel(model)
    expected = scorer(MASK)
    scorer.save(tmp_path / "saved", export_model=False)
    again = poptorch.inferenceModel(model)
    again.loadExecutable(tmp_path / "saved")
    assert_close(again(MASK), expected, rtol=0, atol=0)
    assert operators(again._latest.portable)["Attention"] == 1
