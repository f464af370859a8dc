"""Tiny models from transformers, as they are, against eager PyTorch."""

import copy

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.oracle import sgd

pytestmark = pytest.mark.integration
VOCABULARY = 40
ENCODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
DECODER = ENCODER | {"num_key_value_heads": 1}
SEQ2SEQ = {
    "vocab_size": VOCABULARY,
    "d_model": 16,
    **dict.fromkeys(("encoder_layers", "decoder_layers", "decoder_start_token_id"), 1),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 24),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
}


def text():
    mask = (torch.arange(7) < torch.randint(2, 8, (3, 1))).long()
    return {"input_ids": torch.randint(3, VOCABULARY, (3, 7)) * mask, "attention_mask": mask}


def classes():
    return {"labels": torch.randint(2, (3,))}


def text_to_class():
    return text() | classes()


def text_to_itself():
    batch = text()
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def text_to_text():
    return text() | {"labels": text_to_itself()["labels"][:, :5].contiguous()}


def image_to_class():
    return {"pixel_values": torch.randn(3, 3, 16, 16)} | classes()


def speech_to_text():
    return {"input_features": torch.randn(3, 8, 12), "labels": text_to_itself()["labels"]}


def sound_to_class():
    mask = (torch.arange(60) < torch.randint(30, 61, (3, 1))).long()
    return {"input_values": torch.randn(3, 60), "attention_mask": mask} | classes()


def sound_to_text():
    labels = torch.randint(1, VOCABULARY, (3, 3))
    return sound_to_class() | {"labels": labels.masked_fill(torch.rand(3, 3) < 0.3, -100)}


def text_to_some_classes():
    return text() | {"labels": torch.randint(2, (3,)).index_fill(0, torch.randint(3, (2,)), -100)}


SOUND = ENCODER | {"conv_dim": [8, 8], "conv_stride": [3, 2], "conv_kernel": [5, 3]}
SOUND |= {"mask_time_prob": 0.0, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
MODELS = {
    "bert": (hf.BertForMaskedLM, ENCODER, text_to_itself),
    "distilbert": (
        hf.DistilBertForSequenceClassification,
        {"vocab_size": VOCABULARY, "dim": 16, "hidden_dim": 24, "n_layers": 1, "n_heads": 2},
        text_to_class,
    ),
    "gpt2": (
        hf.GPT2LMHeadModel,
        {"vocab_size": VOCABULARY, "n_embd": 16, "n_layer": 2, "n_head": 2},
        text_to_itself,
    ),
    "llama": (hf.LlamaForCausalLM, DECODER, text_to_itself),
    "t5": (
        hf.T5ForConditionalGeneration,
        {"vocab_size": VOCABULARY, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1}
        | {"num_heads": 2, "decoder_start_token_id": 0},
        text_to_text,
    ),
    "vit": (
        hf.ViTForImageClassification,
        ENCODER | {"image_size": 16, "patch_size": 8},
        image_to_class,
    ),
    "resnet": (
        hf.ResNetForImageClassification,
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
        image_to_class,
    ),
    "whisper": (
        hf.WhisperForConditionalGeneration,
        SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 6, "max_target_positions": 8},
        speech_to_text,
    ),
    "roberta": (hf.RobertaForSequenceClassification, ENCODER | {"pad_token_id": 0}, text_to_class),
    "bart": (hf.BartForConditionalGeneration, SEQ2SEQ, text_to_text),
    "mistral": (hf.MistralForCausalLM, DECODER | {"sliding_window": 3}, text_to_itself),
    "mixtral": (hf.MixtralForCausalLM, DECODER | {"num_local_experts": 3}, text_to_itself),
    "swin": (
        hf.SwinForImageClassification,
        {"image_size": 16, "patch_size": 2, "embed_dim": 8, "window_size": 2}
        | {"depths": [2], "num_heads": [2]},
        image_to_class,
    ),
    "convnext": (
        hf.ConvNextForImageClassification,
        {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
        image_to_class,
    ),
    "wav2vec2": (hf.Wav2Vec2ForSequenceClassification, SOUND, sound_to_class),
    "wav2vec2-ctc": (hf.Wav2Vec2ForCTC, SOUND | {"ctc_loss_reduction": "mean"}, sound_to_text),
    "deberta": (
        hf.DebertaV2ForSequenceClassification,
        ENCODER | {"pooler_hidden_size": 16},
        text_to_some_classes,
    ),
}


def build(name):
    """The model without dropout, whose masks are not eager's, and a maker of its batches."""
    kind, sizes, make_batch = MODELS[name]
    config = kind.config_class(**sizes)
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    return kind(config), make_batch


def loss_and_scores(result):
    return {"loss": result.loss} | {key: result[key] for key in result if "logits" in key}


def assert_follows_eager(model, make_batch):
    reference = copy.deepcopy(model)
    optimizer = sgd(reference.parameters())
    trainer = poptorch.trainingModel(model, optimizer=sgd(model.parameters()))
    for _ in range(3):
        batch = make_batch()
        optimizer.zero_grad()
        result, expected = trainer(**batch), reference(**batch)
        expected.loss.backward()
        optimizer.step()
        assert type(result) is type(expected) and list(result) == list(expected)
        assert_close(loss_and_scores(result), loss_and_scores(expected))
    assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("name", MODELS)
def test_trains_as_eager(name):
    assert_follows_eager(*build(name))


def test_gradient_checkpointing():
    model, make_batch = build("llama")
    model.gradient_checkpointing_enable()
    assert_follows_eager(model, make_batch)


def test_a_cache_comes_back_and_goes_in_again():
    model = build("gpt2")[0].eval()
    runner, ids = poptorch.inferenceModel(model), torch.randint(VOCABULARY, (2, 6))
    cache = runner(ids[:, :5]).past_key_values
    assert_close(cache.layers[1].keys, model(ids[:, :5]).past_key_values.layers[1].keys)
    last = runner(ids[:, 5:], past_key_values=cache)
    assert_close(last.logits, model(ids).logits[:, 5:])
    assert last.past_key_values.get_seq_length() == 6


def test_hidden_states_come_once_from_every_trace():
    model = build("llama")[0].eval()
    reference, runner = copy.deepcopy(model), poptorch.inferenceModel(model)
    for length in (2, 3):
        batch = {"input_ids": torch.randint(VOCABULARY, (1, length)), "output_hidden_states": True}
        assert_close(runner(**batch).hidden_states, reference(**batch).hidden_states)


def test_save_pretrained_saves_trained_and_tied_weights(tmp_path):
    model, make_batch = build("gpt2")
    before = model.lm_head.weight.detach().clone()
    trainer = poptorch.trainingModel(model)
    trainer(**make_batch())
    trainer.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert not torch.equal(loaded.lm_head.weight, before)
