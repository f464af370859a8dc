"""The count of a program's memory, which sizes the pool and refuses what cannot fit."""

import pytest
import torch

from poptorch_like.compiler.backends.memory import peak_bytes, require_room
from poptorch_like.ops.ir import Builder
from poptorch_like.ops.ir.scan import CARRIED, SLICE, Scan, result_ports
from poptorch_like.options.errors import RecoverableError


def test_a_loop_holds_one_step_of_its_body_and_its_carried_values():
    width, inner, g = 1000, Builder(), Builder()
    column = inner.input(f"{CARRIED}0", torch.float32, (width, 1))
    square = column * inner.input(f"{SLICE}0", torch.float32, (1, width))
    body = inner.finish(result_ports([inner.sum(square, [1])]))
    start = g.input("a", torch.float32, (width, 1))
    rows = g.input("b", torch.float32, (5, 1, width))
    graph = g.finish({"y": Scan(body, [start], [rows], [], reverse=False).emit(g)[0]})
    assert peak_bytes(graph) == 4 * (width * width + 2 * width)
    with pytest.raises(RecoverableError, match="for the result of Mul"):
        require_room(graph, 4 * width * width)
