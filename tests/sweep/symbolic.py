"""Judges a call that is compiled with symbolic sizes, at sizes that it was not traced with."""

import random

import torch

import poptorch_like as poptorch

_OTHER_SIZES = (2, 2, 3, 3, 4, 5, 6, 7, 8, 11, 16, 17, 33)
_TRIES, _CALLS, _MOST_ELEMENTS = 40, 5, 200_000


def options():
    """Every dimension of the tensors of a `Call` varies. Those that are equal share a symbol."""
    return poptorch.Options().varyingDimensions(tensors=list(range(8)))


def other_inputs(executor, tensors):
    """Inputs like `tensors` in a few other sizes, all of which the latest trace accepts."""
    traced, rng = executor._traces.latest, random.Random(0)
    sizes = [n for x in tensors for n in x.shape]
    seen = {tuple(sizes)}
    for _ in range(_TRIES if traced.pattern else 0):
        changed = [n for n in sorted(set(sizes)) if n > 1 and rng.random() < 0.6]
        new = {n: rng.choice([*_OTHER_SIZES, n + 1, 2 * n]) for n in changed}
        numbers = tuple(new.get(n, n) for n in sizes)
        shapes = [torch.Size(new.get(n, n) for n in x.shape) for x in tensors]
        is_small = all(shape.numel() <= _MOST_ELEMENTS for shape in shapes)
        if numbers not in seen and len(seen) <= _CALLS and is_small and traced.symbols_for(numbers):
            seen.add(numbers)
            yield list(map(_resized, tensors, shapes))


def why_fixed(executor):
    return "; ".join(note for note in executor._traces.notes() if "is fixed" in note)[:400]


def _resized(x, shape):
    """The same values over again, since an operator may need them in some range."""
    if x.shape == shape:
        return x
    for dim, size in enumerate(shape):
        x = x.index_select(dim, torch.arange(size) % max(x.shape[dim], 1))
    if not x.is_floating_point():
        return x
    # Which of two equal numbers wins a comparison is unspecified.
    return x * (
        1 - torch.rand(shape, generator=torch.Generator().manual_seed(0), dtype=x.dtype) / 8
    )
