"""The CUDA engine's logic: the choice of GPUs, capture, replay and the order of work."""

import copy
import gc
import os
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
from poptorch_like.compiler.executable import Processes
from poptorch_like.ops.ir import Builder
from poptorch_like.runtime import collectives
from poptorch_like.runtime.devices import cuda, transfer
from poptorch_like.runtime.devices.device import choose_devices
from poptorch_like.runtime.devices.engine import Engine
from tests.cuda import checks
from tests.models import Custom, batch, linear, normed
from tests.oracle import assert_trains_as_eager, eager_step, sgd

provider_problem = cuda.provider_problem.__wrapped__


class Queued:
    """A CPU session whose runs are queued on a stream of the stubs, as one piece of work."""

    def __init__(self, session, submit):
        self._session, self._submit = session, submit

    def __getattr__(self, name):
        return getattr(self._session, name)

    def get_input_memory_infos(self):
        return [SimpleNamespace(name="Cuda") for _ in self.get_inputs()]

    def get_provider_graph_assignment_info(self):
        return []

    def run_with_iobinding(self, binding, options):
        self._submit(partial(self._session.run_with_iobinding, binding))


@pytest.fixture
def counting(stubs, monkeypatch):
    """The real provider runs standard ops, whose kernels are only counted."""
    monkeypatch.setenv("POPTORCH_FUSION", "never")
    stubs.skips_provider_kernels = True
    return cuda.engine(0)


@pytest.fixture
def computing(stubs, monkeypatch):
    """The CPU provider computes standard ops on the stubs' streams, so nothing has to be built."""

    def session(engine, program, nodes, *, captured):
        on_the_cpu = Engine().load(program, 1, replayed=False).session
        return Queued(on_the_cpu, partial(stubs.submit, engine.stream_handle))

    monkeypatch.setenv("POPTORCH_FUSION", "never")
    monkeypatch.setattr(cuda.CudaEngine, "device_type", "cpu")
    monkeypatch.setattr(cuda.CudaEngine, "session", session)
    monkeypatch.setattr(
        CudaBackend, "unfused_passes", lambda _, slots: checks.passes_for_the_cpu(slots, [])
    )


def test_each_program_is_captured_once_and_a_call_waits_once(counting, stubs, monkeypatch):
    monkeypatch.setattr(transfer, "_LEAST_BYTES", 1)
    options = poptorch.Options().deviceIterations(2)
    options.Training.gradientAccumulation(3)
    trainer = poptorch.trainingModel(normed(), options)
    trainer(*batch(12))
    assert (stubs.captures, stubs.captured_transfers) == (2, 0)
    assert "CUDA: update is replayed as a CUDA graph" in trainer.summary()
    stubs.reset()
    replays_before_each_send = []
    monkeypatch.setattr(counting, "send", lambda *_: replays_before_each_send.append(stubs.replays))
    trainer(*batch(12))
    assert (stubs.replays, stubs.captures, stubs.launches, stubs.waits) == (8, 0, 0, 1)
    assert replays_before_each_send[::2] == [0, 1, 2, 4, 5, 6]


def test_one_capture_serves_every_thread_and_is_freed_with_its_executor(counting, stubs):
    gc.collect()
    before, scorer = stubs.live_graphs, poptorch.inferenceModel(torch.neg)
    scorer(torch.ones(3))
    with ThreadPoolExecutor(1) as other:
        other.submit(scorer, torch.ones(3)).result()
    assert (stubs.captures, stubs.replays, stubs.live_graphs) == (1, 1, before + 1)
    scorer.destroy()
    gc.collect()
    assert stubs.live_graphs == before


def test_summary_says_why_a_program_is_not_replayed(counting, stubs, monkeypatch):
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
        loaded = cuda.engine(0).load(checks.optimized("p", graph), 1, replayed=True)
    run = loaded.bind({"x": x, "y": y})
    x *= 3
    run()
    assert y == 9


TF32 = [("l", 0, 1, 0), ("l", 1, 0, 1), ("c", 0, 1, 1), ("cl", 0, 1, 0), ("cl", 1, 1, 1)]


@pytest.mark.parametrize(("layers", "matmul", "conv", "expected"), TF32)
def test_tf32_is_used_only_where_torch_allows(counting, request, layers, matmul, conv, expected):
    before = torch.get_float32_matmul_precision()
    request.addfinalizer(partial(torch.set_float32_matmul_precision, before))
    torch.backends.cuda.matmul.allow_tf32 = bool(matmul)
    modules = {"c": nn.Conv1d(4, 4, 3, padding=1), "l": nn.Linear(4, 4)}
    scorer = poptorch.inferenceModel(nn.Sequential(*map(modules.get, layers)))
    scorer.compile(torch.ones(2, 4, 4))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=bool(conv)):
        session = counting.session(scorer._latest.programs["forward"], captured=True)
    assert session.get_provider_options()[cuda.PROVIDER]["use_tf32"] == str(expected)


def test_half_precision_convolutions_keep_the_tensor_cores(counting):
    scorer = poptorch.inferenceModel(nn.Sequential(nn.Conv1d(4, 4, 1), nn.Linear(4, 4)).half())
    scorer.compile(torch.ones(2, 4, 4).half())
    session = counting.session(scorer._latest.programs["forward"], captured=True)
    assert session.get_provider_options()[cuda.PROVIDER]["use_tf32"] == "1"


def test_a_missing_provider_is_named(counting, monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
    assert "pip install onnxruntime-gpu" in provider_problem(0)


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


@pytest.mark.parametrize(("rank", "current", "expected"), [(0, 0, 0), (1, 0, 1), (0, 1, 1)])
def test_plain_cuda_is_the_ranks_own_gpu(counting, stubs, monkeypatch, rank, current, expected):
    monkeypatch.setenv("LOCAL_RANK", str(rank))
    gc.collect()  # Freeing an earlier test's session would use its GPU.
    with cuda.torch.cuda.device(current):
        stubs.reset()
        stubs.skips_provider_kernels = True
        poptorch.inferenceModel(torch.neg, poptorch.Options().useDevices(["cuda"]))(torch.ones(1))
        assert (stubs.devices_used, cuda.torch.cuda.current_device()) == (1 << expected, current)


@pytest.mark.parametrize(("probed", "current"), [(1, 0), (0, 1)])
def test_the_probe_touches_one_gpu_and_keeps_the_current_one(stubs, probed, current):
    gc.collect()  # Freeing an earlier test's session would use its GPU.
    with cuda.torch.cuda.device(current):
        stubs.reset()
        stubs.skips_provider_kernels = True
        provider_problem(probed)
        assert (stubs.devices_used, cuda.torch.cuda.current_device()) == (1 << probed, current)


def test_an_executor_on_another_gpu_never_changes_the_current_one(counting):
    scorer = poptorch.inferenceModel(torch.neg, poptorch.Options().useDevices(["cuda:1"]))
    with cuda.torch.cuda.device(0):
        scorer(torch.ones(1))
        assert cuda.torch.cuda.current_device() == 0
        del scorer
        gc.collect()
        assert cuda.torch.cuda.current_device() == 0


def test_the_probe_finds_a_gpu_for_which_the_provider_has_no_kernels(stubs):
    assert "has no kernels for the Stub GPU (sm_90)" in provider_problem(0)
    assert "OP_Neg" in stubs.take_faults()


def test_the_provider_does_not_sum_with_atomics(stubs, monkeypatch):
    """Its quick kernel for sums over rows does. The stubs name the kernel that is launched."""
    monkeypatch.setenv("POPTORCH_FUSION", "never")
    with pytest.raises(poptorch.Error, match="the stubs cannot run"):
        poptorch.inferenceModel(lambda x: x.sum(0))(torch.ones(512, 8))
    assert "reduce_matrix_rows" not in stubs.take_faults()


def test_a_lost_peer_raises_in_time_although_nccl_does_not_block(stubs, monkeypatch):
    class Lost:
        """As NCCL's work does, it waits on the host only if it is given a limit."""

        def is_completed(self):
            return False

        def wait(self, timeout=None):
            if timeout:
                raise RuntimeError(f"timed out after {timeout.seconds} s")

    def start(backend, **_):
        started.append((backend, os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"]))

    started = []
    for name in ("MASTER_ADDR", "MASTER_PORT", "RANK", "TORCH_NCCL_ASYNC_ERROR_HANDLING"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.distributed, "init_process_group", start)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: bool(started))
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(collectives, "_world", lambda: SimpleNamespace(allreduce=lambda *_: Lost()))
    peers = collectives.Peers(Processes(2, 7, True, 0), choose_devices(["cuda"])[0], 1)
    with pytest.raises(poptorch.Error, match="gave no answer in 7 s: timed out after 7 s"):
        peers.join({"weight": torch.ones(1)})
    assert (started, os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"]) == ([("nccl", "2")], "1")


def test_choosing_the_cpu_beside_a_gpu_warns(monkeypatch):
    monkeypatch.delenv("POPTORCH_DEVICES", raising=False)
    monkeypatch.setattr(cuda, "has_gpu", lambda: True)
    monkeypatch.setattr(cuda, "problem", lambda: "of the driver")
    with pytest.warns(UserWarning, match="although there is a GPU: of the driver"):
        assert poptorch.inferenceModel(torch.neg)(torch.ones(1)) == -1


@pytest.mark.parametrize("fails", [False, True], ids=["captured", "capture-fails"])
def test_capture_does_not_advance_the_state(computing, stubs, fails):
    stubs.refused_captures = 100 * fails
    trainer = assert_trains_as_eager(normed(), [batch() for _ in range(3)], torch.optim.Adam)
    assert ("capture failed with CUDA error 901" in trainer.summary()) == fails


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


def test_another_thread_and_moved_weights_follow_eager(computing):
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
