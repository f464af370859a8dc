"""Train a small CNN on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), and plot its loss.

Reads the four usual IDX files, gzipped or not, from a folder. Debian's package
dataset-fashion-mnist puts them in the default one.
"""

import argparse
import gzip
import struct
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from tqdm import tqdm

import poptorch_like as poptorch

BATCH = 32


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
        )

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        """The loss if there are labels, else the scores."""
        scores = self.layers(images.unsqueeze(1) / 255)
        return scores if labels is None else nn.functional.cross_entropy(scores, labels)


def read_idx(path: Path) -> Tensor:
    """An IDX file of bytes: the rank is its fourth byte, and the shape and the data follow."""
    packed = path.with_suffix(".gz")
    if not path.exists() and not packed.exists():
        raise SystemExit(
            f"Found neither {path} nor {packed.name}. Install Debian's dataset-fashion-mnist, "
            "or name the folder of the IDX files with --data."
        )
    data = bytearray(path.read_bytes() if path.exists() else gzip.decompress(packed.read_bytes()))
    shape = struct.unpack_from(f">{data[3]}I", data, 4)
    return torch.frombuffer(data, dtype=torch.uint8, offset=4 + 4 * len(shape)).view(shape)


def read_split(folder: Path, split: str) -> TensorDataset:
    images = read_idx(folder / f"{split}-images-idx3-ubyte")
    return TensorDataset(images, read_idx(folder / f"{split}-labels-idx1-ubyte").long())


def train(model: nn.Module, dataset: TensorDataset, epochs: int) -> list[float]:
    """Returns the mean loss of each call, which is ten steps."""
    options = poptorch.Options().deviceIterations(10).outputMode(poptorch.OutputMode.All)
    loader = poptorch.DataLoader(options, dataset, batch_size=BATCH, shuffle=True)
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=2e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))
    trainer = poptorch.trainingModel(model, options, optimizer)
    losses = []
    for epoch in range(1, epochs + 1):
        batches = tqdm(loader, desc=f"Epoch {epoch}")
        for images, labels in batches:
            losses.append(trainer(images, labels).mean().item())
            scheduler.step()
            batches.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return losses


@torch.no_grad()
def accuracy(model: nn.Module | poptorch.PoplarExecutor, dataset: TensorDataset) -> float:
    images, labels = dataset.tensors
    guesses = torch.cat([model(batch).argmax(1) for batch in images.split(100)])
    return (guesses == labels).float().mean().item()


def plot(losses: list[float], epochs: int, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(torch.linspace(0, epochs, len(losses)), losses)
    axes.set(title="Fashion-MNIST", xlabel="Epoch", ylabel="Training loss", ylim=(0, None))
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--plot", type=Path, default=Path("fashion_mnist_loss.png"))
    args = parser.parse_args()
    train_set, test_set = read_split(args.data, "train"), read_split(args.data, "t10k")

    torch.manual_seed(0)
    model = Classifier()
    plot(train(model, train_set, args.epochs), args.epochs, args.plot)
    model.eval()
    print(f"Test accuracy, compiled: {accuracy(poptorch.inferenceModel(model), test_set):.2%}")
    print(f"Test accuracy, plain model: {accuracy(model, test_set):.2%}")
    print(f"The loss is plotted in {args.plot}")


if __name__ == "__main__":
    main()
