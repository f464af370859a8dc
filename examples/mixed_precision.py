"""Train on scikit-learn's digits in float32, under autocast, O1 and O2; plot loss and scale."""

import argparse
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn

import poptorch_like as poptorch
from poptorch_like.apex import amp

MODES = ("float32", "autocast", "O1", "O2")
BATCH = 32


def cnn() -> nn.Module:
    return nn.Sequential(
        nn.Unflatten(1, (1, 8)),
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
    )


class Transformer(nn.Module):
    """Reads an image as a sequence of its rows."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.embed = nn.Linear(8, width)
        self.positions = nn.Parameter(torch.randn(8, width))
        self.encoder = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0, batch_first=True)
        self.head = nn.Linear(8 * width, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.encoder(self.embed(images) + self.positions).flatten(1))


NETWORKS = {"cnn": cnn, "transformer": Transformer}


class Classifier(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        """The loss if there are labels, else the scores."""
        scores = self.network(images).float()
        return scores if labels is None else nn.functional.cross_entropy(scores, labels)


class Run(NamedTuple):
    losses: list[float]
    scales: list[float]
    accuracy: float


def train(network: str, mode: str, epochs: int) -> Run:
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images / 16).float(), torch.tensor(digits.target)
    seen, held_out = torch.randperm(len(labels)).split(45 * BATCH)

    model = Classifier(NETWORKS[network]())
    # The default waits 2000 clean steps to grow, which a run this short would never show.
    scaler = poptorch.optim.LossScaler(interval=25)
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=3e-3)
    if mode == "autocast":
        model.autocast()
        optimizer.loss_scaling = scaler
    elif mode != "float32":
        amp.initialize(model, optimizer, opt_level=mode, loss_scale=scaler, verbosity=0)
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)

    losses, scales = [], []
    for _ in range(epochs):
        for batch in seen[torch.randperm(len(seen))].split(BATCH):
            losses.append(trainer(images[batch], labels[batch]).item())
            scales.append(scaler.scale)
        schedule.step()
    guesses = poptorch.inferenceModel(model.eval())(images[held_out]).argmax(1)
    return Run(losses, scales, (guesses == labels[held_out]).float().mean().item())


def plot(runs: dict[str, Run], path: Path) -> None:
    figure = Figure(figsize=(7, 6), layout="constrained")
    loss, scale = figure.subplots(2, sharex=True)
    for i, (mode, run) in enumerate(runs.items()):
        loss.plot(run.losses, f"C{i}", label=mode, linewidth=0.8)
        if mode != "float32":
            scale.plot(run.scales, f"C{i}", drawstyle="steps-post")
    loss.set(ylabel="Training loss", yscale="log")
    loss.legend()
    scale.set(xlabel="Step", ylabel="Loss scale")
    scale.set_yscale("log", base=2)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", choices=NETWORKS, default="cnn")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--plot", type=Path, default=Path("mixed_precision.png"))
    args = parser.parse_args()
    runs = {}
    for mode in MODES:
        runs[mode] = train(args.network, mode, args.epochs)
        print(f"{mode:>8}: {runs[mode].accuracy:.1%} of the held-out digits")
    plot(runs, args.plot)
    print(f"Wrote {args.plot}")


if __name__ == "__main__":
    main()
