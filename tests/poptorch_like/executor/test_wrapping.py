import copy
import functools
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import poptorch_like as poptorch
from tests.models import Custom, batch, batches, linear, normed
from tests.oracle import Loss, assert_trains_as_eager, eager_step


def test_wrapping_compiles_nothing_and_the_default_optimizer_is_sgd(traces):
    model = linear()
    reference = copy.deepcopy(model)
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.01)
    trainer = poptorch.trainingModel(model)
    assert not traces
    for data in batches(2):
        assert_close(trainer(*data), eager_step(reference, optimizer, *data))
    assert_close(model.state_dict(), reference.state_dict())
    assert all(weight.grad is None for weight in model.parameters())


def test_torch_does_no_arithmetic_in_a_step_and_forward_is_not_called_again():
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            ops.add(func.overloadpacket.__name__)
            return func(*args, **kwargs or {})

    model = Loss(nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3)))
    ops, calls = set(), []
    model.register_forward_pre_hook(lambda *_: calls.append(None))
    trainer = poptorch.trainingModel(model, optimizer=torch.optim.Adam(model.parameters()))
    data = torch.randn(2, 1, 4, 4), torch.randn(2, 3)
    first = trainer(*data)[1]
    with Spy():
        second = trainer(*data)[1].clone()
    assert second < first
    assert len(calls) == 1
    assert "clone" in ops
    assert ops <= {"copy_", "clone", "detach", "fill_", "_local_scalar_dense"}


def test_an_executor_can_be_wrapped_again():
    model = linear()
    trainer = poptorch.trainingModel(poptorch.inferenceModel(model))
    assert trainer.model is model
    data = batch()
    trainer(*data)
    assert_close(poptorch.inferenceModel(trainer)(*data), model(*data))


class Holder:
    def __init__(self, net):
        self.net = net

    def __call__(self, x):
        return self.net(x)


CALLABLES = {
    "closure": lambda net: lambda x: net(x),
    "method": lambda net: net.forward,
    "partial": lambda net: functools.partial(lambda nets, x: nets[0](x), [net]),
    "global": lambda net: eval("lambda x: [net(x) for _ in 'a'][0]", {"net": net}),
    "object": Holder,
}


@pytest.mark.parametrize("make", CALLABLES.values(), ids=list(CALLABLES))
def test_a_callable_follows_the_weights_of_the_modules_it_uses(make):
    net, x = nn.Linear(4, 3), batch()[0]
    scorer = poptorch.inferenceModel(make(net))
    scorer(x)
    nn.init.normal_(net.weight)
    assert_close(scorer(x), net(x))


def test_what_cannot_be_wrapped():
    with pytest.raises(poptorch.Error, match=r"poptorch\.Options"):
        poptorch.trainingModel(linear(), {"deviceIterations": 2})
    with pytest.raises(poptorch.Error, match="Pass an optimizer"):
        poptorch.trainingModel(torch.sin)
    options = poptorch.Options()
    options.Training.gradientAccumulation(2)
    with pytest.raises(poptorch.Error, match="deviceIterations"):
        poptorch.inferenceModel(linear(), options)


def test_the_roots_plain_attributes_are_followed():
    model = Custom(lambda self, x: x * self.gain)
    model.gain = 2
    scorer = poptorch.inferenceModel(model)
    model.gain = 3
    assert scorer(torch.ones(1)) == 3
    assert model.gain == 3
    assert scorer.model is not model
    assert scorer.model.fc is model.fc


def test_attributes_are_read_from_the_model_and_written_to_the_executor():
    model = linear()
    trainer = poptorch.trainingModel(model)
    assert trainer.net is model.net
    assert list(trainer.state_dict()) == ["net.weight", "net.bias"]
    assert repr(trainer) == poptorch.module_repr(model) == repr(model)
    assert not isinstance(trainer, nn.Module)
    trainer.note = 1
    assert not hasattr(model, "note")
    with pytest.raises(AttributeError, match="missing"):
        _ = trainer.missing


def test_marks_reach_the_executor_and_go_with_it():
    model = linear()
    trainer = poptorch.trainingModel(model)
    trainer(*batch())
    assert type(model) is Loss
    trainer.copyWeightsToHost()
    assert model.copyWeightsToHostIfNeeded() is False
    model.destroy()
    assert not trainer.isCompiled()
    assert not hasattr(model, "destroy")
    trainer(*batch())
    assert hasattr(model, "destroy")


def test_marks_survive_copying_and_saving_without_the_library():
    model = nn.Sequential(nn.Linear(4, 3))
    trainer = poptorch.trainingModel(model)
    file = io.BytesIO()
    torch.save(model, file)
    assert b"poptorch" not in file.getvalue()
    file.seek(0)
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert_close(twin.state_dict(), trainer.state_dict())
        assert twin.copyWeightsToHostIfNeeded() is False
        assert twin.destroy() is None
        assert hasattr(model, "destroy")
        second = poptorch.trainingModel(twin)
        twin.destroy()
        assert not hasattr(second.model, "destroy")


def test_marks_neither_keep_the_executor_alive_nor_hide_the_models_own_methods():
    class Own(Loss):
        def destroy(self):
            return "own"

    model = Own(nn.Linear(4, 3))
    trainer = poptorch.trainingModel(model)
    trainer(*batch())
    alive = weakref.ref(trainer)
    del trainer
    gc.collect()
    assert alive() is None
    assert model.destroy() == "own"
    assert model.copyWeightsToHostIfNeeded() is False


def drops(executor):
    return bool((executor(torch.ones(200)) == 0).any())


def test_each_executor_keeps_the_mode_it_was_wrapped_in():
    net = nn.Sequential(nn.Dropout())
    calm = poptorch.inferenceModel(net.eval())
    noisy = poptorch.inferenceModel(net.train())
    assert (drops(calm), drops(noisy)) == (False, True)
    assert net[0].training


def test_an_explicit_mode_changes_only_that_executor(traces):
    net = nn.Sequential(nn.Dropout())
    scorer = poptorch.inferenceModel(net)
    assert drops(scorer)
    assert scorer.eval() is scorer
    assert not drops(scorer)
    assert net[0].training
    assert drops(scorer.train())
    scorer.model.eval()
    assert not drops(scorer)
    assert len(traces) == 2


@pytest.mark.parametrize(("switched", "updates"), [("net.1", 0), ("", 1)], ids=["norm", "root"])
def test_eval_between_wrap_and_compile_freezes_a_submodule_but_not_the_model(switched, updates):
    model = normed()
    trainer = poptorch.trainingModel(model)
    model.get_submodule(switched).eval()
    trainer(*batch())
    assert model.net[1].num_batches_tracked == updates


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_torchscript_module_is_named_and_refused():
    model = nn.Sequential(nn.Tanh(), torch.jit.script(nn.Linear(2, 2)))
    with pytest.raises(poptorch.Error, match="1 is a TorchScript module"):
        poptorch.inferenceModel(model)


def test_a_model_wrapped_in_eval_mode_trains_in_it():
    model = normed().eval()
    assert_trains_as_eager(model, batches(2))
    assert not model.training
    assert model.net[1].num_batches_tracked == 0


def test_a_scorer_follows_an_eval_between_wrap_and_compile():
    net = nn.Sequential(nn.Dropout())
    scorer = poptorch.inferenceModel(net)
    net.eval()
    assert_close(scorer(torch.ones(2)), torch.ones(2))


def test_a_sparse_buffer_is_named_and_refused():
    model = nn.Identity()
    model.register_buffer("adjacency", torch.eye(2).to_sparse())
    with pytest.raises(poptorch.Error, match="adjacency is a sparse tensor"):
        poptorch.inferenceModel(model)(torch.ones(2))


def test_an_executor_inside_a_traced_model_is_refused_unless_it_runs_on_the_host():
    inner, x = poptorch.inferenceModel(torch.neg), torch.ones(2)
    inner.compile(x)
    with pytest.raises(poptorch.Error, match="inside a model that is being compiled"):
        poptorch.inferenceModel(lambda x: inner(x) + 2)(x)
    assert_close(poptorch.inferenceModel(lambda x: poptorch.CPU(inner, "inner")(x) + 2)(x), x)
