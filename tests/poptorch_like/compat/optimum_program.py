"""Trains and generates with Optimum Graphcore, and compares that with eager transformers."""

import copy
import tempfile
from pathlib import Path

import torch
import transformers
from optimum.graphcore import IPUConfig, IPUTrainer, IPUTrainingArguments, pipeline
from optimum.graphcore.modeling_utils import to_pipelined
from torch.testing import assert_close

from tests.oracle import sgd

ROWS, STEPS, WORDS = 8, 3, 64


class SGDTrainer(IPUTrainer):
    def create_optimizer(self):
        self.optimizer = self.optimizer or sgd(self.model.parameters())
        return self.optimizer


def ipu_config(**more):
    """Two stages, and one update for each pass over the data, whose order then does not matter."""
    return IPUConfig(
        ipus_per_replica=2,
        layers_per_ipu=[1, 1],
        gradient_accumulation_steps=ROWS // 2,
        executable_cache_dir="",
        **more,
    )


def trained(model, batch, folder, splits):
    """The model that `IPUTrainer` saves, once it has been checked against an eager loop."""
    twin = copy.deepcopy(model)
    optimizer = sgd(twin.parameters())
    for _ in range(STEPS):
        optimizer.zero_grad()
        twin(**batch).loss.backward()
        optimizer.step()

    arguments = IPUTrainingArguments(
        folder,
        fp32=True,
        num_train_epochs=STEPS,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        lr_scheduler_type="constant",
        save_steps=1,  # Each checkpoint replaces the parameters of a split embedding.
        report_to=[],
    )
    rows = [{key: x[i] for key, x in batch.items()} for i in range(ROWS)]
    data = {"train_dataset": rows, "eval_dataset": rows}
    trainer = SGDTrainer(
        model, ipu_config(embedding_serialization_factor=splits), arguments, **data
    )
    trainer.train()
    assert_close(trainer.evaluate()["eval_loss"], twin(**batch).loss.item(), rtol=1e-5, atol=0)
    trainer.save_model()
    saved = type(twin).from_pretrained(folder)
    assert_close(saved.state_dict(), twin.state_dict())
    return saved


def check_bert(folder):
    config = transformers.BertConfig(WORDS, 16, 2, 2, 32, "gelu", 0.0, 0.0, 16)
    tokens = torch.randint(1, WORDS, (ROWS, 12))
    lengths = torch.randint(6, 13, (ROWS, 1))
    batch = {"input_ids": tokens, "attention_mask": (torch.arange(12) < lengths).long()}
    batch |= {"token_type_ids": 0 * tokens, "labels": torch.randint(2, (ROWS,))}
    trained(transformers.BertForSequenceClassification(config), batch, folder, splits=2)


def check_gpt2(folder):
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    special = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    config = transformers.GPT2Config(WORDS, 16, 16, 2, 2, **dropout, **special)
    config.initializer_range = 0.3
    tokens = torch.randint(1, WORDS, (ROWS, 12))
    batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
    model = trained(transformers.GPT2LMHeadModel(config), batch, folder, splits=3)

    pipelined = to_pipelined(copy.deepcopy(model), ipu_config().eval()).parallelize(
        for_generation=True
    )
    for beams in (1, 2):
        how = {"max_length": 12, "num_beams": beams}
        assert_close(
            pipelined.generate(tokens[:2, :4], **how), model.generate(tokens[:2, :4], **how)
        )


def assert_generates_as_eager(model, inputs, **caches):
    how = {"max_length": 8, "num_beams": 1}
    pipelined = to_pipelined(copy.deepcopy(model), ipu_config().eval())
    pipelined.parallelize(for_generation=True, use_cache=True, batch_size=2, **how, **caches)
    assert_close(pipelined.eval().generate(**inputs, **how).long(), model.generate(**inputs, **how))


def check_caches(folder):
    sizes = {"vocab_size": WORDS, "d_model": 16, "init_std": 0.3}
    for half in ("encoder", "decoder"):
        sizes |= {f"{half}_layers": 1, f"{half}_ffn_dim": 16, f"{half}_attention_heads": 2}
    tokens = torch.randint(3, WORDS, (2, 12))
    bart = transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes)).eval()
    assert_generates_as_eager(bart, {"input_ids": tokens, "attention_mask": 0 * tokens + 1})

    sizes |= {"num_mel_bins": 4, "max_source_positions": 6, "begin_suppress_tokens": None}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    whisper = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes))
    caches = {"use_cross_cache": True, "encoder_max_length": 6}
    assert_generates_as_eager(whisper.eval(), {"inputs": torch.randn(2, 4, 12)}, **caches)


def check_pipeline(folder):
    words = Path(folder, "vocab.txt")
    words.write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb\nc")
    tokenizer = transformers.BertTokenizer(words, model_max_length=8)
    model = transformers.BertForMaskedLM(transformers.BertConfig(8, 16, 2, 2, 32)).eval()
    eager = transformers.pipeline("fill-mask", copy.deepcopy(model), tokenizer=tokenizer)
    how = {"fp16": False, "padding": "max_length", "max_length": 8}
    compiled = pipeline("fill-mask", model, ipu_config(), tokenizer=tokenizer, **how)
    for text in ("a [MASK]", "b [MASK] c"):
        ours, theirs = ({x["token"]: x["score"] for x in each(text)} for each in (compiled, eager))
        assert_close(ours, theirs, rtol=1e-5, atol=0)


for check in (check_bert, check_gpt2, check_caches, check_pipeline):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        check(folder)
