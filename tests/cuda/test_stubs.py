"""The stubs compute, and catch the mistakes that they claim to."""

import pytest
import torch
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.compiler.backends.cuda import nvrtc
from poptorch_like.ops.ir import Builder
from tests.cuda import checks
from tests.cuda.handmade import bound, launch_of, program_of
from tests.cuda.stubs import ThreadOrder

X = torch.arange(128.0)
REVERSED = X.view(2, 64).flip(1).flatten()


def result_of(*launches):
    y = torch.zeros_like(X)
    bound(program_of(*launches), x=X, y=y)()
    return y


@pytest.mark.parametrize("order", ThreadOrder, ids=lambda order: order.name)
def test_barriers_and_shuffles_work_in_each_order(stubs, order):
    stubs.thread_order = order
    assert_close(result_of(launch_of("reverse", X)), REVERSED)
    assert_close(result_of(launch_of("warp_sum", X)), X.view(4, 32).sum(1).repeat_interleave(32))


@pytest.mark.parametrize(
    ("kernel", "hidden_by"),
    [
        ("no_barrier_after_the_first", ThreadOrder.FORWARDS),
        ("no_barrier_after_the_last", ThreadOrder.BACKWARDS),
    ],
)
def test_a_missing_barrier_reads_poison_although_one_order_hides_it(stubs, kernel, hidden_by):
    x, y = X[:64], torch.zeros(64)
    run, poisoned = bound(program_of(launch_of(kernel, x)), x=x, y=y), []
    for _ in range(3):
        run()
        poisoned.append(bool(y.isnan().any()))
    assert set(poisoned) == {True, False}
    stubs.thread_order = hidden_by
    run()
    assert not y.isnan().any()


@pytest.mark.skipif(nvrtc.version() is None, reason="NVRTC is not installed")
def test_the_real_nvrtc_works_beside_the_stubs(stubs):
    assert nvrtc.compile_source('extern "C" __global__ void idle() {}', "sm_90").cubin


def test_memory_that_nothing_wrote_is_poison(stubs):
    assert result_of(launch_of("idle", X), launch_of("affine", X)).isnan().all()
    assert result_of(launch_of("affine", X, sizes=(127,))).isnan().tolist() == [0] * 127 + [1]


MISTAKES = {
    "a read out of bounds": launch_of("affine", X, pointers=((0, 4), (1, 0))),
    "a write out of bounds, by thread 63": launch_of("affine", X, pointers=((0, 0), (1, 4))),
    "a write out of bounds": launch_of("write_input", X),
    "misaligned address": launch_of("four_at_a_time", X, pointers=((0, 4), (1, 0)), sizes=(64,)),
    "a warp operation that not all lanes": launch_of("skipped_shuffle", X),
    "a barrier that not all threads reach": launch_of("skipped_barrier", X),
    "invalid size of grid": launch_of("idle", X, blocks=0),
    "invalid size of block": launch_of("idle", X, threads=288),
    "invalid size of parameters": launch_of("idle", X, sizes=()),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_raises_and_is_kept_as_a_fault(stubs, message):
    with pytest.raises(Exception, match=f"{MISTAKES[message].kernel}: {message}"):
        result_of(MISTAKES[message])
    assert message in stubs.take_faults()


def test_a_kernel_of_the_providers_own_fails_by_name(stubs, monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", "never")
    with pytest.raises(poptorch.Error, match=r"the stubs cannot run .*OP_Neg"):
        poptorch.inferenceModel(torch.neg)(X)
    assert "OP_Neg" in stubs.take_faults()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("batch", [(), (2,)], ids=["plain", "batched"])
def test_matmuls_are_computed_also_in_a_replay(stubs, dtype, batch):
    a, b, y = (torch.zeros(*batch, *shape, dtype=dtype) for shape in [(3, 5), (4, 5), (3, 4)])
    g = Builder()
    left, right = g.input("a", dtype, a.shape), g.input("b", dtype, b.shape)
    graph = g.finish({"y": g.matmul(left, g.move_axis(right, b.ndim - 1, b.ndim - 2))})
    run = bound(checks.optimized("matmul", graph), a=a, b=b, y=y)
    for _ in range(2):
        a.normal_(), b.normal_()
        run()
        assert_close(y, a @ b.mT)
    assert stubs.replays == 1
