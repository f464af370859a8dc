import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import custom_op
from poptorch_like.options.libraries import LIBRARIES
from tests.oracle import Loss, assert_trains_as_eager


class Around(nn.Linear):
    def __init__(self, *op, **attributes):
        super().__init__(4, 4)
        self.op, self.attributes = op, attributes

    def forward(self, x):
        y = super().forward(x)
        return custom_op([y], *self.op, 1, [y], self.attributes)[0]


def assert_computes(expected, inputs, *op, **attributes):
    def model(*inputs):
        return custom_op(list(inputs), *op, [torch.zeros_like(expected)], attributes)

    assert_close(poptorch.inferenceModel(model)(*inputs), [expected])
    assert_close(model(*inputs), [expected])


def test_a_standard_op_has_the_meaning_of_its_version():
    x = torch.randn(2, 3, 4)
    assert_computes(functional.leaky_relu(x, 0.2), [x], "LeakyRelu", "ai.onnx", 1, alpha=0.2)
    assert_computes(functional.gelu(x), [x], "Gelu", "", 1)
    assert_computes(x.softmax(1), [x], "Softmax", "ai.onnx", 13, axis=1)
    assert_computes(x.mean(1), [x], "ReduceMean", "ai.onnx", 11, axes=[1], keepdims=0)
    assert_computes(functional.gelu(x), [x], "Gelu", "com.microsoft", 1)


def test_a_standard_op_that_we_write_too_keeps_its_own_inputs():
    x = torch.randn(2, 3, 4)
    assert_computes(x.sum(1, keepdim=True), [x, torch.tensor([1])], "ReduceSum", "ai.onnx", 13)
    assert_computes(x.flatten(1).softmax(1).view_as(x), [x], "Softmax", "ai.onnx", 11, axis=1)


def test_a_standard_op_may_give_uint64():
    x = torch.tensor([1, 5], dtype=torch.uint64)
    shifted = torch.tensor([2, 160], dtype=torch.uint64)
    assert_computes(shifted, [x, x], "BitShift", "ai.onnx", 11, direction="LEFT")


def test_a_torch_implementation_trains_and_gets_the_attributes():
    seen = []

    @poptorch.register_custom_op("test.torch", "Power")
    def power(x, exponent, **others):
        seen.append(others)
        return x**exponent

    model = Around("Power", "test.torch", exponent=3, names=("a", "b"), rate=0.1)
    assert_trains_as_eager(Loss(model), [(torch.randn(2, 4), torch.randn(2, 4))] * 2)
    assert_close(model(torch.zeros(4)), model.bias**3)
    assert seen[0] == {"names": ["a", "b"], "rate": torch.tensor(0.1).item()}


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_an_op_from_a_library(tmp_path, request):
    library, source = tmp_path / "triple.so", Path(__file__).with_name("triple_op.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    poptorch.register_custom_op_library(library)
    request.addfinalizer(LIBRARIES.clear)
    assert_computes(3 * torch.arange(4.0), [torch.arange(4.0)], "Triple", "test.library", 1)
    with pytest.raises(poptorch.Error, match="RegisterCustomOps"):
        poptorch.register_custom_op_library(source)


def test_an_unknown_op_names_the_routes_but_runs_eagerly():
    model, x = Around("Cube", "com.acme"), torch.ones(4)
    assert_close(model(x), torch.zeros(4))
    with pytest.raises(poptorch.Error, match=r"(?s)com.acme::Cube.*register_custom_op_library"):
        poptorch.inferenceModel(model)(x)


def test_a_missing_gradient_and_a_wrong_example_are_errors():
    x = torch.ones(4)
    with pytest.raises(poptorch.Error, match="Relu has no gradient"):
        poptorch.trainingModel(Loss(Around("Relu", "ai.onnx")))(x, x)
    with pytest.raises(poptorch.Error, match="example_outputs"):
        poptorch.inferenceModel(lambda x: custom_op([x], "Relu", "ai.onnx", 14, [x[:2]]))(x)


@pytest.mark.parametrize(
    "attributes", [{"a": [1, 1.0]}, {"a": "é"}, {"é": 1}, {1: 1}, {"a": None}, {"a": 2**63}, [1]]
)
def test_attributes_are_checked(attributes):
    with pytest.raises(ValueError, match="attribute"):
        custom_op([torch.ones(1)], "Any", "com.acme", 1, [torch.ones(1)], attributes)
