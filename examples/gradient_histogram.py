"""Anchors every gradient, and shows how many of its elements float16 could not hold."""

import torch
from torch import Tensor, nn

import poptorch_like as poptorch


class Deep(nn.Module):
    """Each sigmoid shrinks the gradient, so the first layers get very little of it."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(layer for _ in range(7) for layer in (nn.Linear(32, 32), nn.Sigmoid()))
        )

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return nn.functional.mse_loss(self.layers(x), target)


def main() -> None:
    torch.manual_seed(0)
    model, options = Deep(), poptorch.Options()
    names = [name for name, _ in model.named_parameters()]
    for name in names:
        options.anchorTensor(name, f"Gradient___{name}")
    trainer = poptorch.trainingModel(model, options)
    trainer(torch.randn(64, 32), torch.rand(64, 32))

    sizes = torch.cat([trainer.getAnchoredTensor(name).flatten().abs() for name in names])
    counts = sizes.log2().clamp(-36, -4).histc(bins=8, min=-36, max=-4)
    for exponent, count in zip(range(-32, 0, 4), counts, strict=True):
        print(f"Up to 2^{exponent:<3} {'#' * int(40 * count / counts.max())}")
    print(f"{(sizes.half() == 0).float().mean():.0%} would be zero in float16 without loss scaling")


if __name__ == "__main__":
    main()
