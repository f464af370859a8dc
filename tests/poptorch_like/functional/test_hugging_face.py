"""ALiBi and gated linear units, on tiny models from transformers."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import functional as cf
from poptorch_like.functional.alibi import head_slopes
from tests.oracle import sgd

LENGTH = 6
SLOPES = torch.tensor([1 / 16, 1 / 256, 1 / 4]).view(3, 1, 1)
SIZES = {
    **{"vocab_size": 20, "hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 3},
    **{"max_position_embeddings": LENGTH, "bos_token_id": 2, "eos_token_id": 2},
}
BERT = SIZES | {"intermediate_size": 8, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
MODELS = {
    "bert": (hf.BertForMaskedLM, BERT),
    "roberta": (hf.RobertaForMaskedLM, BERT),
    "bert-decoder": (hf.BertLMHeadModel, BERT | {"is_decoder": True}),
    "gpt2": (hf.GPT2LMHeadModel, SIZES | {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}),
}


def build(name, **settings):
    kind, sizes = MODELS[name]
    return kind(kind.config_class(**sizes | settings))


def text(length):
    mask = (torch.arange(length) < torch.tensor([[length], [length - 2]])).long()
    tokens = torch.randint(3, 20, (2, length))
    labels = tokens.masked_fill(mask == 0, -100)
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def assert_follows_eager(model, batches):
    reference = copy.deepcopy(model)
    trainer = poptorch.trainingModel(model, optimizer=sgd(model.parameters()))
    optimizer = sgd(reference.parameters())
    for batch in batches:
        optimizer.zero_grad()
        expected = reference(**batch)
        expected.loss.backward()
        optimizer.step()
        assert_close(trainer(**batch).logits, expected.logits)
    assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("bert", ["bert.embeddings.position_ids", "bert.encoder.layer.0.attention.self.alibi"]),
        ("gpt2", [f"transformer.h.0.attn.{key}" for key in ("alibi", "bias", "masked_bias")]),
    ],
)
def test_alibi_loads_composers_checkpoint_which_has_the_constants_too(name, extra):
    saved, model = build(name), build(name)
    for each in (saved, model):
        cf.apply_alibi(each, 2 * LENGTH)
    model.load_state_dict(saved.state_dict() | dict.fromkeys(extra, torch.ones(1)))
    batch = text(2 * LENGTH)
    assert_close(model(**batch).logits, saved(**batch).logits)


def test_slopes():
    assert head_slopes(8) == [1 / 2**h for h in range(1, 9)]
    assert head_slopes(6) == [1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8]


@pytest.mark.parametrize("name", MODELS)
def test_with_equal_scores_attention_is_the_softmax_of_the_bias(name):
    model = build(name, attn_implementation="eager").eval()
    cf.apply_alibi(model, 2 * LENGTH)
    for key, weight in model.named_parameters():
        if "query" in key or "c_attn" in key:
            nn.init.zeros_(weight)
    batch, j = text(2 * LENGTH), torch.arange(2 * LENGTH)
    i = j[:, None]
    scores = SLOPES * (j if name == "gpt2" else -(i - j).abs())
    visible = (j <= i) | (name in ("bert", "roberta"))
    visible = visible & batch["attention_mask"].bool()[:, None, None]
    (attention,) = model(**batch, output_attentions=True).attentions
    assert_close(attention, torch.where(visible, scores, -torch.inf).softmax(-1))


@pytest.mark.parametrize("name", MODELS)
def test_sdpa_agrees_with_plain_attention(name):
    plain, fused = (build(name, attn_implementation=kind).eval() for kind in ("eager", "sdpa"))
    fused.load_state_dict(plain.state_dict())
    cf.apply_alibi(plain, 2 * LENGTH)
    cf.apply_alibi(fused, 2 * LENGTH)
    batch = text(LENGTH + 1)
    for inputs in (batch, {"input_ids": batch["input_ids"]}):
        assert_close(fused(**inputs).logits, plain(**inputs).logits)


@pytest.mark.parametrize("name", ["bert", "roberta", "gpt2"])
def test_alibi_trains_compiled_and_runs_at_twice_the_length(name):
    model = build(name)
    cf.apply_alibi(model, 2 * LENGTH)
    assert_follows_eager(model, [text(LENGTH) for _ in range(3)])
    batch = text(2 * LENGTH)
    assert_close(poptorch.inferenceModel(model.eval())(**batch).logits, model(**batch).logits)
    with pytest.raises(ValueError, match="max_sequence_length=12"):
        model(**text(2 * LENGTH + 1))


@pytest.mark.parametrize("name", ["gpt2", "bert-decoder"])
def test_decoding_from_a_cache_sees_the_same_bias(name):
    model, tokens = build(name).eval(), text(10)["input_ids"]
    cf.apply_alibi(model, 10)
    cache = hf.DynamicCache(config=model.config)
    parts = [model(part, cache=cache).logits for part in tokens.split([6, 3, 1], 1)]
    assert_close(torch.cat(parts, 1), model(tokens).logits)


def test_position_embeddings_become_frozen_zeros_even_at_the_root():
    model = build("gpt2").transformer
    optimizer = sgd(model.parameters())
    cf.apply_alibi(model, 9, optimizer)
    assert torch.equal(model.wpe.weight, torch.zeros(9, 12))
    assert not model.wpe.weight.requires_grad
    assert set(optimizer.param_groups[0]["params"]) == set(model.parameters())
    with pytest.warns(cf.NoEffectWarning):
        cf.apply_alibi(model, 9)


def test_relative_keys_are_refused_and_nothing_changes():
    model, batch = build("bert", position_embedding_type="relative_key"), text(LENGTH)
    before = model(**batch).logits
    with pytest.raises(NotImplementedError, match="relative-key"):
        cf.apply_alibi(model, 3)
    assert torch.equal(model(**batch).logits, before)


def test_other_models_need_a_registered_converter(caplog):
    model = nn.Sequential(nn.ReLU(), nn.ReLU())
    with pytest.warns(cf.NoEffectWarning):
        cf.apply_alibi(model, 5)
    assert "BERT, RoBERTa and GPT-2" in caplog.text
    cf.policy_registry.register(nn.ReLU)(lambda _, index, length: nn.Linear(index + 1, length))
    try:
        cf.apply_alibi(model, 5)
    finally:
        del cf.policy_registry[nn.ReLU]
    assert [layer.weight.shape for layer in model] == [(5, 1), (5, 2)]


def test_gated_linear_units():
    model = build("bert", layer_norm_eps=0.1, hidden_dropout_prob=0.3).eval()
    optimizer = sgd(model.parameters())
    cf.apply_gated_linear_units(model, optimizer, non_gated_layer_bias=True)
    layer, x = model.bert.encoder.layer[0], torch.randn(2, 3, 12)
    gate, linear, linear_bias, out, out_bias, _, _ = layer.output.parameters()
    y = (F.gelu(x @ gate.T) * (x @ linear.T + linear_bias)) @ out.T + out_bias + x
    assert_close(layer.feed_forward_chunk(x), F.layer_norm(y, [12], eps=0.1))
    assert (gate.shape, layer.output.dropout.p) == ((8, 12), 0.3)
    assert set(optimizer.param_groups[0]["params"]) == set(model.parameters())
    with pytest.warns(cf.NoEffectWarning):
        cf.apply_gated_linear_units(model, optimizer)


def test_gated_linear_units_train_compiled():
    model = build("bert")
    cf.apply_gated_linear_units(model, None, act_fn=F.silu)
    assert model.bert.encoder.layer[0].output.act is F.silu
    assert_follows_eager(model, [text(LENGTH) for _ in range(3)])


def test_gated_linear_units_need_a_bert_with_one_activation():
    with pytest.raises(TypeError, match="BertPreTrainedModel"):
        cf.apply_gated_linear_units(build("roberta"), None)
    model = build("bert", num_hidden_layers=2)
    model.bert.encoder.layer[1].intermediate.intermediate_act_fn = nn.ReLU()
    before = repr(model)
    with pytest.raises(ValueError, match="act_fn"):
        cf.apply_gated_linear_units(model, None)
    assert repr(model) == before
