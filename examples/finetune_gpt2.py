"""Fine-tune a pretrained DistilGPT2 on plain text. The model is used as it is."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import poptorch_like as poptorch

# Written by a language model, for this example.
DEFAULT_TEXT = """\
The lighthouse keeps its own log. On Monday the wind came from the north and the lamp burned all
night. On Tuesday the wind came from the east, two boats passed the rocks, and the lamp burned all
night. On Wednesday there was fog, the horn sounded every minute, and the lamp burned all night. On
Thursday the supply boat brought oil, flour and letters, and the lamp burned all night. On Friday a
storm broke a window in the tower, and still the lamp burned all night. On Saturday the sea was
calm, the glass was mended, and the lamp burned all night. On Sunday nothing happened at all, and
the lamp burned all night. Then the week began again, and the wind came from the north.
"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="a text file")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--output", type=Path, default=Path("finetuned-gpt2"))
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--length", type=int, default=32, help="the tokens in a row of a batch")
    parser.add_argument("--lr", type=float, default=1e-4)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(0)
    text = arguments.data.read_text(encoding="utf-8") if arguments.data else DEFAULT_TEXT
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < arguments.length * arguments.batch_size:
        raise SystemExit(f"{len(tokens)} tokens fill no batch. Lower --length or --batch-size.")

    # The text is cut into rows of one length, so one compiled step serves every batch.
    rows = torch.utils.data.TensorDataset(tokens.unfold(0, arguments.length, arguments.length))
    options = poptorch.Options().randomSeed(0)
    loader = poptorch.DataLoader(options, rows, arguments.batch_size, shuffle=True)

    model = AutoModelForCausalLM.from_pretrained(arguments.model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr)
    trainer = poptorch.trainingModel(model.train(), options, optimizer)
    for epoch in range(1, arguments.epochs + 1):
        losses = [trainer(ids, labels=ids, use_cache=False).loss for (ids,) in loader]
        print(f"Epoch {epoch}: loss {torch.stack(losses).mean():.4f}")

    # The model holds the trained weights, so its own eager methods use them.
    sample = model.eval().generate(
        **tokenizer(text[:30], return_tensors="pt"),
        max_new_tokens=24,
        pad_token_id=tokenizer.eos_token_id,
    )
    print(tokenizer.decode(sample[0]))
    model.save_pretrained(arguments.output)
    tokenizer.save_pretrained(arguments.output)
    print(f"Saved to {arguments.output}")


if __name__ == "__main__":
    main()
