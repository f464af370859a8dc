"""The models that are timed. They are samples of kinds: nothing in the library knows them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY = 1000


class WithLoss(nn.Module):
    """A classifier that returns its cross entropy, as `trainingModel` needs."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.net(x).flatten(0, -2), labels.flatten())


def mlp(*widths: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in zip(widths, widths[1:], strict=False):  # noqa: RUF007
        layers += [nn.Linear(before, after), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 10)),
    )


def _normed_conv(before: int, after: int, kernel: int, stride: int) -> nn.Module:
    conv = nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(after))


class Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.first = _normed_conv(before, after, 3, stride)
        self.second = _normed_conv(after, after, 3, 1)
        self.skip = _normed_conv(before, after, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.second(functional.relu(self.first(x))) + self.skip(x))


def resnet20(width: int = 16) -> nn.Module:
    widths = [width] * 4 + [2 * width] * 3 + [4 * width] * 3
    return nn.Sequential(
        *(_normed_conv(3, width, 3, 1), nn.ReLU()),
        *map(Residual, widths, widths[1:]),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, 10)),
    )


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 64)
        self.lstm = nn.LSTM(64, 128, batch_first=True)
        self.head = nn.Linear(128, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(tokens))[0])


def transformer(layers: int, width: int, dropout: float) -> nn.Module:
    encoders = (
        nn.TransformerEncoderLayer(width, 4, 4 * width, dropout, "gelu", batch_first=True)
        for _ in range(layers)
    )
    return nn.Sequential(nn.Embedding(VOCABULARY, width), *encoders, nn.Linear(width, VOCABULARY))


@dataclass(frozen=True)
class Workload:
    net: Callable[[float], nn.Module]
    """Builds the network, given the dropout rate."""
    shape: tuple[int, ...]
    tokens: bool = False
    dtype: torch.dtype = torch.float32
    device: str = "cpu"

    def model(self, dropout: float = 0.1) -> WithLoss:
        torch.manual_seed(0)
        return WithLoss(self.net(dropout)).to(self.device, self.dtype)

    def batch(self, scale: int = 1) -> tuple[Tensor, Tensor]:
        torch.manual_seed(1)
        shape = (self.shape[0] * scale, *self.shape[1:])
        if self.tokens:
            x, labels = torch.randint(VOCABULARY, shape), torch.randint(VOCABULARY, shape)
        else:
            x, labels = torch.randn(shape).to(self.dtype), torch.randint(10, shape[:1])
        return x.to(self.device), labels.to(self.device)


SMALL = {
    "mlp-tiny": Workload(lambda _: mlp(64, 64, 64, 10), (16, 64)),
    "mlp": Workload(lambda _: mlp(784, 512, 256, 10), (64, 784)),
    "cnn": Workload(lambda _: cnn(), (32, 1, 28, 28)),
    "resnet": Workload(lambda _: resnet20(), (32, 3, 32, 32)),
    "lstm": Workload(lambda _: Recurrent(), (16, 32), tokens=True),
    "transformer-small": Workload(lambda p: transformer(2, 64, p), (8, 32), tokens=True),
    "transformer": Workload(lambda p: transformer(4, 256, p), (8, 128), tokens=True),
}
LARGE = {
    "mlp-large": Workload(lambda _: mlp(4096, 4096, 4096, 10), (1024, 4096)),
    "resnet-large": Workload(lambda _: resnet20(64), (128, 3, 32, 32)),
    "transformer-large": Workload(lambda p: transformer(12, 768, p), (16, 256), tokens=True),
}
HALF = {
    f"{name}-bf16": replace(workload, dtype=torch.bfloat16)
    for name, workload in {"transformer-small": SMALL["transformer-small"], **LARGE}.items()
}
WORKLOADS = SMALL | LARGE | HALF
DEFAULTS = {"cpu": list(SMALL), "cuda": list(WORKLOADS)}
"""What each device runs unless workloads are named."""
