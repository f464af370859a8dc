"""The models that are timed. They are samples of kinds: nothing in the library knows them."""

import argparse
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.architectures import ARCHITECTURES

VOCABULARY = 1000


class WithLoss(nn.Module):
    """A classifier that returns its cross entropy, as `trainingModel` needs."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.net(x).flatten(0, -2), labels.flatten())


class Autocast(nn.Module):
    """Runs a network in mixed precision, and returns its scores in float32."""

    def __init__(self, net: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.net, self.dtype = net, dtype

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, self.dtype):
            return self.net(x).float()


def mlp(*widths: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise(widths):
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


def resnet18(width: int) -> nn.Module:
    widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    return nn.Sequential(
        *(_normed_conv(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *map(Residual, widths, widths[1:]),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8 * width, 1000)),
    )


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 64)
        self.lstm = nn.LSTM(64, 128, batch_first=True)
        self.head = nn.Linear(128, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(tokens))[0])


def transformer(layers: int, width: int, dropout: float, heads: int = 4) -> nn.Module:
    encoders = (
        nn.TransformerEncoderLayer(width, heads, 4 * width, dropout, "gelu", batch_first=True)
        for _ in range(layers)
    )
    return nn.Sequential(nn.Embedding(VOCABULARY, width), *encoders, nn.Linear(width, VOCABULARY))


class LlamaLayer(nn.Module):
    """Causal grouped-query attention with rotary positions, then a gated feed-forward layer."""

    def __init__(self, width: int, heads: int, kv_heads: int) -> None:
        super().__init__()
        self.head_size = width // heads
        kv_width, hidden = kv_heads * self.head_size, 11 * width // 4
        self.attention_norm, self.feed_forward_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.query, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(width, kv_width, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def rotated(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, -1)
            return heads * cos + torch.cat([-second, first], -1) * sin

        normed = self.attention_norm(x)
        query, key, value = (
            project(normed).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(
            rotated(query), rotated(key), value, is_causal=True, enable_gqa=True
        )
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.feed_forward_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, kv_heads: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(LlamaLayer(width, heads, kv_heads) for _ in range(layers))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, VOCABULARY, bias=False)
        frequencies = 10_000 ** -torch.arange(0, 1, 2 * heads / width)
        self.register_buffer("frequencies", frequencies.repeat(2), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None] * self.frequencies
        x, cos, sin = self.embedding(tokens), angles.cos(), angles.sin()
        for layer in self.layers:
            x = layer(x, cos, sin)
        return self.head(self.norm(x))


@dataclass(frozen=True)
class Workload:
    net: Callable[[float], nn.Module]
    """Builds the network, given the dropout rate."""
    shape: tuple[int, ...]
    tokens: bool = False
    has_one_label: bool = False
    """Whether a row of tokens has one label, and not one for each token."""
    dtype: torch.dtype = torch.float32
    device: str = "cpu"
    autocast: torch.dtype | None = None

    @property
    def matmul_dtype(self) -> torch.dtype:
        return self.autocast or self.dtype

    def model(self, dropout: float = 0.1) -> WithLoss:
        torch.manual_seed(0)
        net = Autocast(self.net(dropout), self.autocast) if self.autocast else self.net(dropout)
        return WithLoss(net).to(self.device, self.dtype)

    def batch(self, scale: int = 1) -> tuple[Tensor, Tensor]:
        torch.manual_seed(1)
        shape = (self.shape[0] * scale, *self.shape[1:])
        if self.tokens:
            x, labels = torch.randint(VOCABULARY, shape), torch.randint(VOCABULARY, shape)
            labels = labels[:, 0] % 10 if self.has_one_label else labels
        else:
            x, labels = torch.randn(shape).to(self.dtype), torch.randint(10, shape[:1])
        return x.to(self.device), labels.to(self.device)


def _encoder(
    batch: int = 32, length: int = 256, layers: int = 4, width: int = 512, heads: int = 8
) -> Workload:
    return Workload(lambda p: transformer(layers, width, p, heads), (batch, length), tokens=True)


def _resnet18(batch: int = 64, side: int = 224, width: int = 64) -> Workload:
    return Workload(lambda _: resnet18(width), (batch, 3, side, side))


def _llama(
    batch: int = 8,
    length: int = 512,
    layers: int = 4,
    width: int = 512,
    heads: int = 8,
    kv_heads: int = 2,
) -> Workload:
    return Workload(lambda _: Llama(layers, width, heads, kv_heads), (batch, length), tokens=True)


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
MIXED: dict[str, Callable[..., Workload]] = {
    "encoder": _encoder,
    "resnet18": _resnet18,
    "llama": _llama,
}
"""These run under bfloat16 autocast, and their names may carry sizes."""
REAL = {
    name + suffix: Workload(*architecture, autocast=autocast)
    for suffix, autocast in (("", None), ("-bf16", torch.bfloat16))
    for name, architecture in ARCHITECTURES.items()
}
_FIXED = SMALL | LARGE | HALF | REAL
DEFAULTS = {"cpu": list(SMALL), "cuda": [*SMALL, *LARGE, *HALF, *MIXED]}
"""What each device runs unless workloads are named."""


def named(name: str, device: str = "cpu") -> Workload:
    """The workload for a name such as `mlp`, `llama` or `llama:batch=4,width=256`."""
    if name in _FIXED:
        return replace(_FIXED[name], device=device)
    base, _, given = name.partition(":")
    if base not in MIXED:
        raise ValueError(f"no workload is called {name}; choose from {[*_FIXED, *MIXED]}")
    known = list(inspect.signature(MIXED[base]).parameters)
    sizes = dict(pair.partition("=")[::2] for pair in given.split(",") if pair)
    if not all(key in known and size.isdigit() for key, size in sizes.items()):
        raise ValueError(f"{base} takes whole numbers for {known}, as in {base}:batch=4")
    workload = MIXED[base](**{key: int(size) for key, size in sizes.items()})
    return replace(workload, device=device, autocast=torch.bfloat16)


def checked_name(name: str) -> str:
    """An argument type for `argparse`."""
    try:
        named(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return name
