"""Seeded random programs whose steps are the same whatever the sizes of their inputs are."""

import random

import torch
from torch import nn
from torch.nn import functional

import poptorch_like as poptorch
from tests.compiler.codegen import random_programs as fixed

SIZES = ((6, 11), (13, 7), (17, 17), (5, 31), (32, 5), (16, 6))
"""Pairs of the two sizes that vary. No dimension that follows from them is 0 or 1 at these."""
_MOST_ELEMENTS = 100_000


def _view(rng, x, _):
    axis = rng.randrange(x.ndim)
    size, before = x.shape[axis], (slice(None),) * axis
    return rng.choice(
        [
            lambda: x.permute(rng.sample(range(x.ndim), x.ndim)),
            lambda: x.flip(axis),
            lambda: x[(*before, slice(rng.randint(0, 1), None, rng.randint(1, 3)))],
            lambda: x[(*before, slice(-1))],
            lambda: x[(*before, slice(-1, None))],
            lambda: x.contiguous().view(x.shape[::-1]),
            lambda: x.flatten(axis),
            lambda: x.unsqueeze(axis).expand(*x.shape[:axis], 3, *x.shape[axis:]),
            lambda: x.index_select(axis, torch.arange(size + 1) * 3 % size),
            lambda: x.roll(1, axis),
        ]
    )()


def _assemble(rng, x, _):
    axis = rng.randrange(x.ndim)
    if rng.random() < 0.5:
        return torch.cat([x, x.flip(axis).narrow(axis, 0, rng.choice([1, x.shape[axis]]))], axis)
    return functional.pad(x, [rng.randint(0, 2) for _ in range(2 * axis + 2)], value=1)


def _with_size(rng, x, _):
    """Steps in which a size is a number."""
    axis, x = rng.randrange(x.ndim), fixed._real(x)
    size = x.shape[axis]
    return rng.choice(
        [
            lambda: x / size**0.5,
            lambda: x + torch.arange(size).view(-1, *[1] * (x.ndim - axis - 1)) / size,
            lambda: x.tanh().cumsum(axis) / size,
            lambda: x.tril(-1) if x.ndim > 1 else x - size,
        ]
    )()


def _overwrite(rng, x, _):
    axis, y = rng.randrange(x.ndim), x.clone()
    y.narrow(axis, x.shape[axis] - 1, 1).copy_(x.narrow(axis, 0, 1))
    return y


def _matmul(_rng, x, _):
    x = fixed._real(x).tanh().reshape(x.shape if x.ndim > 1 else (1, -1))
    return x @ x.mT.flip(-1) / x.shape[-1]


def _smooth(rng, x, pool):
    """Steps without kinks, at which a rounding error would change the gradient."""
    axis = rng.randrange(x.ndim)
    return rng.choice(
        [
            lambda: (x + pool[0]).tanh(),
            lambda: x * pool[0].sigmoid(),
            lambda: x - x.mean(axis, keepdim=True) / 2,
            lambda: x.mean(axis, keepdim=True),
            lambda: x.softmax(axis),
        ]
    )()


_STRUCTURAL = [_view] * 4 + [_assemble, _with_size, _overwrite, _matmul]


class _Program:
    """Steps that were tried at all of `SIZES`, and so depend on none of them."""

    def __init__(self, rng, steps, inputs):
        self.steps, pools = [], [list(each) for each in inputs]
        for _ in range(rng.randint(8, 14)):
            count = len(pools[0])
            first = rng.randrange(max(count - 3, 0), count)
            fitting = [i for i in range(count) if all(_fits(p[i], p[first]) for p in pools)]
            step = rng.choice(steps), rng.random(), first, rng.choice(fitting)
            if step[0] is _matmul and any(p[first].shape[-2:].numel() > 2000 for p in pools):
                continue
            values = [_apply(step, pool) for pool in pools]
            dims = zip(*(x.shape for x in values), strict=True)
            is_free = all(len(set(sizes)) == 1 or min(sizes) > 1 for sizes in dims)
            if is_free and all(0 < x.numel() <= _MOST_ELEMENTS for x in values):
                self.steps.append(step)
                for pool, value in zip(pools, values, strict=True):
                    pool.append(value)

    def values(self, *inputs):
        pool = list(inputs)
        for step in self.steps:
            pool.append(_apply(step, pool))
        return pool[len(inputs) :]


def _fits(small, large):
    return small.ndim <= large.ndim and fixed._broadcasts(small.shape, large.shape)


def _apply(step, pool):
    function, seed, first, second = step
    return function(random.Random(seed), pool[first], [pool[second]])


def _shapes(rng):
    """For each of three inputs, its dimensions: an int, or the name of a size that varies."""
    dims = ["rows", "columns", rng.choice([1, 3, 8, 16])]
    rng.shuffle(dims)
    return [dims, *([n if rng.random() < 0.7 else 1 for n in dims] for _ in range(2))]


def _normal(dims, sizes):
    named = dict(zip(("rows", "columns"), sizes, strict=True))
    return torch.randn([named.get(n, n) for n in dims])


def _options(shapes):
    named = ({i: n for i, n in enumerate(dims) if isinstance(n, str)} for dims in shapes)
    return poptorch.Options().varyingDimensions(**dict(zip("abc", named, strict=True)))


def varying_program(seed):
    """A function, options that name what varies, and a maker of inputs for a pair of sizes."""
    rng = random.Random(seed)
    shapes, dtypes = _shapes(rng), rng.choices(fixed.DTYPES, k=3)

    def inputs(sizes):
        drawn = zip((_normal(dims, sizes) * 2 for dims in shapes), dtypes, strict=True)
        return [x > 0 if dtype == torch.bool else x.to(dtype) for x, dtype in drawn]

    steps = [fixed._unary] * 2 + [fixed._binary] * 3 + [fixed._reduce] * 2 + _STRUCTURAL
    program = _Program(rng, steps, map(inputs, SIZES))
    return lambda a, b, c: program.values(a, b, c)[::-2], _options(shapes), inputs


class VaryingModel(nn.Module):
    """Such a program after a weight on each input. It returns its loss."""

    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        self.shapes = _shapes(rng)
        self.weights = nn.ParameterList(_normal(dims, (1, 1)) for dims in self.shapes)
        self.program = _Program(rng, [_smooth] * 6 + _STRUCTURAL, map(self.inputs, SIZES))

    def options(self):
        return _options(self.shapes)

    def inputs(self, sizes):
        return [_normal(dims, sizes) for dims in self.shapes]

    def forward(self, a, b, c):
        scaled = (x * weight for x, weight in zip((a, b, c), self.weights, strict=True))
        values = self.program.values(*scaled)[::-2]
        return poptorch.identity_loss(sum(x.sin().sum() / (x.numel() + 1) for x in values), "none")
