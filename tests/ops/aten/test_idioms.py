"""Lines from real models that PyTorch's own samples do not cover, forward and backward."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.oracle import Loss, assert_trains_as_eager
from tests.sweep.compare import Status, compare

OFF_DIAGONAL = ~torch.eye(4, dtype=torch.bool)
ADJACENCY = OFF_DIAGONAL.float().to_sparse()
ZERO_POINTS = torch.arange(4, dtype=torch.int32)


def top(x):
    return x.detach().max()


def added_to_masked(x):
    y = x.clone()
    y[OFF_DIAGONAL] += x[OFF_DIAGONAL.flip(0)]
    return y


IDIOMS = {
    "constant-mask": lambda x: (
        x[OFF_DIAGONAL],
        x[..., torch.arange(4) > 1],
        x[OFF_DIAGONAL[0], 1],
    ),
    "constant-mask-of-nothing": lambda x: x[torch.arange(4) > 9],
    "numpy-mask": lambda x: x[None, np.eye(4, dtype=bool)],
    "constant-masked-select": lambda x: x.masked_select(OFF_DIAGONAL[0]),
    "constant-mask-written": added_to_masked,
    "left-out-on-constants": lambda x: (
        torch.linalg.inv(OFF_DIAGONAL * 2.0) @ x + torch.fft.fftfreq(4),
        torch.linalg.slogdet(OFF_DIAGONAL * 2.0).logabsdet,
    ),
    "filled-by-a-tensor": lambda x: (
        *(
            torch.full((2,), top(x).double()),
            torch.full((2,), x.argmax()),
            torch.full([], top(x) > 0),
        ),
        *(torch.full_like(x, fill_value=top(x)), x.long().new_full((2,), top(x) * 3)),
    ),
    "clamped-by-both-kinds": lambda x: (x.clamp(0, top(x) / 2), x.clone().clamp_(-top(x) / 2, 0.5)),
    "lists-of-scalars": lambda x: (torch.tensor(data=[top(x), 1]), torch.asarray([top(x)])),
    "arguments-by-keyword": lambda x: (
        F.one_hot(input=x.argmax(0), num_classes=4),
        torch.rnn_tanh_cell(input=x, hx=x, w_ih=x, w_hh=x),
        torch._foreach_add([x], other=[x.T], alpha=2),
        torch._foreach_mul([x, x.T], scalars=[2, 3]),
    ),
    "addresses": lambda x: [x.data_ptr() == y.data_ptr() for y in (x.T, x[1:], x + 1)],
    "deep-copy": lambda x: copy.deepcopy({"x": x.detach()})["x"].add_(1) * x,
    "fake-quantised": lambda x: (
        torch.fake_quantize_per_tensor_affine(x, 0.1, 3, -8, 7),
        torch.fake_quantize_per_channel_affine(x, x[0].detach().abs() / 4, ZERO_POINTS, 1, -4, 3),
    ),
    "even-adaptive-maxima": lambda x: (
        F.adaptive_max_pool1d(x.round(), 1, return_indices=True),
        F.adaptive_max_pool2d(x.log()[None], (2, 1), return_indices=True),
        F.adaptive_max_pool3d(x.view(1, 2, 2, 2, 2), (1, 2, 1), return_indices=True),
    ),
    "bincount": lambda x: x.argmax(0).bincount(),
    "mask-from-an-input": lambda x: x[OFF_DIAGONAL & (x > 0)],
    "integer-linspace": lambda x: torch.linspace(top(x) * 3, -3, 50, dtype=torch.int64),
    "half-renorm": lambda x: x.detach().half().renorm(1, 0, 2),
    "half-statistics": lambda x: [
        torch.native_batch_norm(x.detach().half(), weight, None, None, None, True, 0.1, 1e-5)
        for weight in (None, torch.ones(4), torch.ones(4).half())
    ],
}
REFUSED = {
    "constructor": (lambda x: torch.Tensor([x.sum(), x.max()]), "torch.stack"),
    "dlpack": (lambda x: torch.from_dlpack(x) * 1, "memory"),
    "float8": (lambda x: x.to(torch.float8_e4m3fn).float(), "eight bits"),
    "sparse-constant": (lambda x: torch.sparse.mm(torch.eye(4).to_sparse(), x), "sparse"),
    "sparse-global": (lambda x: ADJACENCY @ x, "sparse"),
    "higher-order": (
        lambda x: torch.ops.higher_order.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
        "poptorch.cond",
    ),
}


@pytest.mark.parametrize("idiom", IDIOMS.values(), ids=IDIOMS)
def test_follows_eager(idiom):
    outcome = compare(idiom, (torch.randn(4, 4, requires_grad=True),), backward=True)
    assert outcome.status == Status.PASS, outcome.detail


@pytest.mark.parametrize(("idiom", "reason"), REFUSED.values(), ids=REFUSED)
def test_is_refused_at_the_users_line(idiom, reason):
    with pytest.raises(poptorch.Error, match=reason) as refusal:
        poptorch.inferenceModel(idiom)(torch.randn(4, 4))
    assert __file__ in str(refusal.value)


def test_numbers_in_a_list_of_tensors_keep_their_precision():
    def lists(x):
        return (
            torch.tensor([x.double(), 0.1]),
            torch.tensor([[x, 0.1], [0.2, 2**24 + 1]], dtype=torch.float64),
            x.double().new_tensor([x, 0.1]),
        )

    x = torch.tensor(0.5)
    assert_close(poptorch.inferenceModel(lists)(x), lists(x), rtol=0, atol=0)


@pytest.mark.parametrize("cell", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
def test_a_cell_refuses_a_state_of_another_batch_size(cell):
    state = (torch.ones(3, 2), torch.ones(1, 2)) if cell is nn.LSTMCell else torch.ones(1, 2)
    for model in (cell(4, 2), poptorch.inferenceModel(cell(4, 2))):
        with pytest.raises(RuntimeError, match="batch size"):
            model(torch.ones(3, 4), state)


def test_a_mask_from_a_buffer_may_change_and_so_may_its_count():
    class Selecting(nn.Linear):
        def forward(self, x):
            self.mask.copy_(self.mask.roll(1))
            return super().forward(x)[:, ~self.mask]

    net = Selecting(2, 3)
    net.register_buffer("mask", torch.tensor([True, False, False]))
    batches = [tuple(torch.randn(2, 4, 2)) for _ in range(3)]
    trainer = assert_trains_as_eager(Loss(net), batches)
    net.mask.zero_()
    x, target = torch.randn(4, 2), torch.randn(4, 3)
    expected = net(x)
    assert_close(trainer(x, target)[0], expected)


def test_a_mask_of_uint8_assigns_as_a_boolean_one():
    """Today's eager takes it only for some values. PopTorch's programs are older."""

    class Net(nn.Linear):
        def forward(self, x):
            y, mask = super().forward(x), x > 0
            mask = mask.to(torch.uint8) * 3 if poptorch.isRunningOnIpu() else mask
            y[mask] = 3.0
            y[:, mask[0]] = 4.0
            y[mask[1]] = self.bias
            return y.index_put((mask,), self.weight.sum(), accumulate=True)

    assert_trains_as_eager(Loss(Net(4, 4)), torch.randn(2, 2, 4, 4))
