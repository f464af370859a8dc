"""Train one model in several processes, each on its share of the data. Needs no download.

torchrun --standalone --nproc-per-node 2 examples/distributed.py
"""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import TensorDataset, random_split

import poptorch_like as poptorch

EPOCHS = 30


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def forward(self, pixels: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.layers(pixels), labels)


def main() -> None:
    # One seed everywhere, so that all processes split and shuffle the data alike.
    options = poptorch.Options().randomSeed(0)
    options.Distributed.timeout(60)
    digits = load_digits()
    pixels = torch.tensor(digits.data, dtype=torch.float32) / 16
    train, test = random_split(TensorDataset(pixels, torch.tensor(digits.target)), [0.8, 0.2])
    loader = poptorch.DataLoader(options, train, batch_size=32, shuffle=True)

    model = Classifier()
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=5e-3)
    trainer = poptorch.trainingModel(model, options, optimizer)
    for _ in range(EPOCHS):
        for batch in loader:
            trainer(*batch)

    pixels, labels = test[:]
    accuracy = (model.layers(pixels).argmax(1) == labels).float().mean()
    process = f"Process {options.Distributed.processId} of {options.Distributed.numProcesses}"
    print(f"{process}: {len(loader)} steps an epoch, accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
