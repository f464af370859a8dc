import copy
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.runtime.binding import Binder
from tests.models import batch, normed
from tests.oracle import Loss, eager_step, sgd

FAILURES = [
    (KeyboardInterrupt(), KeyboardInterrupt),
    (RuntimeError("Failed to allocate memory"), poptorch.RecoverableError),
    (RuntimeError("CUDA failure 700: an illegal memory access"), poptorch.UnrecoverableError),
]


@pytest.mark.parametrize("device_copies", "01")
@pytest.mark.parametrize(("failure", "raised"), FAILURES, ids=["interrupt", "memory", "context"])
def test_a_stopped_call_leaves_the_last_whole_update(monkeypatch, device_copies, failure, raised):
    def run_or_fail(run):
        runs.append(run)
        if len(runs) == 5:  # After the dry run, the second iteration's update.
            raise failure
        run()

    runs, bound = [], Binder.program
    monkeypatch.setattr(Binder, "program", lambda *task: partial(run_or_fail, bound(*task)))
    monkeypatch.setenv("POPTORCH_FORCE_SHADOWS", device_copies)
    model, (x, target) = normed(), batch(8)
    reference = copy.deepcopy(model)
    optimizer = sgd(reference.parameters())
    options = poptorch.Options().deviceIterations(2)
    trainer = poptorch.trainingModel(model, options, sgd(model.parameters()))
    with pytest.raises(raised):
        trainer(x, target)
    eager_step(reference, optimizer, x[:4], target[:4])
    assert_close(model.state_dict(), reference.state_dict())
    trainer(x, target)
    for micro_batch in zip(x.chunk(2), target.chunk(2), strict=True):
        eager_step(reference, optimizer, *micro_batch)
    assert_close(model.state_dict(), reference.state_dict())


def test_devices_come_from_the_options_before_the_environment(monkeypatch):
    def run(options):
        return poptorch.inferenceModel(torch.neg, options)(torch.ones(1))

    monkeypatch.setenv("POPTORCH_DEVICES", "tpu")
    with pytest.raises(poptorch.Error, match="Unknown device 'tpu'"):
        run(poptorch.Options())
    assert run(poptorch.Options().useDevices(["cpu"])) == -1
    assert run(poptorch.Options().useIpuModel(True)) == -1
    monkeypatch.setenv("POPTORCH_IPU_MODEL", "1")
    assert run(poptorch.Options()) == -1
    with pytest.raises(poptorch.Error, match="Cannot use cuda:99"):
        run(poptorch.Options().useDevices(["cuda:99"]))


def test_large_results_are_the_callers_to_keep():
    layer = torch.nn.Linear(4, 300)
    scorer, inputs = poptorch.inferenceModel(layer), torch.randn(4, 200, 4)
    kept = [scorer(inputs[0])]
    with torch.inference_mode():
        kept.append(scorer(inputs[1]))
    layer.weight.data = layer.weight.data.clone()  # Binds again.
    kept += [scorer(inputs[2]), scorer(inputs[3])]
    torch.testing.assert_close(torch.stack(kept), layer(inputs))
    assert not kept[2].is_inference()


def test_large_inputs_are_read_where_they_lie_however_they_lie():
    def ends(x, y):
        total = x.sin() + y
        return total, total, x

    scorer, store = poptorch.inferenceModel(ends), torch.randn(3 * 200 * 200 + 1)
    before = store.clone()
    a, b, c = store[1:].view(3, 200, 200)
    for pair in [(a, b), (a, b), (b, a), (c.t(), a), (c, c), (a[:1].expand(200, 200), b), (a, b)]:
        found = scorer(*pair)
        assert_close(found, ends(*pair))
        found[2].zero_()
    assert torch.equal(store, before)


@pytest.mark.parametrize("view", [torch.Tensor.detach, torch.Tensor.t])
def test_two_trained_parameters_in_one_memory_are_refused(view):
    net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    net[1].weight.data, x = view(net[0].weight.data), torch.randn(2, 3)
    torch.testing.assert_close(poptorch.inferenceModel(net)(x), net(x))
    with pytest.raises(poptorch.Error, match="share memory"):
        poptorch.trainingModel(Loss(net))(x, x)


def test_a_message_may_have_a_word_that_looks_like_a_symbolic_size():
    def checked(x):
        torch._assert_async((x > 0).all(), "Stage s7 got a negative number")
        return x + 1

    compiled = poptorch.inferenceModel(checked, poptorch.Options().varyingDimensions(x=0))
    with pytest.raises(poptorch.Error, match="Stage s7 got"):
        compiled(-torch.ones(3))
