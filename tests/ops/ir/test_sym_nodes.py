"""Interned nodes give torch's answers, and leave its guards."""

import copy

from poptorch_like import _torch
from poptorch_like.ops.ir.symints import TorchSymbols, from_torch, to_torch
from poptorch_like.ops.ir.variables import Variables


def symbol():
    symbols = TorchSymbols(Variables([12]))
    return symbols.shape_env, to_torch(symbols.variables.variable(0))


def test_equal_sizes_are_one_node():
    _, size = symbol()
    assert (2 * size + 2).node is ((size + 1) * 2).node is copy.deepcopy(size + size + 2).node
    assert str(from_torch(size * size - size)) == "(s0*s0 - s0)"


def test_an_answer_that_left_no_guard_is_not_kept():
    env, size = symbol()
    with env.suppress_guards():
        assert size < 20
    assert not list(_torch.shape_guards(env))
    assert size < 20 and size < 20
    assert len(list(_torch.shape_guards(env))) == 1
