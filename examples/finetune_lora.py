"""Train a LoRA adapter for a chat model, on batches whose length varies. Needs peft."""

import argparse
import itertools
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

import poptorch_like as poptorch

WORDS = "apple bridge cloud door engine field glass horse island key lamp moon north river stone"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="lines of a prompt, a tab and an answer")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", type=Path, default=Path("finetuned-lora"))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--lr", type=float, default=5e-4)
    parser.add_argument("--eager", action="store_true", help="train with plain PyTorch, to compare")
    return parser.parse_args()


def read_rows(path: Path | None) -> list[list[str]]:
    """Without a file, the task is to say a few words backwards."""
    if path is None:
        choose = random.Random(0)
        lists = (choose.choices(WORDS.split(), k=choose.randint(2, 14)) for _ in range(800))
        return [[f"Backwards: {' '.join(words)}", " ".join(reversed(words))] for words in lists]
    rows = [line.split("\t", 1) for line in path.read_text(encoding="utf-8").splitlines() if line]
    if not rows or any(len(row) != 2 for row in rows):
        raise SystemExit(f"{path} needs a prompt, a tab and an answer on each line.")
    return rows


def tokenized(tokenizer: Any, prompt: str, answer: str) -> dict[str, list[int]]:
    """Only the answer's tokens have labels."""
    asked = tokenizer(f"{prompt}\n").input_ids
    answered = tokenizer(answer + tokenizer.eos_token, add_special_tokens=False).input_ids
    return {"input_ids": asked + answered, "labels": [-100] * len(asked) + answered}


def eager_trainer(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Callable[..., Any]:
    def step(**batch: Any) -> Any:
        optimizer.zero_grad()
        result = model(**batch)
        result.loss.backward()
        optimizer.step()
        return result

    return step


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(0)
    rows = read_rows(arguments.data)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    # The collator pads each batch to its own longest row.
    loader = torch.utils.data.DataLoader(
        [tokenized(tokenizer, *row) for row in rows],
        arguments.batch_size,
        shuffle=True,
        collate_fn=DataCollatorForSeq2Seq(tokenizer),
        generator=torch.Generator().manual_seed(0),
    )
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    base = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16)).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], arguments.lr)
    if arguments.eager:
        trainer = eager_trainer(model, optimizer)
    else:
        # Neither option is needed. They spare the first compilation, and the memory of the logits.
        options = poptorch.Options().varyingDimensions(input_ids=1, attention_mask=1, labels=1)
        trainer = poptorch.trainingModel(model, options.returnOnly("loss"), optimizer)

    start = time.perf_counter()
    for step, batch in enumerate(itertools.islice(batches, arguments.steps), 1):
        loss = trainer(**batch, use_cache=False).loss
        if step == 1 or step % 10 == 0:
            print(f"Step {step}: {batch.input_ids.shape[1]} tokens a row, loss {loss:.4f}")
    print(f"Trained in {time.perf_counter() - start:.1f} s")
    model.save_pretrained(arguments.output)
    print(f"Saved to {arguments.output}")

    writer = model.eval() if arguments.eager else poptorch.inferenceModel(model.eval())
    prompt = tokenizer(f"{rows[0][0]}\n", return_tensors="pt")
    print(tokenizer.decode(writer.generate(**prompt, max_new_tokens=24)[0]))


if __name__ == "__main__":
    main()
