"""Train on Fashion-MNIST with and without a recipe of methods, and plot accuracy against time.

The recipe is blurpool, mixup, label smoothing, progressive resizing and an average of the weights.
`--without` leaves parts of it out. The time is that of training, compiling included.
"""

import argparse
import copy
import time
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import torch
from fashion_mnist import accuracy, read_split
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import poptorch_like as poptorch
from poptorch_like import functional as cf

RECIPE = ("blurpool", "mixup", "smoothing", "resizing", "ema")
BATCH, ITERATIONS = 32, 4


def block(inputs: int, outputs: int) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return [conv, nn.BatchNorm2d(outputs), nn.ReLU()]


class Classifier(nn.Module):
    """Takes images of any size, since it ends in a mean over the positions."""

    def __init__(self, smoothing: float) -> None:
        super().__init__()
        self.smoothing = smoothing
        self.layers = nn.Sequential(
            *(*block(1, 16), nn.MaxPool2d(2), *block(16, 32), nn.MaxPool2d(2), *block(32, 64)),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
        )

    def forward(self, images: Tensor, targets: Tensor | None = None) -> Tensor:
        """The loss if there are targets, which are indices or dense. Else the scores."""
        scores = self.layers(images.unsqueeze(1) / 255)
        if targets is None:
            return scores
        targets = cf.smooth_labels(scores, targets, self.smoothing)
        return nn.functional.cross_entropy(scores, targets)


def train(
    methods: Collection[str], dataset: TensorDataset, epochs: int, seed: int
) -> Iterator[tuple[float, nn.Module]]:
    """After each epoch, yields the seconds of training so far and the model to evaluate."""
    torch.manual_seed(seed)
    np.random.seed(seed)
    model = Classifier(smoothing=0.1 if "smoothing" in methods else 0)
    if "blurpool" in methods:
        cf.apply_blurpool(model)
    result = copy.deepcopy(model).eval()

    options = poptorch.Options().deviceIterations(ITERATIONS)
    loader = poptorch.DataLoader(options, dataset, batch_size=BATCH, shuffle=True)
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=5e-3)
    calls = epochs * len(loader)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, calls)
    trainer = poptorch.trainingModel(model, options, optimizer)
    if "ema" in methods:
        cf.track_ema(trainer, smoothing=0.98)

    seconds = 0.0
    for _ in range(epochs):
        start = time.perf_counter()
        for images, targets in loader:
            if "resizing" in methods and scheduler.last_epoch < calls / 2:
                images, targets = cf.resize_batch(images, targets, 0.75)
            if "mixup" in methods:
                dense = nn.functional.one_hot(targets, 10)
                images, others, mixing = cf.mixup_batch(images, dense)
                targets = (1 - mixing) * dense + mixing * others
            trainer(images, targets)
            scheduler.step()
        seconds += time.perf_counter() - start
        if "ema" in methods:
            cf.copy_ema(trainer, result)
        else:
            result.load_state_dict(model.state_dict())
        yield seconds, result


def plot(curves: dict[str, list[tuple[float, float]]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        axes.plot(*zip(*points, strict=True), marker="o", label=name)
    axes.set(title="Fashion-MNIST", xlabel="Seconds of training", ylabel="Test accuracy")
    axes.legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--train-size", type=int, default=12_800, help="images, up to 60000")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--without", nargs="+", choices=RECIPE, default=[])
    parser.add_argument("--plot", type=Path, default=Path("recipes_accuracy.png"))
    args = parser.parse_args()
    if args.train_size < BATCH * ITERATIONS or args.epochs < 1:
        parser.error(f"Train on at least {BATCH * ITERATIONS} images, for at least one epoch.")
    train_set = TensorDataset(*read_split(args.data, "train")[: args.train_size])
    test_set = read_split(args.data, "t10k")

    curves: dict[str, list[tuple[float, float]]] = {}
    for name, methods in (("Plain", set()), ("Recipe", set(RECIPE) - set(args.without))):
        scorer = None
        for seconds, model in train(methods, train_set, args.epochs, args.seed):
            scorer = scorer or poptorch.inferenceModel(model)
            score = accuracy(scorer, test_set)
            curves.setdefault(name, []).append((seconds, score))
            print(f"{name}, epoch {len(curves[name])}: {score:.2%} after {seconds:.1f} s")
    plot(curves, args.plot)
    print(f"The accuracies are plotted in {args.plot}")


if __name__ == "__main__":
    main()
