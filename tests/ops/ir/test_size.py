"""Symbolic sizes compute what ints do, and claim nothing that some call would refute."""

import itertools
import operator
import random

import pytest

from poptorch_like.ops.ir.size import SizeNeeded, always, divides, value_of
from poptorch_like.ops.ir.variables import Variables

CALLS = list(itertools.product((2, 3, 4, 7, 16, 45), repeat=2))


def random_formula(rng, depth):
    if depth == 0:
        leaf = rng.choice([0, 0, 1, None])
        constant = rng.randint(-5, 9)
        return lambda symbols: constant if leaf is None else symbols[leaf]
    left, right = random_formula(rng, depth - 1), random_formula(rng, rng.randrange(depth))
    if rng.random() < 0.5:
        divisor, divide = (
            rng.choice([2, 2, 3, 4, -2]),
            rng.choice([operator.floordiv, operator.mod]),
        )
        return lambda symbols: divide(left(symbols), divisor)
    combine = rng.choice([operator.add, operator.sub, operator.mul])
    return lambda symbols: combine(left(symbols), right(symbols))


@pytest.mark.parametrize("seed", range(4))
def test_arithmetic_and_proofs_hold_in_every_call(seed):
    rng = random.Random(seed)
    for _ in range(50):
        variables = Variables([13, 6])
        formulas = [random_formula(rng, rng.randint(1, 4)) for _ in range(2)]
        a, b = (formula([variables.variable(0), variables.variable(1)]) for formula in formulas)
        is_below, is_even = always(a, b), divides(2, a)
        assert not variables.guards
        is_less, admits = a < b, variables.admitter()
        for call in CALLS:
            x, y = (formula(call) for formula in formulas)
            assert [value_of(size, variables.values(call)) for size in (a, b)] == [x, y]
            assert (x <= y or not is_below) and (x % 2 == 0 or not is_even)
            assert admits(*call) == ((x < y) == is_less)


def test_a_size_that_layers_reach_in_several_ways_is_one_size():
    n = Variables([13]).variable(0)
    assert (n - 1) // 2 + 1 == (n + 1) // 2 == -(-n // 2) == (2 * n + 3) // 4
    assert ((n + 1) // 2 + 1) // 2 == (n + 3) // 4


def test_comparing_a_float_needs_its_symbols():
    with pytest.raises(SizeNeeded):
        _ = Variables([13]).variable(0) / 2 == 3
