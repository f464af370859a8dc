"""`Options.returnOnly` leaves out parts of the result, and changes no update."""

import collections
import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.modeling_outputs import CausalLMOutput, ModelOutput

import poptorch_like as poptorch
from tests.twins import Holder

Pair = collections.namedtuple("Pair", ["loss", "logits"])
Record = dataclasses.make_dataclass("Record", ["loss", "logits"])


def model_of(make):
    def forward(m, x):
        logits = m.layer(x)
        return make(loss=logits.square().mean(), logits=logits)

    return Holder(forward, layer=nn.Linear(3, 2))


@pytest.mark.parametrize(
    ("make", "name", "expected"),
    [
        (dict, "logits", lambda full: {"logits": full["logits"]}),
        (Pair, "loss", lambda full: Pair(full.loss, None)),
        (Record, "loss", lambda full: Record(full.loss, None)),
        (CausalLMOutput, "loss", lambda full: CausalLMOutput(full.loss)),
        (lambda loss, logits: [loss, logits], 1, lambda full: [None, full[1]]),
    ],
)
def test_only_the_named_part_comes_back(make, name, expected):
    model, x = model_of(make), torch.randn(4, 3)
    twin = copy.deepcopy(model)
    wanted = expected(poptorch.trainingModel(twin)(x))
    result = poptorch.trainingModel(model, poptorch.Options().returnOnly(name))(x)
    assert (type(result), repr(result)) == (type(wanted), repr(wanted))
    assert_close(model.state_dict(), twin.state_dict())


def test_a_dataclass_may_check_the_fields_that_are_left_out():
    @dataclasses.dataclass(frozen=True)
    class Checked:
        total: torch.Tensor
        rows: torch.Tensor

        def __post_init__(self):
            assert self.rows.ndim == 1

    options = poptorch.Options().returnOnly("total")
    result = poptorch.inferenceModel(lambda x: Checked(x.sum(), -x), options)(torch.ones(2))
    assert (type(result), result.total, result.rows) == (Checked, 2, None)


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)


@pytest.mark.parametrize("cls", [Attributes, ModelOutput])
def test_a_subclass_of_dict_keeps_its_class_and_attributes(cls):
    model, x = model_of(cls), torch.randn(4, 3)
    result = poptorch.inferenceModel(model, poptorch.Options().returnOnly("loss"))(x)
    assert (type(result), list(result), hasattr(result, "logits")) == (cls, ["loss"], False)
    assert_close(result.loss, model(x).loss)


def test_an_unknown_name_is_refused_with_the_known_ones():
    trainer = poptorch.trainingModel(model_of(dict), poptorch.Options().returnOnly("los"))
    with pytest.raises(poptorch.Error, match=r"\['los'\].*\['loss', 'logits'\]"):
        trainer(torch.randn(4, 3))
