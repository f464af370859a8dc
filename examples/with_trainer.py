"""Teach a small Llama to count with transformers' Trainer. One line compiles the model."""

import tempfile

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

PADDING, IGNORED, TOKENS = 0, -100, 64


def collate(rows: list[Tensor]) -> dict[str, Tensor]:
    """Each batch is as long as its longest row. Such lengths cost one more compilation in all."""
    ids = pad_sequence(rows, batch_first=True, padding_value=PADDING)
    mask = ids != PADDING
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask, IGNORED)}


def main() -> None:
    torch.manual_seed(0)
    starts, lengths = torch.randint(1, 40, (1600,)), torch.randint(4, 24, (1600,))
    rows = [start + torch.arange(length) for start, length in zip(starts, lengths, strict=True)]
    config = LlamaConfig(
        vocab_size=TOKENS,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    model = LlamaForCausalLM(config)
    model.compile(backend="poptorch_like")

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            num_train_epochs=1,
            gradient_accumulation_steps=2,
            learning_rate=3e-3,
            logging_steps=25,
            remove_unused_columns=False,
            dataloader_pin_memory=False,
        )
        trainer = Trainer(model, arguments, collate, rows)
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}")


if __name__ == "__main__":
    main()
