"""The private names of PopTorch that published libraries and applications use."""

import importlib.metadata
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.oracle import Loss


def test_a_trained_model_needs_no_unwrapping(aliased):
    helpers, model = aliased("poptorch._impl"), Loss(nn.Linear(2, 2))
    trainer = poptorch.trainingModel(model)
    trainer(torch.ones(1, 2), torch.ones(1, 2))
    helpers.unwrapModelIfNecessary(model)
    copied = pickle.loads(pickle.dumps(model))
    helpers.rewrapModelIfNecessary(model)
    assert type(model) is type(copied) is Loss and not helpers.isWrapped(model)
    assert_close(copied.state_dict(), model.state_dict())


def test_the_executors_module_is_an_attribute_and_imports(aliased):
    assert poptorch._poplar_executor.PoplarExecutor is poptorch.PoplarExecutor
    assert aliased("poptorch._poplar_executor") is poptorch._poplar_executor


def test_a_library_that_asks_for_poptorchs_version_gets_the_last(aliased):
    assert importlib.metadata.version("poptorch") == "3.4.0"
    assert "poptorch" not in {each.name for each in importlib.metadata.distributions()}


def test_batches_are_joined_tensor_by_tensor(aliased):
    batches = [[torch.zeros(1), torch.ones(2, 3)], [torch.ones(2), torch.ones(1, 3)]]
    joined = aliased("poptorch._utils").combine_batch_tensors_gen(batches)
    assert_close([next(joined), *joined], [torch.tensor([0.0, 1, 1]), torch.ones(3, 3)])


def test_an_executor_shows_its_model_options_and_executable():
    model = nn.Linear(2, 2)
    executor = poptorch.inferenceModel(model, poptorch.Options().replicationFactor(2))
    assert executor._user_model is model and executor._executable is None
    assert executor._options.toDict()["replication_factor"] == 2
    executor(torch.ones(2, 2))
    assert executor._executable and executor._options is executor.options
    executor.destroy()
    assert executor._executable is None


def test_options_and_the_loader_have_their_private_spellings():
    options = poptorch.Options().deviceIterations(2)
    options._popart.set("enableExplicitIR", True)
    assert options.clone()._Popart.options["enableExplicitIR"] is True
    assert isinstance(options._execution_strategy, poptorch.PipelinedExecution)
    options._execution_strategy = poptorch.ShardedExecution()
    assert isinstance(options.execution_strategy, poptorch.ShardedExecution)
    assert poptorch.DataLoader(options, range(8), batch_size=2)._combined_batch_size == 4


def test_a_sharing_strategy_may_be_its_name():
    batches = [torch.ones(1), torch.zeros(1)]
    assert list(poptorch.AsynchronousDataAccessor(batches, sharing_strategy="Fork")) == batches
    with pytest.raises(AssertionError, match="one of SharedMemory"):
        poptorch.AsynchronousDataAccessor(batches, sharing_strategy="shared")


def test_hooks_open_name_scopes_through_torch_ops():
    model, x = nn.Sequential(nn.Tanh(), nn.Sigmoid()), torch.randn(2)
    model[0].register_forward_pre_hook(lambda *_: torch.ops.poptorch.push_name_scope("stem"))
    model[0].register_forward_hook(lambda *_: torch.ops.poptorch.pop_name_scope())
    executor = poptorch.inferenceModel(model)
    assert_close(executor(x), model(x))
    assert ["stem/" in name for name in executor.getTensorNames() if ":" in name] == [True, False]


def test_internal_cast_converts_and_has_a_gradient():
    class Net(nn.Linear):
        def forward(self, x):
            wide = torch.ops.poptorch.internal_cast(self.weight, "FLOAT")
            return torch.ops.poptorch.internal_cast(x, "FLOAT16"), (wide * x).sum()

    net, x = Net(2, 1, bias=False).half(), torch.tensor([100.0, 200])
    nn.init.zeros_(net.weight)
    assert_close(poptorch.trainingModel(net)(x), (x.half(), torch.tensor(0.0)))
    assert net.weight.tolist() == [[-1, -2]]
    with pytest.raises(poptorch.Error, match="FLOAT16"):
        torch.ops.poptorch.internal_cast(x, "INT")
