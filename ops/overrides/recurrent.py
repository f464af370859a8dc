"""RNN, GRU and LSTM layers, unrolled. On the CPU torch hides them in one opaque kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from poptorch_like.ops.overrides.packing import known_lengths
from poptorch_like.ops.registry import overrides

Cell = Callable[[Tensor, Tensor, list[Tensor]], list[Tensor]]


def _lstm(from_input: Tensor, from_hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    input_gate, forget_gate, cell_gate, output_gate = (from_input + from_hidden).chunk(4, 1)
    cell = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * cell_gate.tanh()
    return [output_gate.sigmoid() * cell.tanh(), cell]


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


_SINGLE_STEPS: dict[Any, Cell] = {
    torch.lstm_cell: _lstm,
    torch.gru_cell: _gru,
    torch.rnn_tanh_cell: _CELLS[torch.rnn_tanh],
    torch.rnn_relu_cell: _CELLS[torch.rnn_relu],
}


def _sweep(
    cell: Cell,
    x: Tensor,
    sizes: list[int] | None,
    state: list[Tensor],
    weights: Sequence[Tensor],
    reverse: bool,
) -> tuple[Tensor, list[Tensor]]:
    """One layer in one direction. `x` is batch first, or packed with `sizes` rows at each step."""
    w_input, w_hidden, *rest = weights
    projection = rest.pop() if len(rest) % 2 else None
    b_input, b_hidden = rest or (None, None)
    if rest and cell is not _gru:
        # Only the GRU keeps the two biases apart; together they are added once for all steps.
        b_input, b_hidden = rest[0] + rest[1], None
    projected = functional.linear(x, w_input, b_input)
    steps = projected.split(sizes) if sizes else projected.unbind(1)
    transposed, outputs, batch = w_hidden.t(), [], len(state[0])
    for from_input in reversed(steps) if reverse else steps:
        rows = len(from_input)
        live = state if rows == batch else [part[:rows] for part in state]
        from_hidden = live[0].mm(transposed)
        live = cell(from_input, from_hidden if b_hidden is None else from_hidden + b_hidden, live)
        if projection is not None:
            live[0] = functional.linear(live[0], projection)
        outputs.append(live[0])
        if rows < batch:
            live = [torch.cat([new, old[rows:]]) for new, old in zip(live, state, strict=True)]
        state = live
    outputs = outputs[::-1] if reverse else outputs
    return torch.cat(outputs) if sizes else torch.stack(outputs, 1), state


@overrides(*_CELLS)
def recurrent(function: Callable[..., Any], x: Tensor, *args: Any) -> Any:
    sizes = None
    if not isinstance(args[2], bool):
        sizes, args = known_lengths(args[0]), (*args[1:], False)
    initial, weights, _has_biases, layers, dropout, training, bidirectional, batch_first = args
    initial = [initial] if isinstance(initial, Tensor) else initial
    directions = 2 if bidirectional else 1
    each = len(weights) // (layers * directions)
    # With the batch outermost, each thread can take its own rows through all the steps.
    turns = not (batch_first or sizes)
    x = x.transpose(0, 1) if turns else x
    finals = []
    for layer in range(layers):
        x = functional.dropout(x, dropout, training) if layer else x
        halves = []
        for direction in range(directions):
            i = layer * directions + direction
            own, start = weights[i * each : (i + 1) * each], [part[i] for part in initial]
            half, final = _sweep(_CELLS[function], x, sizes, start, own, reverse=direction == 1)
            halves.append(half)
            finals.append(final)
        x = torch.cat(halves, -1)
    x = x.transpose(0, 1).contiguous() if turns else x
    return x, *map(torch.stack, zip(*finals, strict=True))


@overrides(*_SINGLE_STEPS)
def single_step(
    function: Callable[..., Any],
    x: Tensor,
    hx: Tensor | Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Any:
    """torch's own cells write their gates in place, which would cost a scatter each."""
    state = [hx] if isinstance(hx, Tensor) else list(hx)
    gates = functional.linear(x, w_ih, b_ih), functional.linear(state[0], w_hh, b_hh)
    state = _SINGLE_STEPS[function](*gates, state)
    return state[0] if isinstance(hx, Tensor) else tuple(state)
