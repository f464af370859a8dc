"""Step 3, with torch again: import the trained state, and compare it with training in place."""

import sys
from pathlib import Path

import numpy as np
import torch
from export import make_trainer
from train import EPOCHS


def main(folder: Path) -> None:
    data = {name: torch.from_numpy(array) for name, array in np.load(folder / "data.npz").items()}
    imported = make_trainer()
    imported.importState(folder / "trained.safetensors")

    in_place = make_trainer()
    for _ in range(EPOCHS):
        for batch in zip(data["images"], data["labels"], strict=True):
            in_place(*batch)

    with torch.no_grad():
        pairs = zip(imported.parameters(), in_place.parameters(), strict=True)
        print(f"Largest difference in a weight: {max((a - b).abs().max() for a, b in pairs):.1e}")
        guesses = imported.model.eval()(data["test_images"]).argmax(1)
    print(f"Accuracy on held-out digits: {(guesses == data['test_labels']).float().mean():.1%}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "digits_step"))
