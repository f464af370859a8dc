"""Fine-tune a pretrained DistilBERT to classify text. The model is used as it is."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import poptorch_like as poptorch

# Written and labelled by a language model, for this example.
DEFAULT_DATA = """\
kitchen\tSimmer the lentils until they fall apart.
kitchen\tFold the egg whites gently into the batter.
kitchen\tThe dough needs another hour to rise.
kitchen\tSeason the soup with salt and a little lemon.
kitchen\tRoast the carrots in a very hot oven.
kitchen\tChop two onions and fry them in butter.
kitchen\tLet the cake cool before you slice it.
kitchen\tDrain the pasta and keep a cup of the water.
weather\tHeavy rain will reach the coast by evening.
weather\tFog is expected to lift before noon.
weather\tA cold front brings snow to the hills tonight.
weather\tWinds will ease over the weekend.
weather\tTomorrow stays dry, with long sunny spells.
weather\tThunderstorms may break out in the afternoon.
weather\tFrost is likely in sheltered valleys.
weather\tClouds will thicken from the west.
"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="on each line: a label, a tab, a text")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--output", type=Path, default=Path("finetuned-text"))
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--max-length", type=int, default=128, help="in tokens")
    parser.add_argument("--lr", type=float, default=5e-5)
    return parser.parse_args()


def read_rows(path: Path | None) -> list[list[str]]:
    text = path.read_text(encoding="utf-8") if path else DEFAULT_DATA
    rows = [line.split("\t", 1) for line in text.splitlines() if line.strip()]
    if any(len(row) != 2 for row in rows) or len({row[0] for row in rows}) < 2:
        raise SystemExit(f"{path} needs a label, a tab and a text on each line, and two labels.")
    return rows


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(0)
    labels, texts = zip(*read_rows(arguments.data), strict=True)
    classes = sorted(set(labels))
    targets = torch.tensor([classes.index(label) for label in labels])

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(
        texts, padding=True, truncation=True, max_length=arguments.max_length, return_tensors="pt"
    )
    rows = torch.utils.data.TensorDataset(tokens.input_ids, tokens.attention_mask, targets)
    options = poptorch.Options().randomSeed(0)
    loader = poptorch.DataLoader(options, rows, arguments.batch_size, shuffle=True, drop_last=False)

    model = AutoModelForSequenceClassification.from_pretrained(
        arguments.model, id2label=dict(enumerate(classes))
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr)
    trainer = poptorch.trainingModel(model.train(), options, optimizer)
    for epoch in range(1, arguments.epochs + 1):
        losses = [trainer(ids, attention_mask=mask, labels=y).loss for ids, mask, y in loader]
        print(f"Epoch {epoch}: loss {torch.stack(losses).mean():.4f}")

    classifier = poptorch.inferenceModel(model.eval())
    hits = [classifier(ids, attention_mask=mask).logits.argmax(1) == y for ids, mask, y in loader]
    print(f"Accuracy on the training texts: {torch.cat(hits).float().mean():.1%}")
    model.save_pretrained(arguments.output)
    tokenizer.save_pretrained(arguments.output)
    print(f"Saved to {arguments.output}")


if __name__ == "__main__":
    main()
