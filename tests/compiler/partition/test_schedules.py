"""The order of the stages' work, the memory that it takes, and how it stops."""

import copy
import os
import signal
import threading
import time

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch_like as poptorch
from poptorch_like import Liveness
from poptorch_like.compiler.executable import HOST
from poptorch_like.runtime import binding
from poptorch_like.runtime.workers import queues_of
from tests.oracle import Loss


def staged(count, accumulation, strategy=None, iterations=1, clip=None):
    """A trainer with a layer in each stage, and a batch for it."""
    net = nn.Sequential(*(nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(count)))
    for i, layer in enumerate(net):
        poptorch.BeginBlock(layer, str(i), ipu_id=i)
    options = poptorch.Options().useDevices([f"cpu:{i}" for i in range(count)])
    options.setExecutionStrategy(strategy or poptorch.PipelinedExecution())
    options.deviceIterations(iterations).Training.gradientAccumulation(accumulation)
    optimizer = poptorch.optim.Adam(net.parameters(), **({"max_grad_norm": clip} if clip else {}))
    trainer = poptorch.trainingModel(Loss(net), options, optimizer)
    batch = torch.randn(2, 2 * accumulation * iterations, 5)
    trainer.compile(*batch)
    return trainer, batch


def executable_of(executor):
    return executor._latest.executable


def ticks(executor):
    """The call's length if a forward or a backward pass takes one tick, and an update none."""
    ends, free = [], {}
    for task in executable_of(executor).schedule:
        length = {"forward": 1, "backward": 1, "both": 2}.get(task.program.split("/")[-1], 0)
        ends.append(max([free.get(task.device, 0), *(ends[i] for i in task.after)]) + length)
        free[task.device] = ends[-1]
    return max(ends)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_pipeline_idles_only_to_fill_and_drain(count):
    assert ticks(staged(count, 16)[0]) == 2 * (16 + count - 1)
    sharded, _ = staged(count, 16, poptorch.ShardedExecution(), clip=1.0)
    assert ticks(sharded) == 2 * 16 * count
    assert len(queues_of(executable_of(sharded).schedule)) == 1


def test_inference_flows_across_device_iterations():
    trainer, batch = staged(3, 8)
    options = poptorch.Options().useDevices(["cpu:0", "cpu:1", "cpu:2"]).deviceIterations(8)
    executor = poptorch.inferenceModel(trainer.model.net, options)
    executor.compile(batch[0])
    assert ticks(executor) == 8 + 2


def test_the_stages_of_a_parallel_phase_run_at_once():
    def model(x):
        for phase in "ab":
            halves = []
            for i in range(2):
                with poptorch.Block(f"{phase}{i}"):
                    halves.append(torch.cat(x).sin() + i)
            x = halves
        return x

    phases = ([poptorch.Stage(f"{phase}{i}") for i in range(2)] for phase in "ab")
    strategy = poptorch.ParallelPhasedExecution(*phases)
    strategy.phase(0).ipus(0, 2)
    strategy.phase(1).ipus(1, 3)
    options = poptorch.Options().useDevices([f"cpu:{i}" for i in range(4)])
    executor = poptorch.inferenceModel(model, options.setExecutionStrategy(strategy))
    x = [torch.randn(2), torch.randn(3)]
    assert_close(executor(x), model(x))
    assert ticks(executor) == 2


def test_activation_memory_does_not_grow_with_accumulation():
    def waiting(accumulation):
        slots = executable_of(staged(3, accumulation)[0]).slots.items()
        return sum(slot.rows * slot.type.nbytes for k, slot in slots if "activation" in k)

    assert 0 < waiting(5) == waiting(40)


def test_each_stage_steps_its_own_weights_and_shares_only_scalars():
    executable = executable_of(staged(2, 3, clip=0.1)[0])
    for stage in "01":
        written = executable.programs[f"stage{stage}/update"].outputs
        assert {port.split(".")[1] for port in written} == {stage}
        assert f"next/weight/net.{stage}.0.weight" in written
    shared = [slot for name, slot in executable.slots.items() if name.startswith("update/")]
    assert {slot.type.shape for slot in shared} == {()}


@pytest.mark.parametrize("liveness", [Liveness.AlwaysLive, Liveness.OffChipAfterFwd])
def test_only_the_running_phases_weights_are_on_the_device(monkeypatch, liveness):
    def room_for(tensor, device):
        room = real(tensor, device)
        if tensor.data_ptr() in layers:
            present[room] = layers[tensor.data_ptr()]
            seen.append(set(present.values()))
        return room

    monkeypatch.setenv("POPTORCH_FORCE_SHADOWS", "1")
    real, seen, present = binding._empty_like, [], torch.utils.weak.WeakIdKeyDictionary()
    strategy = poptorch.SerialPhasedExecution("0", "1", "2").setTensorsLiveness(liveness)
    for block in "012":
        strategy.stage(block).ipu(0)
    trainer, batch = staged(3, 2, strategy)
    layers = {p.data_ptr(): name.split(".")[1] for name, p in trainer.named_parameters()}
    monkeypatch.setattr(binding, "_empty_like", room_for)
    trainer(*batch)
    assert set(map(frozenset, seen)) == set(map(frozenset, "012"))
    assert not present
    assert not any(
        name.startswith("weight/") for name in trainer._latest.runner._state.device_buffers
    )
    homes = {s.device for k, s in executable_of(trainer).slots.items() if "activation" in k}
    assert (HOST in homes) == (liveness != Liveness.AlwaysLive)


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.1)  # The caller takes note while this task is still running.


def fail():
    raise RuntimeError("broken")


@pytest.mark.parametrize(
    ("program", "event", "raised", "updates"),
    [
        ("stage1/both", fail, poptorch.Error, 1),
        ("stage0/backward", fail, poptorch.Error, 1),
        ("stage1/both", interrupt, KeyboardInterrupt, 1),
        ("stage0/update", interrupt, KeyboardInterrupt, 2),
    ],
)
def test_a_stop_in_one_stage_ends_all_at_a_whole_update(program, event, raised, updates):
    trainer, batch = staged(2, 3, iterations=3)
    plain = copy.deepcopy(trainer.model)
    options = poptorch.Options().deviceIterations(updates)
    options.Training.gradientAccumulation(3)
    reference = poptorch.trainingModel(plain, options, poptorch.optim.Adam(plain.parameters()))
    reference(*batch[:, : 6 * updates])
    runs, threads = trainer._latest.runner._runs, threading.enumerate()
    slot_refs = [i for i, t in enumerate(executable_of(trainer).schedule) if t.program == program]
    index = slot_refs[len(slot_refs) // 3]  # The second step's first.
    real = runs[index]
    runs[index] = lambda: (event(), real())
    with pytest.raises(raised):
        trainer(*batch)
    assert threading.enumerate() == threads
    assert_close(trainer.state_dict(), plain.state_dict())
    runs[index] = real
    assert trainer(*batch)[1].isfinite()


class Deep(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style = style
        self.groups = nn.ModuleList(
            nn.Sequential(
                *(m for _ in range(4) for m in (nn.Linear(8, 8), nn.GELU())), nn.Dropout()
            )
            for _ in range(6)
        )

    def forward(self, x):
        for i, group in enumerate(self.groups):
            if self.style in (True, False):
                x = checkpoint(group, x, use_reentrant=self.style and i > 0)
            else:
                x = poptorch.recomputationCheckpoint(group(x)) if self.style else group(x)
        return x


@pytest.mark.parametrize("fusion", ["never", "always"])
def test_checkpoints_halve_the_peak_and_draw_the_same(monkeypatch, fusion):
    def trained(style):
        torch.manual_seed(0)
        model = Loss(Deep(style))
        trainer = poptorch.trainingModel(model, poptorch.Options().randomSeed(1))
        trainer(*torch.randn(2, 4096, 8))
        return model.state_dict(), trainer._latest.programs["gradient"].activation_bytes

    monkeypatch.setenv("POPTORCH_FUSION", fusion)
    expected, whole = trained(None)
    for style in ("poptorch", False, True):
        weights, peak = trained(style)
        assert_close(weights, expected)
        assert peak <= whole / 2, style


def test_a_checkpoint_returns_what_it_is_given():
    a, b = torch.ones(1), torch.ones(2)
    assert poptorch.recomputationCheckpoint(a) is a
    assert poptorch.recomputationCheckpoint(a, b) == (a, b)
    assert poptorch.recomputationCheckpoint([a, b]) == [a, b]
    with pytest.raises(ValueError, match="got int"):
        poptorch.recomputationCheckpoint(a, 1)
