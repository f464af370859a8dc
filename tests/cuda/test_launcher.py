"""The custom op launches kernels on the engine's stream, also inside a CUDA graph."""

import gc
import signal
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_void_p

import pytest
import torch
from torch.testing import assert_close

from poptorch_like.compiler.executable import NEXT, LibraryCall
from poptorch_like.ops.ir import TensorType
from poptorch_like.runtime.devices import cuda
from poptorch_like.runtime.devices.cudnn import plans
from tests.cuda.handmade import bound, launch_of, program_of

X = torch.arange(100.0)
AFFINE = launch_of("affine", X)
STATE = NEXT + "x"
both_ways = pytest.mark.parametrize("replayed", [True, False], ids=["replayed", "launched"])


@pytest.fixture
def calling(monkeypatch):
    """Makes a library call that runs a Python function, and leaves its output unwritten."""

    def call(function):
        monkeypatch.setattr(plans.Cudnn, "launcher", lambda *_: lambda *_: function())
        return LibraryCall("Test", (TensorType.of(X),), (TensorType.of(X),), {})

    return call


@both_ways
def test_each_run_updates_state_in_place_once(stubs, replayed):
    x = X.clone()
    run = bound(program_of(AFFINE, AFFINE, output=STATE), replayed, x=x, **{STATE: x})
    for _ in range(3):
        expected = 4 * x + 3
        run()
        assert_close(x, expected)
    assert (stubs.replays, stubs.generated_launches) == ((2, 4) if replayed else (0, 6))


@both_ways
def test_tensors_that_are_not_aligned_pass_through_buffers(stubs, replayed):
    x, y = torch.zeros(101)[1:], torch.zeros(103)[3:]
    run = bound(program_of(launch_of("four_at_a_time", X)), replayed, x=x, y=y)
    for _ in range(2):
        x.normal_()
        run()
        assert_close(y, x)


def test_an_exception_in_a_launch_stops_the_run_with_its_text(stubs, calling):
    y = torch.zeros(100)
    with pytest.raises(RuntimeError, match="ZeroDivisionError: division by zero"):
        bound(program_of(calling(lambda: 1 / 0), AFFINE), x=X, y=y)()
    assert not y.any()


@both_ways
def test_an_interrupt_waits_for_the_end_of_the_program(stubs, calling, replayed):
    interrupt = calling(lambda: signal.raise_signal(signal.SIGINT))
    run = bound(program_of(AFFINE, interrupt, AFFINE), replayed, x=X, y=torch.zeros(100))
    with pytest.raises(KeyboardInterrupt):
        run()
    assert stubs.generated_launches == (4 if replayed else 2)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_another_thread_may_pin_memory_during_a_capture(stubs, calling):
    def pin():
        memory = c_void_p()
        statuses.append(stubs.driver.cudaHostAlloc(byref(memory), c_size_t(64)))
        stubs.driver.cudaFreeHost(memory)

    statuses = []
    with ThreadPoolExecutor(1) as loader:
        program = program_of(calling(lambda: loader.submit(pin).result()))
        run = bound(program, x=X, y=torch.zeros(100))
        run()
        run()
    assert (statuses, stubs.replays) == ([0, 0], 1)


def test_no_garbage_is_collected_during_a_capture(stubs, calling):
    enabled = []
    bound(program_of(calling(lambda: enabled.append(gc.isenabled()))), x=X, y=torch.zeros(100))()
    assert [*enabled, gc.isenabled()] == [True, False, True]


def test_a_capture_that_fails_by_chance_is_tried_again(stubs):
    stubs.refused_captures, y = 1, torch.zeros(100)
    run = bound(program_of(AFFINE), x=X, y=y)
    run()
    assert "capture failed" in run.loaded.note
    run()
    y.zero_()
    run()
    assert (run.loaded.note, stubs.replays) == ("replayed as a CUDA graph", 1)
    assert_close(y, 2 * X + 1)


def test_a_program_that_ran_out_of_memory_is_captured_once_there_is_some(stubs):
    gc.collect()
    x = torch.randn(cuda.engine(0).pool.capacity // 4 + 1)  # What the pool holds does not suffice.
    y, affine = torch.zeros_like(x), launch_of("affine", x)
    stubs.refused_allocations = True
    run = bound(program_of(affine, affine), x=x, y=y)
    with pytest.raises(RuntimeError, match=r"allocate|out of memory"):
        run()
    stubs.refused_allocations = False
    run()
    run()
    assert (run.loaded.note, stubs.replays) == ("replayed as a CUDA graph", 1)
    assert_close(y, 4 * x + 3)


def test_device_code_is_shared_and_unloaded_with_its_last_program(stubs):
    gc.collect()
    before = stubs.loaded_libraries
    runs = [bound(program_of(AFFINE), x=X, y=torch.zeros(100)) for _ in range(2)]
    assert stubs.loaded_libraries == before + 1
    runs.clear()
    gc.collect()
    assert stubs.loaded_libraries == before


def test_a_program_that_cannot_be_captured_keeps_running_without(stubs, calling):
    def wait():
        if stubs.driver.cudaDeviceSynchronize():
            raise RuntimeError("cannot wait during a capture")

    run = bound(program_of(AFFINE, calling(wait)), x=X, y=torch.zeros(100))
    for _ in range(5):
        run()
    assert "cannot wait during a capture" in run.loaded.note
    assert (stubs.captures, stubs.replays, stubs.generated_launches) == (3, 0, 5 + 3)
