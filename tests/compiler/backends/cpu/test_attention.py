"""The attention routine gives eager's results, and leaves out the keys that its mask hides."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.compiler.backends.cpu import attention
from poptorch_like.compiler.backends.cpu.c import toolchain
from tests.oracle import assert_trains_as_eager, sgd
from tests.twins import Holder

LENGTH = 131
attend = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The attributes of each call of a routine. Every test must make one."""
    made, routine_call = [], attention.routine_call
    monkeypatch.setattr(attention, "routine_call", lambda n: made.append(n) or routine_call(n))
    yield made
    assert made


def layer(function):
    def forward(m, x, padding):
        q, k, v = m.qkv(x).unflatten(2, (8, 4)).transpose(1, 2).split([4, 2, 2], 1)
        y = function(q, k, v, padding[:, None, None])
        return F.mse_loss(y.transpose(1, 2).flatten(2).float(), x)

    return Holder(forward, qkv=nn.Linear(16, 32))


def batch(length=LENGTH):
    """One sequence is padded on the right, and one on the left, so some queries see no key."""
    positions = torch.arange(length)
    return torch.randn(2, length, 16), torch.stack([positions < 70, positions >= 65])


def earlier(padding):
    return torch.ones(padding.shape[-1], padding.shape[-1], dtype=torch.bool).tril()


def masked(mask):
    return lambda q, k, v, padding: attend(q, k, v, mask(padding), enable_gqa=True)


def causal(q, k, v, _):
    return attend(q, k, v, is_causal=True, enable_gqa=True)


MASKS = {
    "none": masked(lambda _: None),
    "flag": causal,
    "padding": masked(lambda padding: padding),
    "causal with padding": masked(lambda padding: earlier(padding) & padding),
    "additive": masked(lambda x: torch.where(earlier(x), 0, -torch.inf) + x.float()),
    "window": masked(lambda x: earlier(x).triu(-3)),
    "blind block": masked(lambda x: earlier(x).tril(-60)),
    "transposed": masked(lambda x: earlier(x).T),
    "whole rows": masked(lambda padding: padding.mT),
    "for each head": masked(lambda x: x * torch.arange(4.0)[:, None, None]),
}


@pytest.mark.parametrize("function", MASKS.values(), ids=list(MASKS))
def test_training_follows_eager(function):
    assert_trains_as_eager(layer(function), [batch(), batch()])


def test_sizes_that_vary_compile_once_more(calls):
    model = layer(MASKS["causal with padding"])
    assert_trains_as_eager(model, map(batch, (LENGTH, 97, 2, 17, 96, 600)))
    assert len(calls) == 4


def test_lengths_that_start_short_get_the_routine_since_they_may_grow(calls):
    assert_trains_as_eager(layer(causal), map(batch, (5, 7, 600)))
    assert len(calls) == 2


def test_memory_is_linear_in_the_length():
    def activation_bytes(length):
        trainer = poptorch.trainingModel(layer(causal))
        trainer.compile(*batch(length))
        return trainer._latest.programs["gradient"].activation_bytes

    assert activation_bytes(10240) <= 10 * activation_bytes(1024)


def gradients(function, *operands):
    """Of eager's math form, and ours."""
    model = Holder(lambda m: poptorch.identity_loss(function(m.q, m.k, m.v).sin(), "sum"))
    model.q, model.k, model.v = (nn.Parameter(x.clone()) for x in operands)
    with sdpa_kernel(SDPBackend.MATH):
        expected = torch.autograd.grad(model(), list(model.parameters()))
    poptorch.trainingModel(model, None, torch.optim.SGD(model.parameters(), lr=1))()
    return [x - y for x, y in zip(operands, model.parameters(), strict=True)], list(expected)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "width", "values"), [(32, 530, 33, 7), (400, 65, 1, 80)]
)
def test_the_operands_may_differ_in_length_and_width(queries, keys, width, values, is_causal):
    shapes = (queries, width), (keys, width), (keys, values)
    operands = (torch.randn(1, 1, *shape) for shape in shapes)
    found, expected = gradients(lambda *x: attend(*x, is_causal=is_causal), *operands)
    assert_close(found, expected, rtol=1e-4, atol=1e-5)  # An entry sums 32,000 terms.


@pytest.mark.parametrize("mask", ["none", "flag", "padding", "additive"])
@pytest.mark.parametrize(("queries", "keys", "width"), [(33, 131, 33), (203, 65, 1), (96, 96, 64)])
def test_bfloat16_is_as_near_to_the_truth_as_eager(queries, keys, width, mask, calls):
    """Where the processor multiplies pairs, the softmax is rounded, as it is in eager's kernel."""
    shown = torch.arange(keys)[None] >= 40
    masks = {"padding": shown, "additive": torch.randn(queries, keys).bfloat16()}

    def results(*operands):
        *inputs, grad = (x.detach().requires_grad_() for x in operands)
        bias = masks.get(mask)
        bias = bias.to(grad.dtype) if mask == "additive" else bias
        y = attend(*inputs, bias, is_causal=mask == "flag", enable_gqa=True)
        return [y.detach(), *torch.autograd.grad(y, inputs, grad)]

    sizes = (4, queries), (2, keys), (2, keys), (4, queries)
    operands = [torch.randn(2, *size, width).bfloat16() for size in sizes]
    exact, eager = results(*(x.double() for x in operands)), results(*operands)
    found = poptorch.inferenceModel(results)(*operands)
    for ours, theirs, truth in zip(found, eager, exact, strict=True):
        assert (ours - truth).norm() <= 1.2 * (theirs - truth).norm()
    assert {node.attrs["in_pairs"] for node in calls} == {toolchain.find().multiplies_pairs}


def test_a_row_that_the_lowest_number_masks_attends_to_all_keys_equally():
    bias = torch.zeros(70, 70).index_fill(0, torch.tensor([3]), torch.finfo().min)
    assert_close(*gradients(lambda *x: attend(*x, bias), *torch.randn(3, 1, 2, 70, 8)))


def test_a_nan_reaches_the_queries_that_see_it():
    q, k, v = torch.randn(3, 1, 2, 70, 8)
    k[0, 0, 20, 1], q[0, 1, 5, 0] = torch.nan, torch.inf
    found = poptorch.inferenceModel(attend)(q, k, v, is_causal=True)
    expected = torch.stack([torch.arange(70) >= 20, torch.arange(70) == 5])
    assert_close(found[0].isnan().all(-1), expected)
    assert_close(found[0].isnan().any(-1), expected)


def test_hidden_blocks_of_keys_are_not_read():
    (q, k, v), shown = torch.randn(3, 1, 2, 160, 8), torch.arange(160)[None] // 32 == 2
    expected = attend(q, k, v, shown)
    k, v = (x.masked_fill(~shown.T, torch.nan) for x in (k, v))
    assert_close(poptorch.inferenceModel(attend)(q, k, v, shown), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dropout_draws_the_mask_that_it_draws_without_kernels(dtype, monkeypatch):
    def function(*operands):
        cast = (x.to(dtype) for x in operands[:3])
        return attend(*cast, operands[3], dropout_p=0.3, enable_gqa=True)

    def trained(model):
        options = poptorch.Options().randomSeed(1)
        return poptorch.trainingModel(model, options, sgd(model.parameters()))(*x), model.qkv.weight

    model, x = layer(function), batch()
    found = trained(copy.deepcopy(model))
    monkeypatch.setenv("POPTORCH_FUSION", "never")
    assert_close(found, trained(model), rtol=0, atol=torch.finfo(dtype).eps / 16 + 1e-6)


def test_the_repeated_keys_of_a_language_model_are_not_copied(calls):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 9}
    config = hf.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, use_cache=False)
    model = Holder(
        lambda m, ids, padding: m.net(ids, padding, labels=ids).loss,
        net=hf.LlamaForCausalLM(config),
    )
    assert_trains_as_eager(model, [(torch.randint(9, (2, LENGTH)), batch()[1].long())])
    assert [2 * x.numel for node in calls for x in node.inputs[1:3]] == [2 * LENGTH * 16] * 4


def test_a_saved_executable_trains_on(tmp_path):
    model, x = layer(MASKS["causal with padding"]), batch()
    twin = copy.deepcopy(model)
    first, second = (poptorch.trainingModel(each) for each in (model, twin))
    first.compileAndExport(tmp_path / "file", *x, export_model=False)
    second.loadExecutable(tmp_path / "file")
    assert_close([second(*x), second(*x)], [first(*x), first(*x)], rtol=0, atol=0)
