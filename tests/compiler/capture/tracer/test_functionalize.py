"""Writes in place: through views, to inputs, to buffers, by `out=`, `resize_` and `.data`."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.oracle import Loss, assert_trains_as_eager


def kept_row(y):
    row = y[1]
    y.view(6, 2)[:, 0].mul_(-3)
    return row


def views_of_a_transposed_copy(y):
    z = y.t().clone()
    column = z[:, 1]
    z[::2].add_(y[0, 0])
    return column + z.sum(1)


def assignments(y):
    y[0] = y[2] * 2
    y[1, 1:3] = 7
    y[:, -1] += y[:, 0].clone()
    y[torch.tensor([2, 0]), 1] = y[0, :2].clone()
    y[y > 1] = 0.5


def chunks(y):
    left, right = y[:, :2], y[:, 2:]
    left.sigmoid_()
    return left * right.clone()


def in_place_reshapes(y):
    z = y.clone()
    row = z[0]
    z.t_().unsqueeze_(0)
    z[0, 1].neg_()
    return z.squeeze_(0).t() + row


def filled_blank(y):
    z = y.new_empty(2, 4)
    z[0], z[1] = y[0], y[1] + y[2]
    return z


def expanded_before(y):
    wide = y[0].expand(2, 4)
    y.add_(1)
    return wide


DIFFERENTIABLE = {
    "kept-row": kept_row,
    "transposed-copy": views_of_a_transposed_copy,
    "assignments": assignments,
    "chunks": chunks,
    "filled-blank": filled_blank,
    "expanded-before": expanded_before,
    "diagonal": lambda y: y.diagonal(1).zero_(),
    "whole-transposed": lambda y: y.t().mul_(torch.arange(3.0)),
    "as-strided": lambda y: y.as_strided((2, 2), (5, 1), 1).add_(3),
    "unfold": lambda y: y.unfold(1, 2, 2)[:, 1].mul_(2),
    "copy-broadcasts-and-casts": lambda y: y[1:].copy_(torch.arange(4)),
    "masked-fill": lambda y: y[:2].masked_fill_(y[1:] > 0, -2.0),
    "index-add": lambda y: y.t().index_add_(0, torch.tensor([1, 1]), torch.ones(2, 3)),
    "detached": lambda y: y.detach()[0].mul_(2).clone(),
    "data": lambda y: y.data.clamp_(-0.5, 0.5).clone(),
    "empty-slice": lambda y: y[:, 4:].add_(1).sum(),
    "wider-operand": lambda y: y[0].add_(torch.ones(4, dtype=torch.float64)),
    "foreach": lambda y: torch._foreach_mul_([y[0], y[2]], 3.0) and None,
}


def out_resized(y):
    z = y.new_empty(0)
    torch.add(y, 1, out=z)
    z[0].zero_()
    return z


def out_twice(y):
    values, indices = torch.empty(3), torch.empty(3, dtype=torch.int64)
    torch.max(y, 1, out=(values, indices))
    return values + indices


def grown(y):
    z = y.clone()
    z.resize_(4, 4)[3] = 5
    return z


def data_swapped_and_restored(y):
    old = y.data
    y.data = y.data.sign()
    signs = y * 2
    y.data = old
    return signs


def data_shared(y):
    z = torch.zeros(2)
    z.data = y[1]
    y.add_(1)
    return z


def set_to_another(y):
    z = torch.zeros(2)
    z.set_(y)
    z[0].mul_(2)
    return z


def constant_written(y):
    z = torch.tensor([1.0, 2.0, 3.0])
    z[1] = 5
    return y * z[1].item()


OTHERS = {
    "out-resized": out_resized,
    "out-twice": out_twice,
    "out-view": lambda y: torch.mul(y[0], y[1], out=y[2]),
    "out-other-dtype": lambda y: torch.add(y, y, out=torch.empty(3, 4, dtype=torch.float64)),
    "out-factory": lambda y: torch.arange(4, out=y[0]),
    "out-cat": lambda y: torch.cat([y[0, :2], y[1, :2]], out=y[2]),
    "comparison": lambda y: y[1].gt_(0),
    "bits": lambda y: (y > 0)[1:].__ior__(y[:2] > 1),
    "in-place-reshapes": in_place_reshapes,
    "grown": grown,
    "shrunk": lambda y: y.clone().resize_(5).add_(1),
    "data-swapped": data_swapped_and_restored,
    "data-shared": data_shared,
    "set": set_to_another,
    "constant": constant_written,
}


class Then(nn.Module):
    """A layer whose output is changed by `write`. Both what was changed and its result count."""

    def __init__(self, write):
        super().__init__()
        self.layer, self.write = nn.Linear(4, 4), write

    def forward(self, x):
        y = self.layer(x)
        extra = self.write(y)
        return y if extra is None else y + extra.cumsum(0).sum()


@pytest.mark.parametrize("write", (DIFFERENTIABLE | OTHERS).values(), ids=DIFFERENTIABLE | OTHERS)
def test_result_and_callers_input_are_as_eager(write):
    runner = poptorch.inferenceModel(write)
    for _ in range(2):
        ours = torch.randn(3, 4)
        theirs = ours.clone()
        assert_close((runner(ours), ours), (write(theirs), theirs))


@pytest.mark.parametrize("write", DIFFERENTIABLE.values(), ids=DIFFERENTIABLE)
def test_gradients_are_as_eager(write):
    assert_trains_as_eager(Loss(Then(write)), [(torch.randn(3, 4), torch.randn(3, 4))])


@pytest.mark.xfail(
    raises=RuntimeError, reason="For traced tensors, autograd replays a view on its reshaped base"
)
def test_gradient_of_a_view_whose_base_is_reshaped_in_place():
    test_gradients_are_as_eager(in_place_reshapes)


def random_program(seed):
    """Views of views, with writes and reads between them."""

    def program(x):
        choose, y = random.Random(seed), x * 1
        views, seen = [y], []
        for _ in range(14):
            v = choose.choice(views)
            axis = choose.randrange(v.dim())
            start = choose.randrange(v.shape[axis])
            match choose.randrange(7):
                case 0:
                    views.append(v.transpose(axis, -1))
                case 1:
                    views.append(v[(slice(None),) * axis + (slice(start, None, 2),)])
                case 2:
                    views.append(v.select(axis, start).unsqueeze(0))
                case 3:
                    views.append(v.reshape(-1))
                case 4:
                    v.mul_(-1.5)
                case 5:
                    v.add_(choose.choice(views).mean())
                case 6:
                    seen.append(v.clone())
        return torch.cat([v.flatten() for v in views + seen])

    return program


@pytest.mark.parametrize("seed", range(20))
def test_random_programs(seed):
    program, x = random_program(seed), torch.randn(2, 3, 4)

    def with_gradient(x):
        x = x.detach().requires_grad_()
        y = program(x)
        return y, torch.autograd.grad(y, x, torch.arange(len(y)).cos())[0]

    assert_close(poptorch.inferenceModel(with_gradient)(x), with_gradient(x))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        for name in ("queue", "rebound", "pointed"):
            self.register_buffer(name, torch.zeros(3, 4))

    def forward(self, x):
        self.layer.weight.data.clamp_(-0.3, 0.3)
        y = self.layer(x) + self.queue + self.rebound + self.pointed
        self.queue[1:] = self.queue[:-1].clone()
        self.queue[0] = y.detach().mean(0)
        self.rebound = self.rebound * 0.5 + x
        self.pointed.data = x.flip(0)
        return y


def test_writes_to_buffers_and_parameters_persist():
    batches = [(torch.randn(3, 4), torch.randn(3, 4)) for _ in range(3)]
    assert_trains_as_eager(Loss(Stateful()), batches)


def test_writes_to_buffers_persist_in_inference():
    model = Stateful()
    reference, runner = copy.deepcopy(model), poptorch.inferenceModel(model)
    for x in torch.randn(3, 3, 4):
        assert_close(runner(x), reference(x))
    assert_close(model.state_dict(), reference.state_dict())


def test_an_input_reshaped_in_place_still_receives_writes():
    x = torch.zeros(2, 3)
    poptorch.inferenceModel(lambda x: x.t_()[0].add_(1))(x)
    assert x.tolist() == [[1, 0, 0], [1, 0, 0]]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda y: y[0].expand(2, 4).fill_(1), "share one memory"),
        (lambda y: y.unfold(1, 2, 1).mul_(2), "share one memory"),
        (lambda y: y.view(torch.int32).add_(1), "another dtype"),
    ],
)
def test_ambiguous_writes_are_refused(write, message):
    with pytest.raises(poptorch.Error, match=message):
        poptorch.inferenceModel(write)(torch.ones(3, 4))


def test_a_buffer_cannot_be_resized():
    model = nn.BatchNorm1d(4).eval()
    model.register_forward_hook(lambda module, *_: module.running_mean.resize_(9))
    with pytest.raises(poptorch.Error, match="running_mean changes its shape"):
        poptorch.inferenceModel(model)(torch.ones(3, 4))
    assert model.running_mean.shape == (4,)


def test_a_write_to_a_plain_tensor_persists():
    count = torch.zeros(1)
    scorer = poptorch.inferenceModel(lambda x: x + count.add_(1))
    assert [scorer(torch.ones(1)).item() for _ in range(3)] == [2, 3, 4]
    assert count == 3
