"""Seeded random functions of fusible operations, and random models to train."""

import random

import torch
from torch import nn
from torch.nn import functional

import poptorch_like as poptorch

SIZES = (1, 2, 3, 5, 7, 8, 12, 16, 31, 48)
DTYPES = (torch.float32,) * 4 + (torch.float64, torch.int32, torch.int64, torch.bool)


def _real(x):
    return x if x.is_floating_point() else x.float()


def _number(x):
    return x.int() if x.dtype == torch.bool else x


def _unary(rng, x, _):
    return rng.choice(
        [
            lambda: _real(x).tanh(),
            lambda: _real(x).sigmoid(),
            lambda: _real(x).clamp(-3, 3).exp(),
            lambda: (_real(x).abs() + 1).log(),
            lambda: _real(x).abs().sqrt(),
            lambda: _real(x).erf(),
            lambda: _number(x).relu(),
            lambda: -_number(x),
            lambda: _number(x) * 3 + 1,
            lambda: x.isnan(),
            lambda: x.double(),
        ]
    )()


def _partner(rng, x, pool):
    """Another value that broadcasts against `x`."""
    fits = [y for y in pool if y.ndim <= x.ndim and _broadcasts(y.shape, x.shape)]
    return rng.choice(fits)


def _broadcasts(small, large):
    return all(a in (1, b) for a, b in zip(small[::-1], large[::-1], strict=False))


def _binary(rng, x, pool):
    a, b = _number(x), _number(_partner(rng, x, pool))
    return rng.choice(
        [
            lambda: a + b,
            lambda: a - b,
            lambda: _real(a).tanh() * b,
            lambda: a / (b.abs() + 1),
            lambda: torch.maximum(a, b),
            lambda: torch.minimum(a, b),
            lambda: torch.where(a.isnan(), b, a),
        ]
    )()


def _view(rng, x, _):
    axis = rng.randrange(x.ndim)
    size = x.shape[axis]
    factor = rng.choice([n for n in range(1, size + 1) if size % n == 0])
    return rng.choice(
        [
            lambda: x.permute(rng.sample(range(x.ndim), x.ndim)),
            lambda: x.flip(axis),
            lambda: x.movedim(axis, 0)[rng.randrange(size) :: rng.randint(1, 3)],
            lambda: x.unflatten(axis, (factor, -1)) if x.ndim < 5 else x.flatten(1),
            lambda: x.reshape(x.shape[::-1]),
            lambda: x.flatten(axis),
            lambda: x.unsqueeze(axis).expand(*x.shape[:axis], 3, *x.shape[axis:]),
            lambda: x.index_select(axis, torch.tensor([rng.randrange(size) for _ in range(5)])),
        ]
    )()


def _assemble(rng, x, _):
    axis = rng.randrange(x.ndim)
    if rng.random() < 0.5:
        return torch.cat(
            [x, x.flip(axis)[(slice(None),) * axis + (slice(rng.randint(1, 4)),)]], axis
        )
    return functional.pad(x, [rng.randint(0, 2) for _ in range(2 * axis + 2)], value=1)


def _reduce(rng, x, _):
    axes = rng.sample(range(x.ndim), rng.randint(1, x.ndim))
    return rng.choice(
        [
            lambda: _real(x).mean(axes, keepdim=True),
            lambda: x.sum(axes, keepdim=True) if not x.is_floating_point() else x.mean(axes, True),
            lambda: x.amax(axes, keepdim=True),
            lambda: x.amin(axes, keepdim=True),
            lambda: _real(x).softmax(axes[0]),
            lambda: _real(x) - _real(x).mean(axes, keepdim=True),
        ]
    )()


def _matmul(rng, x, _):
    x = _real(x).tanh() if x.ndim > 1 else _real(x).tanh()[None]
    if x.shape[-2] > 200:
        return x.mT @ x / x.shape[-2] if x.shape[-1] <= 200 else x
    return x @ x.mT.flip(-1) / x.shape[-1]


def random_program(seed):
    """A function, and inputs for it that hold NaN and infinity now and then."""
    rng = random.Random(seed)
    generator = torch.Generator().manual_seed(seed)
    shape = [rng.choice(SIZES) for _ in range(rng.randint(1, 4))]
    while torch.Size(shape).numel() > 200_000:
        shape.pop()
    inputs = []
    for i in range(3):
        own = [size if i == 0 or rng.random() < 0.7 else 1 for size in shape]
        x = torch.randn(own, generator=generator) * 2
        dtype = rng.choice(DTYPES)
        if dtype.is_floating_point and rng.random() < 0.25:
            for special in (torch.nan, torch.inf, -torch.inf):
                x.view(-1)[rng.randrange(x.numel())] = special
        inputs.append(x > 0 if dtype == torch.bool else x.to(dtype))
    steps = [_unary] * 3 + [_binary] * 4 + [_view] * 3 + [_reduce] * 2 + [_assemble, _matmul]

    def function(*pool):
        rng, pool = random.Random(seed), list(pool)
        for _ in range(rng.randint(8, 24)):
            value = rng.choice(steps)(rng, rng.choice(pool[-4:]), pool)
            if value.numel() <= 400_000:
                pool.append(value)
        return (pool[-1], *rng.sample(pool, 3))

    return function, inputs


def _smooth(rng, x, pool):
    """Steps without kinks, at which a rounding error would change the gradient."""
    other, axis = _partner(rng, x, pool), rng.randrange(x.ndim)
    return rng.choice(
        [
            lambda: x.tanh(),
            lambda: x * 0.9 + 0.05,
            lambda: (x + other) / 2,
            lambda: x * other.sigmoid(),
            lambda: x.reshape(x.shape[::-1]) * 0.9,
            lambda: x.flatten() * -0.9,
            lambda: x - x.mean(axis, keepdim=True) / 2,
            lambda: x.softmax(axis),
        ][: 8 if rng.random() < 0.2 else 6]
    )()


def _overwrite(rng, x, pool):
    """Writes one slice, as a loop that fills its output does."""
    axis, y = rng.randrange(x.ndim), x.clone()
    row = y.narrow(axis, rng.randrange(x.shape[axis]), 1)
    row.copy_(_partner(rng, row, [row * 0.5, *pool]))
    return y


class RandomModel(nn.Module):
    """A chain of `length` random steps with a weight every few of them. It returns its loss."""

    def __init__(self, seed, length):
        super().__init__()
        self.seed, self.length, self.weights = seed, length, nn.ParameterList()
        self.input = torch.randn(random.Random(seed).choices(SIZES[:7], k=3))
        self(self.input)  # Makes the weights, whose shapes follow from the steps.

    def forward(self, x):
        rng, pool, terms = random.Random(self.seed), [x], []
        # Some models are nearly all pointwise, since only those have very deep expressions.
        steps = [_smooth] * rng.choice([4, 60]) + [_view, _view, _overwrite, _assemble, _matmul]
        for step in range(self.length):
            x = pool[-1]
            if step % 6 == 0:
                shape = x.shape[rng.randrange(x.ndim) :]
                if len(self.weights) == step // 6:
                    self.weights.append(torch.randn(shape) / 2)
                x = (x + self.weights[step // 6]) * 0.8
                terms.append(x)
            y = rng.choice(steps)(rng, x, [*pool[-8:], x])
            pool.append(y if 4 <= y.numel() <= 2000 else x)
        loss = sum(x.square().mean() for x in [pool[-1], *terms[:: rng.choice([1, 16])]])
        return poptorch.identity_loss(loss, "none")
