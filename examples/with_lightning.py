"""Train a CNN on scikit-learn's handwritten digits with Lightning. One line compiles the model."""

import lightning
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 4 * 4, 10)),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self(images), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        images, labels = batch
        self.log("accuracy", (self(images).argmax(1) == labels).float().mean(), prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=2e-3)


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    pixels = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    train, test = random_split(TensorDataset(pixels, torch.tensor(digits.target)), [0.8, 0.2])

    model = Classifier()
    model.compile(backend="poptorch_like")

    trainer = lightning.Trainer(max_epochs=10, logger=False, enable_checkpointing=False)
    loader = DataLoader(train, batch_size=32, shuffle=True, drop_last=True)
    trainer.fit(model, loader, DataLoader(test, batch_size=len(test)))
    print(f"Accuracy on {len(test)} held-out digits: {trainer.callback_metrics['accuracy']:.1%}")


if __name__ == "__main__":
    main()
