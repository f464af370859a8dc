"""The CUDA engine's logic: on the real provider over the mock, and on a fake that computes."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import onnxruntime as ort
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.compiler.backends.cuda.backend import CudaBackend
from poptorch_like.ops.ir import Builder
from poptorch_like.runtime.devices import cuda, transfer
from poptorch_like.runtime.devices.engine import Engine
from tests.cuda import checks
from tests.models import Custom, batch, linear, normed
from tests.oracle import assert_trains_as_eager, eager_step, sgd


class Capturing:
    """A CPU session with the habits of a captured one.

    A thread's first run of a graph executes three times, and later ones ignore their binding.
    """

    def __init__(self, session, fails):
        self._session, self._fails, self._graphs = session, fails, threading.local()

    def __getattr__(self, name):
        return getattr(self._session, name)

    def get_input_memory_infos(self):
        return [SimpleNamespace(name="Cuda") for _ in self.get_inputs()]

    def get_provider_graph_assignment_info(self):
        return []

    def run_with_iobinding(self, binding, options=None):
        if options is not None:
            graph = options.get_run_config_entry("gpu_graph_id")
            for _ in range(0 if hasattr(self._graphs, graph) else 2):
                self._session.run_with_iobinding(binding)
            if self._fails:
                raise RuntimeError("operation not permitted when stream is capturing")
            binding = vars(self._graphs).setdefault(graph, binding)
        self._session.run_with_iobinding(binding)


class ComputingEngine(checks.HostEngine):
    device_type, fails = "cpu", False

    def session(self, program, *, captured):
        return Capturing(Engine().load(program, 1, replayed=False).session, self.fails)


def installed(engine, monkeypatch):
    monkeypatch.setenv("POPTORCH_DEVICES", "cuda")
    monkeypatch.setenv("POPTORCH_FORCE_SHADOWS", "1")
    monkeypatch.setattr(cuda, "problem", lambda: None)
    monkeypatch.setattr(cuda, "engine", lambda ordinal: engine)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    return engine


@pytest.fixture
def mocked(stubs, monkeypatch):
    return installed(checks.HostEngine(), monkeypatch)


@pytest.fixture
def computing(monkeypatch):
    monkeypatch.setattr(
        CudaBackend, "unfused_passes", lambda _, slots: checks.passes_for_the_cpu(slots, [])
    )
    return installed(ComputingEngine(), monkeypatch)


def test_each_program_is_captured_once_and_a_call_waits_once(mocked, stubs, monkeypatch):
    monkeypatch.setattr(transfer, "_LEAST_BYTES", 1)
    options = poptorch.Options().deviceIterations(2)
    options.Training.gradientAccumulation(3)
    trainer = poptorch.trainingModel(normed(), options)
    trainer(*batch(12))
    assert (stubs.captures, stubs.captured_transfers, stubs.captured_waits) == (2, 0, 0)
    assert "CUDA: update is replayed as a CUDA graph" in trainer.summary()
    stubs.reset(mocked.stream_handle)
    replays_before_each_send = []
    monkeypatch.setattr(mocked, "send", lambda *_: replays_before_each_send.append(stubs.replays))
    mocked.events.clear()
    trainer(*batch(12))
    assert (stubs.replays, stubs.captures, stubs.launches, stubs.waits) == (8, 0, 0, 0)
    assert (stubs.foreign_launches, mocked.events) == (0, ["wait"])
    assert replays_before_each_send[::2] == [0, 1, 2, 4, 5, 6]


def test_the_provider_has_the_habits_that_the_fake_copies(mocked, stubs):
    def executions():
        """The program is one kernel, and its capture counts as a launch."""
        stubs.reset()
        scorer(torch.ones(3))
        return stubs.launches - stubs.captures + stubs.replays

    scorer = poptorch.inferenceModel(torch.neg)
    assert [executions(), executions()] == [3 + 1, 1]
    with ThreadPoolExecutor(1) as other:
        assert [other.submit(executions).result() for _ in range(2)] == [3 + 1, 1]
    assert executions() == 1


def test_summary_says_why_a_program_is_not_replayed(mocked, stubs, monkeypatch):
    monkeypatch.setenv("POPTORCH_CUDA_GRAPHS", "0")
    scorer = poptorch.inferenceModel(torch.neg)
    scorer(torch.ones(3))
    assert (stubs.launches, stubs.captures) == (1, 0)
    assert "not replayed as a CUDA graph: POPTORCH_CUDA_GRAPHS is 0" in scorer.summary()


def test_an_input_that_the_cpu_reads_is_copied_on_every_run(stubs, monkeypatch):
    monkeypatch.setenv("POPTORCH_ALLOW_CPU_FALLBACK", "1")
    g, x, y = Builder(), torch.eye(2), torch.zeros(())
    graph = g.finish({"y": g.op("Det", [g.input("x", torch.float32, (2, 2))], ())})
    with pytest.warns(UserWarning, match="Det"):
        loaded = checks.HostEngine().load(checks.optimized("p", graph), 1, replayed=True)
    run = loaded.bind({"x": x, "y": y})
    x *= 3
    run()
    assert y == 9


TF32 = [("l", 0, 1, 0), ("l", 1, 0, 1), ("c", 0, 1, 1), ("cl", 0, 1, 0), ("cl", 1, 1, 1)]


@pytest.mark.parametrize(("layers", "matmul", "conv", "expected"), TF32)
def test_tf32_is_used_only_where_torch_allows(mocked, request, layers, matmul, conv, expected):
    before = torch.get_float32_matmul_precision()
    request.addfinalizer(partial(torch.set_float32_matmul_precision, before))
    torch.backends.cuda.matmul.allow_tf32 = bool(matmul)
    modules = {"c": nn.Conv1d(4, 4, 3, padding=1), "l": nn.Linear(4, 4)}
    scorer = poptorch.inferenceModel(nn.Sequential(*map(modules.get, layers)))
    scorer.compile(torch.ones(2, 4, 4))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=bool(conv)):
        session = mocked.session(scorer._latest.programs["forward"], captured=True)
    assert session.get_provider_options()[cuda.PROVIDER]["use_tf32"] == str(expected)


def test_a_missing_cudnn_or_provider_is_named(stubs, monkeypatch):
    assert "pip install nvidia-cudnn" in cuda.provider_problem()
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
    assert "pip install onnxruntime-gpu" in cuda.provider_problem()


@pytest.mark.parametrize(
    ("rank", "processes", "expected"),
    [(None, None, [0, 1, 2, 3]), (1, 2, [2, 3]), (2, 3, [2]), (5, 8, [1]), (3, None, [3])],
)
def test_each_process_takes_its_share_of_four_gpus(monkeypatch, rank, processes, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    for name, value in (("LOCAL_RANK", rank), ("LOCAL_WORLD_SIZE", processes)):
        monkeypatch.delenv(name, raising=False)
        if value is not None:
            monkeypatch.setenv(name, str(value))
    assert list(cuda.own_ordinals()) == expected


def test_choosing_the_cpu_beside_a_gpu_warns(monkeypatch):
    monkeypatch.delenv("POPTORCH_DEVICES", raising=False)
    monkeypatch.setattr(cuda, "has_gpu", lambda: True)
    monkeypatch.setattr(cuda, "problem", lambda: "of the driver")
    with pytest.warns(UserWarning, match="although there is a GPU: of the driver"):
        assert poptorch.inferenceModel(torch.neg)(torch.ones(1)) == -1


@pytest.mark.parametrize("fails", [False, True], ids=["captured", "capture-fails"])
def test_capture_does_not_advance_the_state(computing, fails):
    computing.fails = fails
    trainer = assert_trains_as_eager(normed(), [batch() for _ in range(3)], torch.optim.Adam)
    assert ("capture failed with operation not permitted" in trainer.summary()) == fails


@pytest.mark.parametrize("devices", [["cuda"], ["cuda:0", "cuda:1"]], ids=["one", "two"])
@pytest.mark.parametrize("least_bytes", [1, 100])
def test_micro_batches_and_replicas_give_the_cpus_results(
    computing, monkeypatch, least_bytes, devices
):
    def train(devices):
        torch.manual_seed(0)
        model = normed()
        model.net.append(nn.Dropout())
        options = poptorch.Options().useDevices(devices).deviceIterations(2).replicationFactor(2)
        options.outputMode(poptorch.OutputMode.All).Training.gradientAccumulation(2)
        trainer = poptorch.trainingModel(model, options, sgd(model.parameters()))
        return [trainer(*batch(24)) for _ in range(2)], model.state_dict(), trainer.rng_state

    monkeypatch.setattr(transfer, "_LEAST_BYTES", least_bytes)
    assert_close(train(devices), train(["cpu"]))


def test_input_groups_sums_and_written_inputs_give_the_cpus_results(computing):
    def run(device):
        options = poptorch.Options().useDevices([device]).deviceIterations(3).replicationFactor(2)
        grouped = options.clone().inputReplicaGrouping(2, poptorch.CommGroupType.Consecutive)
        summed, x = options.outputMode(poptorch.OutputMode.Sum), torch.arange(12.0).view(2, 6).t()
        results = poptorch.inferenceModel(torch.neg, grouped)(x)
        return results, poptorch.inferenceModel(lambda x: x.add_(1) * 2, summed)(x), x

    assert_close(run("cuda"), run("cpu"))


def test_another_thread_and_moved_weights_capture_afresh(computing):
    def step():
        data = batch()
        assert_close(trainer(*data), eager_step(reference, optimizer, *data))

    model = linear()
    reference = copy.deepcopy(model)
    optimizer = sgd(reference.parameters())
    trainer = poptorch.trainingModel(model, optimizer=sgd(model.parameters()))
    step()
    with ThreadPoolExecutor(1) as other:
        other.submit(step).result()
    model.double().float()
    step()
    assert_close(model.state_dict(), reference.state_dict())


def test_a_fault_is_raised_once_and_the_model_stands(computing):
    model = Custom(lambda self, x, labels: nn.functional.cross_entropy(self.fc(x), labels))
    before, trainer = copy.deepcopy(model), poptorch.trainingModel(model)
    x, labels = torch.randn(2, 4), torch.tensor([0, 1])
    with pytest.raises(IndexError):
        trainer(x, labels + 2)
    assert_close(trainer(x, labels), before(x, labels))
