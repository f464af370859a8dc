"""Attention through cuDNN, against eager PyTorch."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch_like as poptorch
from poptorch_like.compiler.backends.cuda.cudnn import attention
from tests.compiler.backends.cuda.cudnn.cases import (
    Case,
    Cases,
    assert_step_as_eager,
    attend,
    attentions,
    call_counts,
    library_calls,
    trainer_for,
)

HEADS = [(2, 2, 8, 8)] * 3
SEED = torch.tensor(0.5)


def compiled_offline(cases, dtype=torch.bfloat16):
    options = poptorch.Options().useOfflineIpuTarget().useDevices(["cuda"])
    (trainer := trainer_for(Cases(cases, dtype), options)).compile(SEED)
    return trainer


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_each_form_is_two_calls_that_follow_eager(gpu, dtype):
    trainer = assert_step_as_eager(cases := attentions(), dtype)
    # A bfloat16 bias might round a row's scores away, which takes one more call.
    backward = len(cases) + (dtype is torch.bfloat16)
    assert call_counts(trainer) == {"Attention": len(cases), "AttentionGrad": backward}


def test_a_refused_backward_pass_takes_its_forward_pass_to_matmuls(stubs):
    stubs.cudnn.refuses = lambda ops: any(op.kind == "OPERATION_RESHAPE" for op in ops)
    cases = {name: attentions()[name] for name in ("repeated", "narrow heads")}
    assert not library_calls(assert_step_as_eager(cases, torch.float16))


def test_long_float32_attention_is_in_matmuls(stubs):
    case = Case(lambda *x: attend(*x, is_causal=True), *[(1, 1, 512, 2)] * 3)
    assert not library_calls(assert_step_as_eager({"long": case}, torch.float32))


def test_refused_strides_give_way_to_copies(stubs):
    stubs.cudnn.refuses = lambda ops: any(
        48 in op.get("ADESC", {}).get("STRIDES", []) for op in ops
    )
    calls = library_calls(assert_step_as_eager({"packed": attentions()["packed"]}, torch.float16))
    assert [call.views["query"].strides for call in calls] == [(80, 40, 8, 1)] * 2


def test_stages_and_the_cache(gpu, tmp_path):
    """The passes of one attention then lie in different programs, which come from a file."""

    def cases():
        layers = [nn.TransformerEncoderLayer(16, 2, 8, 0.0, "gelu") for _ in range(2)]
        staged = (poptorch.BeginBlock(layer, ipu_id=i) for i, layer in enumerate(layers))
        return {"stages": Case(nn.Sequential(*staged), (6, 2, 16))}

    for outcome in ("miss", "hit"):
        options = poptorch.Options().enableExecutableCaching(str(tmp_path))
        options.setExecutionStrategy(poptorch.ShardedExecution())
        trainer = assert_step_as_eager(cases(), torch.float16, options)
        assert f"Cache: {outcome}" in trainer.summary()
        assert call_counts(trainer) == {"Attention": 2, "AttentionGrad": 2}


def test_cuda_s_autocast_makes_attention_half_precision(gpu):
    def function(x):
        with torch.autocast("cuda", torch.float16):
            return attend(x, x, x)

    scorer, x = poptorch.inferenceModel(function), torch.randn(HEADS[0])
    assert_close(scorer(x), attend(x, x, x).half(), rtol=0, atol=4e-3)
    assert call_counts(scorer) == {"Attention": 1}


def test_large_scores_are_added_atomically_unless_torch_forbids_it(gpu, monkeypatch):
    monkeypatch.setattr(attention, "_MOST_SCORES_BYTES", 0)
    trainer = assert_step_as_eager({"plain": Case(attend, *HEADS)}, torch.float16)
    assert library_calls(trainer)[-1].attrs["atomics"]
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        trainer = compiled_offline({"plain": Case(attend, *HEADS)})
    assert not library_calls(trainer)[-1].attrs["atomics"]


def test_scores_that_outgrow_the_limit_are_no_longer_stored(gpu, monkeypatch):
    def gradient(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(attend(x, x, x), x, x)[0]

    monkeypatch.setattr(attention, "_MOST_SCORES_BYTES", 2 * 10 * 10)
    executor = poptorch.inferenceModel(gradient, poptorch.Options().varyingDimensions(x=2))
    for length in (8, 11, 10):
        x = torch.randn(1, 1, length, 8).half()
        assert_close(executor(x), gradient(x), rtol=1e-2, atol=2e-2)
        assert library_calls(executor)[-1].attrs["atomics"] == (length > 10)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_row_masked_with_the_lowest_number(gpu, dtype):
    """In bfloat16 that number rounds the scores away, so the row attends to all keys equally."""
    operands = [torch.randn(shape).to(dtype) for shape in HEADS]
    mask = torch.zeros(8, 8, dtype=dtype)
    mask[2], mask[3, 4:], mask[2, 0] = torch.finfo(dtype).min, torch.finfo(dtype).min, -torch.inf
    scorer = poptorch.inferenceModel(lambda *operands: attend(*operands))
    assert_close(scorer(*operands, mask), attend(*operands, mask), rtol=0.02, atol=0.02)
    assert call_counts(scorer) == {"Attention": 1}


@pytest.mark.parametrize("is_refused", [False, True], ids=["fused", "refused"])
def test_a_row_masked_with_the_lowest_number_adds_to_the_keys_gradient(stubs, is_refused):
    stubs.cudnn.refuses = lambda ops: is_refused
    mask, lowest = torch.zeros(8, 8), torch.finfo(torch.bfloat16).min
    mask[2:6], mask[6, 4:], mask[2, 0], mask[7] = lowest, lowest, -torch.inf, -torch.inf
    cases = {
        "plain": Case(attend, *HEADS, mask=mask),
        "grouped": Case(
            lambda *x: attend(*x, enable_gqa=True), HEADS[0], *[(2, 1, 8, 8)] * 2, mask=mask
        ),
    }
    assert bool(library_calls(assert_step_as_eager(cases, torch.bfloat16))) != is_refused


def _checkpointed(*operands):
    return checkpoint(lambda *x: attend(*x, dropout_p=0.25) * 1, *operands, use_reentrant=False)


def _with_second_order(query, key, value):
    y = attend(query, key, value, dropout_p=0.25)
    return y + 0 * torch.autograd.grad(y.sum(), query, create_graph=True)[0]


@pytest.mark.parametrize(
    ("function", "is_fused"),
    [
        (lambda *x: attend(*x, dropout_p=0.25), True),
        (_checkpointed, True),
        (_with_second_order, False),
    ],
    ids=["plain", "checkpoint", "second order"],
)
def test_both_passes_draw_one_mask_which_follows_the_seed_and_the_step(gpu, function, is_fused):
    """With the identity as its value, attention returns its weights after dropout."""
    model = Cases({"y": Case(function, *HEADS)}, torch.float16)
    query, key, value = model.cases["y"].operands
    with torch.no_grad():
        value.copy_(torch.eye(8))
    start = {name: x.clone() for name, x in model.state_dict().items()}
    trainer = trainer_for(model, poptorch.Options().randomSeed(3))

    def kept():
        model.load_state_dict(start)
        leaves = [x.detach().clone().requires_grad_() for x in (query, key, value)]
        found = trainer(SEED)[0]["y"]
        expected = (leaves[0] @ leaves[1].mT / 8**0.5).softmax(-1) * (found != 0) / 0.75 @ leaves[2]
        expected.backward((SEED + torch.arange(found.numel())).sin().view(found.shape))
        grads = [before - after for before, after in zip(leaves, (query, key, value), strict=True)]
        assert_close([found, *grads], [expected, *(x.grad for x in leaves)], rtol=0, atol=0.01)
        return found != 0

    first, second = kept(), kept()
    assert bool(library_calls(trainer)) == is_fused
    assert 0.6 < first.float().mean() < 0.9 and not torch.equal(first, second)
    trainer = trainer_for(model, poptorch.Options().randomSeed(3))
    assert torch.equal(kept(), first)


def test_packed_operands_and_their_gradients_are_not_copied(gpu):
    layer = Case(nn.TransformerEncoderLayer(16, 2, 8, batch_first=True), (3, 6, 16))
    forward, backward = library_calls(compiled_offline({"layer": layer}))
    for call, suffix in ((forward, ""), (backward, ""), (backward, "_grad")):
        views = [call.views[name + suffix] for name in ("query", "key", "value")]
        assert [x[:2] for x in views] == [(views[0].buffer, offset) for offset in (0, 16, 32)]
    assert forward.views["out"].strides == backward.views["grad"].strides == (16, 8, 48, 1)


class _Language(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, embeddings, mask=None):
        return self.model(inputs_embeds=embeddings, attention_mask=mask).last_hidden_state


def _transformer(kind, mask, **more):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 4}
    config = kind.config_class(vocab_size=8, num_hidden_layers=1, **sizes, **more)
    model = kind(config).eval().requires_grad_(False)
    return Case(_Language(model), (2, 6, 32), mask=mask)


def test_the_masks_of_bert_and_llama(gpu):
    mask = torch.tensor([[1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1]])
    grouped = {"num_key_value_heads": 2, "initializer_range": 0.2}
    cases = {
        "bert": _transformer(hf.BertModel, None, initializer_range=0.2),
        "padded bert": _transformer(hf.BertModel, mask, initializer_range=0.2),
        "llama": _transformer(hf.LlamaModel, None, **grouped),
        "padded llama": _transformer(hf.LlamaModel, mask, **grouped),
    }
    calls = library_calls(assert_step_as_eager(cases, torch.float16))
    found = [(x.attrs["causal"], "bias" in x.views, x.views["key"].shape[1]) for x in calls]
    expected = [(False, False, 4), (False, True, 4), (True, False, 2), (True, True, 2)]
    assert sorted(found) == sorted(expected * 2)
