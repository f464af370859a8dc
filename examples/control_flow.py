"""A loop, a branch and a slice that follow the data, in a model that is compiled once."""

import torch
from torch import Tensor

import poptorch_like as poptorch


def square_root(x: Tensor) -> Tensor:
    """Newton's method."""
    return poptorch.for_loop(12, lambda guess: (guess + x / guess) / 2, [x])[0]


def roots_in_window(values: Tensor, start: Tensor) -> Tensor:
    """The square roots of three values, or zeros unless all of them are positive."""
    window = poptorch.dynamic_slice(values, 0, start, size=3, step=1)
    return poptorch.cond((window > 0).all(), square_root, [window], torch.zeros_like, [window])[0]


def main() -> None:
    model = poptorch.inferenceModel(roots_in_window)
    values = torch.tensor([1.0, 4, 9, 16, -1, 25])
    for start in range(3):
        roots = model(values, torch.tensor([start]))
        print(f"From {start}:", *(f"{root:.3g}" for root in roots))


if __name__ == "__main__":
    main()
