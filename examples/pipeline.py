"""Split a model into two balanced stages and train it as a pipeline. Needs no download."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import TensorDataset, random_split

import poptorch_like as poptorch

DEVICES = ["cuda:0", "cuda:1"] if torch.cuda.device_count() > 1 else ["cpu:0", "cpu:1"]
EPOCHS, WIDTH, MICRO_BATCH = 20, 256, 16


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        hidden = (part for _ in range(4) for part in (nn.Linear(WIDTH, WIDTH), nn.GELU()))
        self.layers = nn.Sequential(nn.Linear(64, WIDTH), *hidden, nn.Linear(WIDTH, 10))

    def forward(self, pixels: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.layers(pixels), labels)


def main() -> None:
    options = poptorch.Options().useDevices(DEVICES).randomSeed(0)
    options.Training.gradientAccumulation(8)
    digits = load_digits()
    pixels = torch.tensor(digits.data, dtype=torch.float32) / 16
    train, test = random_split(TensorDataset(pixels, torch.tensor(digits.target)), [0.8, 0.2])
    loader = poptorch.DataLoader(options, train, batch_size=MICRO_BATCH, shuffle=True)

    model = Classifier()
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=2e-3)
    trainer = poptorch.trainingModel(model, options, optimizer)
    trainer.compile(*next(iter(loader)))
    for ipu, name in enumerate(poptorch.suggestSplit(trainer, len(DEVICES)), start=1):
        print(f"Stage {ipu} begins at {name}")
        poptorch.BeginBlock(model.get_submodule(name), ipu_id=ipu)
    trainer.destroy()  # The next call compiles again, and sees the blocks.

    for _ in range(EPOCHS):
        for batch in loader:
            trainer(*batch)
    print(trainer.summary())
    poptorch.saveTimeline(trainer, "pipeline_trace.json")
    print("Open pipeline_trace.json in Perfetto or chrome://tracing to see the last step.")

    pixels, labels = test[:]
    accuracy = (model.layers(pixels).argmax(1) == labels).float().mean()
    print(f"Accuracy on {len(labels)} held-out digits: {accuracy:.1%}")


if __name__ == "__main__":
    main()
