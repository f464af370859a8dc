"""RNN, GRU and LSTM layers as loops. On the CPU torch hides them in one opaque kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from poptorch_like.ops.loops import scan
from poptorch_like.ops.overrides import packing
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
    is_valid: Tensor | None,
    initial: list[Tensor],
    weights: Sequence[Tensor],
    reverse: bool,
) -> tuple[Tensor, list[Tensor]]:
    """One layer in one direction, on `[steps, batch, features]`. An invalid step is skipped."""
    w_input, w_hidden, *rest = weights
    projection = rest.pop() if len(rest) % 2 else None
    b_input, b_hidden = rest or (None, None)
    if rest and cell is not _gru:
        # Only the GRU keeps the two biases apart; together they spare a pass over all steps.
        b_input, b_hidden = None, rest[0] + rest[1]

    def step(state: list[Tensor], entries: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        new = cell(entries[0], functional.linear(state[0], w_hidden, b_hidden), state)
        if projection is not None:
            new[0] = functional.linear(new[0], projection)
        if is_valid is not None:
            new = [part.where(entries[1], old) for part, old in zip(new, state, strict=True)]
        return new, new[:1]

    projected = functional.linear(x, w_input, b_input)
    sequences = [projected] if is_valid is None else [projected, is_valid[..., None]]
    # Under autocast a step may give another dtype than it gets, and a carried one cannot change.
    if projected.dtype != w_input.dtype or projected.dtype != initial[0].dtype:
        first = step(initial, [each[0] for each in sequences])[0]
        initial = [part.to(like.dtype) for part, like in zip(initial, first, strict=True)]
    final, (outputs,) = scan(step, initial, sequences, reverse=reverse)
    return outputs, final


@overrides(*_CELLS)
def recurrent(function: Callable[..., Any], x: Tensor, *args: Any) -> Any:
    batch_sizes = is_valid = None
    if not isinstance(args[2], bool):
        batch_sizes, args = args[0], (*args[1:], False)
        x, is_valid = packing.unpacked(x, batch_sizes)
        x = packing.filled(x, is_valid, 0)
    initial, weights, _has_biases, layers, dropout, training, bidirectional, batch_first = args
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
            half, final = _sweep(_CELLS[function], x, is_valid, start, own, reverse=direction == 1)
            halves.append(half)
            finals.append(final)
        x = torch.cat(halves, -1)
    x = x if batch_sizes is None else packing.packed(x, batch_sizes)
    x = x.transpose(0, 1).contiguous() if batch_first else x
    return x, *map(torch.stack, zip(*finals, strict=True))


@overrides(*_SINGLE_STEPS)
def single_step(
    function: Callable[..., Any],
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Any:
    """torch's own cells write their gates in place, which would cost a scatter each."""
    state = [hx] if isinstance(hx, Tensor) else list(hx)
    shape = (input.shape[0], w_hh.shape[1])
    for part in state:
        if part.shape != shape:
            raise RuntimeError(
                f"A recurrent cell needs a state of shape {list(shape)}, the input's batch size by "
                f"the hidden size, but got {list(part.shape)}"
            )
    gates = functional.linear(input, w_ih, b_ih), functional.linear(state[0], w_hh, b_hh)
    state = _SINGLE_STEPS[function](*gates, state)
    return state[0] if isinstance(hx, Tensor) else tuple(state)
