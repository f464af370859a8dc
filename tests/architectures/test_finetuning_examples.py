"""The fine-tuning examples, on tiny models that are made here."""

import re
import runpy
import string
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

pytestmark = pytest.mark.integration

EXAMPLES = Path(__file__).parents[2] / "examples"
LETTERS = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS]
CASES = {
    "finetune_text.py": (
        hf.DistilBertForMaskedLM,
        {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2},
        "up\taa a\ndown\tzz zzz z\n" * 4,
    ),
    "finetune_gpt2.py": (hf.GPT2LMHeadModel, {"n_embd": 16, "n_layer": 1, "n_head": 2}, "ab " * 70),
}


@pytest.mark.parametrize("example", CASES)
def test_learns_the_users_text_and_saves_the_weights(example, tmp_path, monkeypatch, capsys):
    kind, sizes, text = CASES[example]
    start, data, output = tmp_path / "start", tmp_path / "data.txt", tmp_path / "output"
    kind(kind.config_class(vocab_size=len(WORDS), **sizes)).save_pretrained(start)
    hf.DistilBertTokenizer(vocab={word: i for i, word in enumerate(WORDS)}).save_pretrained(start)
    data.write_text(text)
    arguments = [data, "--model", start, "--output", output, "--lr", 0.02, "--epochs", 12]
    monkeypatch.setattr(sys, "argv", [example, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / example), run_name="__main__")
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", capsys.readouterr().out)]
    assert losses[-1] < losses[0] / 2
    before, after = (
        hf.AutoModel.from_pretrained(f).get_input_embeddings() for f in (start, output)
    )
    assert not torch.equal(before.weight, after.weight)


def test_an_adapter_trains_on_lengths_that_vary_as_in_eager(tmp_path, monkeypatch, capsys, traces):
    start, data = tmp_path / "start", tmp_path / "data.txt"
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes)
    hf.LlamaForCausalLM(config).save_pretrained(start)
    vocabulary = {word: i for i, word in enumerate(WORDS)}
    hf.DistilBertTokenizer(vocab=vocabulary, eos_token="[SEP]").save_pretrained(start)
    data.write_text("".join(f"{'a ' * n}\t{'z ' * n}\n" for n in range(1, 9)))
    printed = []
    for flags in ([], ["--eager"]):
        arguments = [data, "--model", start, "--output", tmp_path, "--lr", 0.02, "--steps", 20]
        monkeypatch.setattr(sys, "argv", ["finetune_lora.py", *map(str, arguments), *flags])
        runpy.run_path(str(EXAMPLES / "finetune_lora.py"), run_name="__main__")
        printed.append(capsys.readouterr().out)
    ours, eager = ([*map(float, re.findall(r"loss ([\d.]+)", each))] for each in printed)
    assert ours == pytest.approx(eager, abs=2e-4) and ours[-1] < ours[0]
    assert printed[0].splitlines()[-1] == printed[1].splitlines()[-1]
    assert len(traces) <= 4 and (tmp_path / "adapter_model.safetensors").exists()
