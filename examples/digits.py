"""Train and score a small CNN on scikit-learn's handwritten digits. Needs no download."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import TensorDataset, random_split
from tqdm import trange

import poptorch_like as poptorch

EPOCHS = 20


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 4 * 4, 10)),
        )

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        """The loss if there are labels, else the scores."""
        scores = self.layers(images)
        return scores if labels is None else nn.functional.cross_entropy(scores, labels)


def main() -> None:
    options = poptorch.Options().deviceIterations(4).randomSeed(0)
    digits = load_digits()
    pixels = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    train, test = random_split(TensorDataset(pixels, torch.tensor(digits.target)), [0.8, 0.2])
    loader = poptorch.DataLoader(options, train, batch_size=16, shuffle=True)

    model = Classifier()
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=2e-3)
    trainer = poptorch.trainingModel(model, options, optimizer)
    with trange(EPOCHS, desc="Training", unit="epoch") as epochs:
        for _ in epochs:
            losses = [trainer(images, labels) for images, labels in loader]
            epochs.set_postfix(loss=f"{torch.stack(losses).mean():.4f}")
    print(trainer.summary())

    images, labels = test[:]
    scores = poptorch.inferenceModel(model.eval())(images)
    accuracy = (scores.argmax(1) == labels).float().mean()
    print(f"Accuracy on {len(labels)} held-out digits: {accuracy:.1%}")


if __name__ == "__main__":
    main()
