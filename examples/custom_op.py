"""Supply a custom op as a torch function, and use one that ONNX already has."""

import torch
from torch import Tensor, nn

import poptorch_like as poptorch


@poptorch.register_custom_op("com.example", "Snake")
def snake(x: Tensor, frequency: float) -> Tensor:
    """This is compiled with the model, and its gradient comes from autograd."""
    return x + torch.sin(frequency * x) ** 2 / frequency


class Wave(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(1, 32), nn.Linear(32, 1)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        # A standard op needs no registration. It has no gradient, and the data need none.
        (x,) = poptorch.custom_op([x], "Softsign", "ai.onnx", 1, example_outputs=[x])
        hidden = self.first(x)
        (hidden,) = poptorch.custom_op(
            [hidden], "Snake", "com.example", 1, [hidden], attributes={"frequency": 5.0}
        )
        return nn.functional.mse_loss(self.second(hidden), y)


def main() -> None:
    torch.manual_seed(0)
    x = torch.linspace(-2, 2, 128).unsqueeze(1)
    model = Wave()
    trainer = poptorch.trainingModel(model, optimizer=torch.optim.Adam(model.parameters(), lr=0.02))
    for step in range(301):
        loss = trainer(x, torch.sin(3 * x))
        if step % 100 == 0:
            print(f"Step {step}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
