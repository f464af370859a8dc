"""Small models and batches for the tests of the API."""

import torch
from torch import nn

from tests.oracle import Loss


def linear():
    return Loss(nn.Linear(4, 3))


def normed():
    """No bias before the norm: its gradient would be rounding noise, which Adam amplifies."""
    layers = (nn.Linear(4, 5, bias=False), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 3))
    return Loss(nn.Sequential(*layers))


def batch(rows=6):
    return torch.randn(rows, 4), torch.randn(rows, 3)


def batches(count, rows=6):
    return [batch(rows) for _ in range(count)]


class Custom(nn.Module):
    """A linear layer `fc`, a buffer `total`, and `body(self, *inputs)` for a forward."""

    def __init__(self, body):
        super().__init__()
        self.fc, self.body = nn.Linear(4, 3), body
        self.register_buffer("total", torch.zeros(()))

    def forward(self, *inputs):
        return self.body(self, *inputs)


class Reads(nn.Module):
    """Multiplies its input by `read(self)`."""

    def __init__(self, read, **attributes):
        super().__init__()
        for name, value in {"read": read, **attributes}.items():
            setattr(self, name, value)

    def forward(self, x):
        return x * self.read(self)
