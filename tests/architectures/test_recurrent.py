import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

import poptorch_like as poptorch
from tests.oracle import assert_trains_as_eager

pytestmark = pytest.mark.integration
LAYERS = {
    "rnn": lambda: nn.RNN(3, 4, num_layers=2, bidirectional=True),
    "relu-without-bias": lambda: nn.RNN(3, 4, nonlinearity="relu", bias=False, batch_first=True),
    "gru": lambda: nn.GRU(3, 4, num_layers=2, bidirectional=True, batch_first=True),
    "lstm": lambda: nn.LSTM(3, 4, num_layers=2),
    "projected": lambda: nn.LSTM(3, 4, num_layers=2, proj_size=2, bidirectional=True),
    "projected-without-bias": lambda: nn.LSTM(3, 4, proj_size=2, bias=False),
}


class Using(nn.Module):
    """Every tensor that `use(layer, x)` gives counts in the loss."""

    def __init__(self, layer, use):
        super().__init__()
        self.layer, self.use = layer, use

    def forward(self, x):
        y, state = self.use(self.layer, x)
        parts = (y, *state) if isinstance(state, tuple) else (y, state)
        return parts, poptorch.identity_loss(sum(part.sin().mean() for part in parts), "none")


def batches(*shape):
    return [(torch.randn(shape),) for _ in range(2)]


@pytest.mark.parametrize("layer", LAYERS)
def test_layers(layer):
    assert_trains_as_eager(Using(LAYERS[layer](), lambda layer, x: layer(x)), batches(4, 3, 3))


def test_an_unbatched_sequence_goes_on_from_a_state():
    assert_trains_as_eager(Using(nn.LSTM(3, 4), lambda f, x: f(x, f(x)[1])), batches(2, 3))


@pytest.mark.parametrize("cell", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
@pytest.mark.parametrize("bias", [True, False])
def test_cells(cell, bias):
    model = Using(cell(3, 4, bias), lambda cell, x: (x, cell(x[1], cell(x[0]))))
    assert_trains_as_eager(model, batches(2, 2, 3))


@pytest.mark.parametrize(
    ("layer", "lengths"), [("gru", [2, 3, 1]), ("projected", [3, 3, 1]), ("lstm", [1, 2, 2])]
)
def test_packed_sequences(layer, lengths):
    def use(layer, x):
        ordered = lengths == sorted(lengths, reverse=True)
        y, state = layer(rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=ordered))
        y, found = rnn.pad_packed_sequence(y, True, padding_value=0.5, total_length=4)
        return y * found[:, None, None], state

    assert_trains_as_eager(Using(LAYERS[layer](), use), batches(3, 4, 3))


class Padded(Using):
    def forward(self, x, lengths):
        def use(layer, x):
            y, state = layer(rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False))
            y, found = rnn.pad_packed_sequence(y, True, 0.5, self.total_length)
            return y * found[:, None, None], state

        return Using(self.layer, use)(x)


@pytest.mark.parametrize(("layer", "total_length"), [("gru", None), ("projected", 6)])
def test_lengths_may_come_from_the_data(layer, total_length):
    model, steps = Padded(LAYERS[layer](), None), []
    model.total_length = total_length
    for lengths in map(torch.tensor, ([2, 5, 1], [5, 5, 3], [4, 1, 2 if total_length else 5])):
        is_padding = torch.arange(5)[:, None] >= lengths[:, None, None]
        steps.append((torch.randn(3, 5, 3).masked_fill(is_padding, torch.nan), lengths))
    trainer = assert_trains_as_eager(model, steps)
    assert "1 of 1 kept" in trainer.summary()
    for lengths in ([0, 5, 1], [6, 1, 1]):
        with pytest.raises(poptorch.Error, match="a length from 1"):
            trainer(steps[0][0], torch.tensor(lengths))
    if total_length is None:
        with pytest.raises(poptorch.Error, match="needs total_length"):
            trainer(steps[0][0], torch.tensor([2, 4, 1]))


@pytest.mark.parametrize(
    "use", [lambda x: x, lambda x: x.data.sum(), lambda x: len(x.data), lambda x: x.batch_sizes[1]]
)
def test_what_depends_on_the_packed_shape_is_refused(use):
    runner = poptorch.inferenceModel(lambda x, lengths: use(rnn.pack_padded_sequence(x, lengths)))
    with pytest.raises(poptorch.Error, match="packed sequence come from the data"):
        runner(torch.ones(3, 2, 1), torch.tensor([3, 1]))


def test_dropout_acts_between_layers_in_training_only():
    layer, x = nn.GRU(3, 16, num_layers=2, dropout=0.5), torch.randn(2, 2, 3)
    runner = poptorch.inferenceModel(layer)
    first, second = runner(x)[1], runner(x)[1]
    assert torch.equal(first[0], second[0]) and not torch.equal(first[1], second[1])
    torch.testing.assert_close(runner.eval()(x), layer.eval()(x))
