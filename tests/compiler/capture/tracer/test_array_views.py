"""A tensor that shares an array's memory gives eager's values, or is refused."""

import array
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.oracle import eager_step, sgd

pytestmark = pytest.mark.filterwarnings("ignore:The model is traced again")


class WithArrays(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.scale = step, nn.Parameter(torch.ones(2))
        self.array, self.initial, self.packed = zeros(), zeros(), array.array("f", [0, 0])
        self.view = torch.from_numpy(self.array)
        self.register_buffer("total", torch.from_numpy(self.initial))

    def forward(self, x):
        return poptorch.identity_loss(self.step(self, x) * self.scale, "sum")


def zeros():
    return np.zeros(2, np.float32)


def changes_the_array_first(m, x):
    m.array += 1
    return x + torch.from_numpy(m.array)


def changes_the_array_last(_, x):
    local = zeros()
    y = x + torch.from_numpy(local)
    local[0] = 5
    return y + torch.from_numpy(local)


def writes_once_the_array_is_done_with(_, x):
    local = zeros()
    return torch.from_numpy(local).add_(x)


def reads_the_array_after_a_write(_, x):
    local = zeros()
    torch.from_numpy(local).add_(x)
    return x + float(local[0])


def reads_an_array_in_a_container(_, x):
    local = {"arrays": [types.SimpleNamespace(value=zeros())]}
    torch.from_numpy(local["arrays"][0].value).add_(x)
    return x + float(local["arrays"][0].value[0])


def reads_an_array_in_a_new_module(_, x):
    local = nn.Identity()
    local.value = zeros()
    torch.from_numpy(local.value).add_(x)
    return x + float(local.value[0])


def reads_a_bytearray_after_a_write(_, x):
    local = bytearray(1)
    torch.frombuffer(local, dtype=torch.uint8).add_(1)
    return x + local[0]


def reads_the_array_in_the_next_iteration(_, x):
    local = zeros()
    tensor = torch.from_numpy(local)
    for _ in range(2):
        x = x + float(local[0])
        tensor += 1
    return x


def makes_two_tensors(_, x):
    first, second = map(torch.from_numpy, [zeros()] * 2)
    first += x
    return second + x


def changes_the_array_under_a_tensor(_, x):
    local = zeros()
    tensor = torch.from_numpy(local)[:1]
    local[0] = 5
    return x + tensor


def changes_an_attribute_under_a_tensor(m, x):
    tensor = torch.from_numpy(m.array)
    m.array += 1
    return x + tensor


def changes_an_array_under_lasting(name):
    def step(m, x):
        y = x + getattr(m, name)
        m.array += 1
        m.initial += 1
        return y

    return step


HARMLESS = {
    "changes the array first": changes_the_array_first,
    "changes the array last": changes_the_array_last,
    "writes once the array is done with": writes_once_the_array_is_done_with,
    "writes to a copy": lambda m, x: torch.tensor(m.array).add_(x),
    "writes to a buffer whose array is not read": lambda m, x: m.total.add_(x) * 1,
    "writes to an attribute whose array is not read": lambda m, x: m.view.add_(x) * 1,
}
THROUGH_A_TENSOR = "writes to the array {} through a tensor".format
REFUSED = {
    "from_numpy": (lambda m, x: torch.from_numpy(m.array).add_(x), THROUGH_A_TENSOR("array")),
    "as_tensor": (lambda m, x: torch.as_tensor(m.array[1:]).add_(1) * x, THROUGH_A_TENSOR("array")),
    "from_dlpack": (lambda m, x: torch.from_dlpack(m.array).add_(x), THROUGH_A_TENSOR("array")),
    "frombuffer": (
        lambda m, x: torch.frombuffer(m.packed, dtype=torch.float32).add_(x),
        THROUGH_A_TENSOR("packed"),
    ),
    "attribute": (lambda m, x: m.view.add_(x) + float(m.array[0]), THROUGH_A_TENSOR("array")),
    "buffer": (lambda m, x: m.total.add_(x) + float(m.initial[0]), THROUGH_A_TENSOR("initial")),
    "local": (reads_the_array_after_a_write, THROUGH_A_TENSOR("local")),
    "container": (reads_an_array_in_a_container, THROUGH_A_TENSOR("local")),
    "bytearray": (reads_a_bytearray_after_a_write, THROUGH_A_TENSOR("local")),
    "new module": (reads_an_array_in_a_new_module, THROUGH_A_TENSOR("local")),
    "loop": (reads_the_array_in_the_next_iteration, THROUGH_A_TENSOR("local")),
    "two tensors": (makes_two_tensors, "one of two tensors made from one array"),
    "local changed": (changes_the_array_under_a_tensor, "Make the tensor after the change"),
    "under an attribute": (changes_an_array_under_lasting("view"), "changes the array array"),
    "under a buffer": (changes_an_array_under_lasting("total"), "changes the array initial"),
    "attribute changed": (changes_an_attribute_under_a_tensor, "Make the tensor after the change"),
}


@pytest.mark.parametrize("step", HARMLESS.values(), ids=list(HARMLESS))
def test_sharing_that_nothing_notices_trains_as_eager(step):
    model, eager, x = WithArrays(step), WithArrays(step), torch.ones(2)
    trainer = poptorch.trainingModel(model, optimizer=sgd(model.parameters()))
    optimizer = sgd(eager.parameters())
    initial = model.initial  # The caller's own variables are no reason to refuse.
    for _ in range(3):
        assert_close(trainer(x), eager_step(eager, optimizer, x))
    assert_close((model.scale, model.array, initial), (eager.scale, eager.array, eager.initial))


@pytest.mark.parametrize(("step", "message"), REFUSED.values(), ids=list(REFUSED))
def test_a_write_that_the_other_side_would_miss_is_refused(step, message):
    model = WithArrays(step)
    with pytest.raises(poptorch.Error, match=message):
        poptorch.inferenceModel(model)(torch.ones(2))
    assert not (model.array.any() or model.initial.any() or any(model.packed))
