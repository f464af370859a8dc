"""RNN, GRU and LSTM layers, unrolled. On the CPU torch hides them in one opaque kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from poptorch_like.ops.registry import stands_in_for

Cell = Callable[[Tensor, Tensor, list[Tensor]], list[Tensor]]


def _lstm(from_input: Tensor, from_hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    admit, keep, candidate, show = (from_input + from_hidden).chunk(4, 1)
    cell = keep.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return [show.sigmoid() * cell.tanh(), cell]


def _gru(from_input: Tensor, from_hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    x, h = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    candidate = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return [(state[0] - candidate) * (x[1] + h[1]).sigmoid() + candidate]


_CELLS: dict[Any, Cell] = {
    torch.lstm: _lstm,
    torch.gru: _gru,
    torch.rnn_tanh: lambda from_input, from_hidden, _: [(from_input + from_hidden).tanh()],
    torch.rnn_relu: lambda from_input, from_hidden, _: [(from_input + from_hidden).relu()],
}


def _sweep(
    cell: Cell, x: Tensor, state: list[Tensor], weights: Sequence[Tensor], reverse: bool
) -> tuple[Tensor, list[Tensor]]:
    """One layer in one direction."""
    w_input, w_hidden, *rest = weights
    projection = rest.pop() if len(rest) % 2 else None
    b_input, b_hidden = rest or (None, None)
    if rest and cell is not _gru:
        # Only the GRU keeps the two biases apart; together they are added once for all steps.
        b_input, b_hidden = rest[0] + rest[1], None
    steps = functional.linear(x, w_input, b_input).unbind()
    transposed, outputs = w_hidden.t(), []
    for from_input in reversed(steps) if reverse else steps:
        from_hidden = state[0].mm(transposed)
        state = cell(from_input, from_hidden if b_hidden is None else from_hidden + b_hidden, state)
        if projection is not None:
            state[0] = functional.linear(state[0], projection)
        outputs.append(state[0])
    return torch.stack(outputs[::-1] if reverse else outputs), state


@stands_in_for(*_CELLS)
def recurrent(function: Callable[..., Any], *args: Any) -> Any:
    if not isinstance(args[3], bool):
        return function(*args)  # A packed sequence.
    x, initial, weights, _has_biases, layers, dropout, training, bidirectional, batch_first = args
    initial = [initial] if isinstance(initial, Tensor) else initial
    directions = 2 if bidirectional else 1
    each = len(weights) // (layers * directions)
    x = x.transpose(0, 1) if batch_first else x
    finals = []
    for layer in range(layers):
        x = functional.dropout(x, dropout, training) if layer else x
        halves = []
        for direction in range(directions):
            i = layer * directions + direction
            own, start = weights[i * each : (i + 1) * each], [part[i] for part in initial]
            half, final = _sweep(_CELLS[function], x, start, own, reverse=direction == 1)
            halves.append(half)
            finals.append(final)
        x = torch.cat(halves, 2)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))
