import copy
import datetime

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import Options
from tests.models import Custom, batch, linear, normed

NEED_AN_EXECUTABLE = [
    *("copyWeightsToHost", "copyWeightsToDevice", "copyNamedBuffersToDevice"),
    *("detachFromDevice", "attachToDevice", "compilationTime", "rng_state"),
]


@pytest.mark.parametrize("member", NEED_AN_EXECUTABLE)
def test_members_that_need_an_executable(member):
    with pytest.raises(poptorch.Error, match="not been compiled or has been destroyed"):
        getattr(poptorch.trainingModel(linear()), member)()


def test_compile_runs_no_step_and_repeating_it_only_warns(caplog, traces):
    model, data = normed(), batch()
    before = copy.deepcopy(model.state_dict())
    trainer = poptorch.trainingModel(model)
    assert "Not compiled" in trainer.summary()
    trainer.compile(*data)
    assert not caplog.text
    trainer.compile(*data)
    assert "already compiled" in caplog.text
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert trainer.compilationTime() > datetime.timedelta()
    assert "Program update" in trainer.summary()
    trainer(*data)
    assert len(traces) == 1


def test_life_cycle():
    def status():
        return scorer.isCompiled(), scorer.isAttachedToDevice()

    scorer = poptorch.inferenceModel(torch.neg)
    scorer.destroy()
    assert status() == (False, False)
    scorer.compile(torch.ones(2))
    assert status() == (True, True)
    with pytest.raises(poptorch.Error, match="already attached"):
        scorer.attachToDevice()
    with pytest.raises(poptorch.Error, match="updatableNamedBuffers"):
        scorer.copyNamedBuffersToDevice()
    scorer.detachFromDevice()
    assert status() == (True, False)
    with pytest.raises(poptorch.Error, match="Device is not attached"):
        scorer.detachFromDevice()
    scorer.attachToDevice()
    assert status() == (True, True)
    scorer.destroy()
    assert status() == (False, False)
    assert scorer(torch.ones(1)) == -1


def test_connection_types():
    x, options = torch.ones(1), poptorch.Options
    late = poptorch.inferenceModel(
        torch.neg, options().connectionType(poptorch.ConnectionType.OnDemand)
    )
    late.compile(x)
    assert not late.isAttachedToDevice()
    assert late(x) == -1
    never = poptorch.inferenceModel(
        torch.neg, options().connectionType(poptorch.ConnectionType.Never)
    )
    never.compile(x)
    assert never.isCompiled()
    with pytest.raises(AssertionError, match="offline device"):
        never(x)


def test_the_executors_options_are_a_resolved_and_frozen_copy():
    options = poptorch.Options()
    trainer = poptorch.trainingModel(linear(), options)
    assert trainer.options.output_mode == poptorch.OutputMode.Final
    assert poptorch.inferenceModel(linear(), options).options.anchor_mode == poptorch.AnchorMode.All
    assert options.defaultOutputMode()
    with pytest.raises(AttributeError, match="frozen"):
        trainer.options.Training.gradientAccumulation(2)


def test_options_are_read_at_compile_time():
    options = poptorch.Options()
    scorer = poptorch.inferenceModel(torch.sum, options)
    with pytest.warns(UserWarning, match="after the options were used"):
        options.deviceIterations(2)
    assert scorer(torch.ones(4)).tolist() == [2, 2]
    options.deviceIterations(4)
    assert scorer(torch.ones(4)).tolist() == [2, 2]


@pytest.mark.usefixtures("memory")
def test_restoring_the_random_state_replays_the_draws():
    scorer, x = poptorch.inferenceModel(nn.Dropout(), poptorch.Options().randomSeed(7)), batch()[0]
    first = scorer(x)
    state = scorer.rng_state
    assert state[0] == 7
    second = scorer(x)
    assert not torch.equal(first, second)
    scorer.rng_state = state
    scorer.detachFromDevice()
    assert torch.equal(scorer(x), second)
    scorer.rng_state = state
    assert torch.equal(scorer(x), second)
    with pytest.raises(poptorch.Error, match="two ints"):
        scorer.rng_state = [1]


def test_cycle_count():
    with pytest.raises(poptorch.Error, match="logCycleCount"):
        poptorch.inferenceModel(torch.neg).cycleCount()
    scorer = poptorch.inferenceModel(torch.neg, poptorch.Options().logCycleCount(True))
    with pytest.raises(poptorch.Error, match="at least once"):
        scorer.cycleCount()
    scorer(torch.ones(1))
    assert scorer.cycleCount() > 0


def test_is_running_on_ipu_only_during_a_trace():
    model = Custom(lambda _, x: x + poptorch.isRunningOnIpu())
    assert poptorch.inferenceModel(model)(torch.zeros(1)) == 1
    assert model(torch.zeros(1)) == 0


def test_compile_hooks_run_in_order_even_around_a_failed_trace():
    events = []
    with (
        poptorch.registerPreCompileHook(lambda: events.append("first")),
        poptorch.registerPreCompileHook(lambda: events.append("second")),
        poptorch.registerPostCompileHook(lambda: events.append("after")),
        pytest.raises(ZeroDivisionError, match="by zero"),
    ):
        poptorch.inferenceModel(lambda: 1 / 0)()
    assert not poptorch.isRunningOnIpu()
    poptorch.inferenceModel(lambda: None)()
    assert events == ["first", "second", "after"]
    with pytest.raises(RuntimeError, match="must be callable"):
        poptorch.registerPostCompileHook(3)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_does_not_matter(mode):
    model, data = linear(), batch()
    trainer = poptorch.trainingModel(model, optimizer=torch.optim.Adam(model.parameters()))
    with mode():
        first = trainer(*data)[1]
    assert trainer(*data)[1] < first


def test_small_utilities():
    assert poptorch.ipuHardwareIsAvailable(64)
    assert poptorch.ipuHardwareVersion() == 2
    assert poptorch.poptorch_core.Error is poptorch.Error
    one = torch.ones(1)
    assert poptorch.testing.allclose((one, [one]), [one, (one,)])
    assert not poptorch.testing.allclose((one, [one]), (one, [-one]))
    assert not poptorch.testing.allclose((one, one), (one,))


def test_the_constructor_takes_poptorchs_arguments():
    model, data = linear(), batch()
    executor = poptorch.PoplarExecutor(model, Options(), False, poptorch.__version__, None, model)
    assert_close(executor(*data), model(*data))


def test_compile_leaves_an_input_that_the_model_writes_and_destroy_ends_the_executable():
    scorer, x = poptorch.inferenceModel(lambda x: x.add_(1)), torch.zeros(2)
    scorer.compile(x)
    assert x.tolist() == [0, 0]
    scorer.destroy()
    with pytest.raises(poptorch.Error, match="not been compiled or has been destroyed"):
        scorer.copyWeightsToHost()


def test_a_loaded_executor_is_linked_to_no_other(tmp_path):
    model, data = linear(), batch()
    trainer, before = poptorch.trainingModel(model), copy.deepcopy(model.state_dict())
    trainer.compileAndExport(tmp_path, *data)
    assert (tmp_path / "model.poptorch").is_file()
    loaded = poptorch.load(tmp_path, edit_opts_fn=lambda options: options.logCycleCount(True))
    loaded(*data)
    assert loaded.cycleCount() > 0
    assert not torch.equal(loaded.model.net.bias, model.net.bias)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_each_micro_batch_replica_and_call_draws_afresh_and_a_seed_repeats_them():
    def masks(seed):
        options = Options().deviceIterations(2).replicationFactor(2).randomSeed(seed)
        scorer = poptorch.inferenceModel(nn.Dropout(), options)
        return torch.cat([scorer(torch.ones(4, 64)) for _ in range(2)])

    first = masks(1)
    assert torch.equal(first, masks(1))
    assert len(torch.cat([first, masks(2)]).unique(dim=0)) == 16


def test_a_removed_compile_hook_no_longer_runs():
    calls = []
    handle = poptorch.registerPostCompileHook(lambda: calls.append(None))
    poptorch.inferenceModel(torch.neg)(torch.ones(2))
    handle.remove()
    poptorch.inferenceModel(torch.neg)(torch.ones(2))
    assert len(calls) == 1
