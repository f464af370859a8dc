"""Take the options from a file, and load the batches while the step runs."""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import poptorch_like as poptorch


class Regression(nn.Linear):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return nn.functional.mse_loss(super().forward(x), y)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", default=Path(__file__).with_suffix(".conf"))
    options = poptorch.Options().loadFromFile(parser.parse_args().config)

    x = torch.randn(1024, 8)
    data = TensorDataset(x, x.sum(1, keepdim=True))
    mode = poptorch.DataLoaderMode.Async
    loader = poptorch.DataLoader(options, data, batch_size=4, shuffle=True, mode=mode)
    print(f"Each call takes {loader.combinedBatchSize} samples")

    model = Regression(8, 1)
    trainer = poptorch.trainingModel(model, options, torch.optim.SGD(model.parameters(), lr=0.02))
    for epoch in range(3):
        losses = torch.stack([trainer(*batch) for batch in loader])
        print(f"Epoch {epoch}: loss {losses.mean():.4f}")


if __name__ == "__main__":
    main()
