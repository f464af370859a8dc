"""Step 1, with torch: write the digits model's training step, state and data to a folder."""

import sys
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits

import poptorch_like as poptorch

sys.path.insert(0, str(Path(__file__).parent.parent))
from digits import Classifier

BATCH, TRAINING_ROWS = 32, 1440


def make_trainer() -> poptorch.PoplarExecutor:
    options = poptorch.Options().randomSeed(0)
    model = Classifier()
    # The norm removes this bias, so its gradient is rounding noise, which AdamW would amplify.
    model.layers[0].bias.requires_grad_(False)
    return poptorch.trainingModel(model, options, torch.optim.AdamW(model.parameters(), lr=2e-3))


def main(folder: Path) -> None:
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images = (digits.images[order, None] / 16).astype(np.float32)
    labels = digits.target[order].astype(np.int64)

    trainer = make_trainer()
    trainer.compile(torch.from_numpy(images[:BATCH]), torch.from_numpy(labels[:BATCH]))
    trainer.exportStep(folder)
    np.savez(
        folder / "data.npz",
        images=images[:TRAINING_ROWS].reshape(-1, BATCH, 1, 8, 8),
        labels=labels[:TRAINING_ROWS].reshape(-1, BATCH),
        test_images=images[TRAINING_ROWS:],
        test_labels=labels[TRAINING_ROWS:],
    )
    print(f"Wrote the step to {folder}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "digits_step"))
