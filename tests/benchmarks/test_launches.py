"""The counts of launches and bytes, against figures that can be worked out by hand."""

import pytest
import torch

from benchmarks import launches
from benchmarks.launches import Launch
from benchmarks.workloads import named


def test_sizes_come_from_the_name():
    workload = named("llama:batch=2,length=4,layers=1,width=16")
    assert workload.batch()[0].shape == (2, 4)
    assert workload.model().net.net.embedding.embedding_dim == 16
    assert workload.matmul_dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["lama", "llama:depth=2", "llama:batch=two", "mlp:batch=2"])
def test_a_wrong_name_lists_the_choices(name):
    with pytest.raises(ValueError, match=r"choose from|takes whole numbers"):
        named(name)


def test_only_large_kernels_on_few_blocks_are_starved():
    assert Launch("sum", 50_000_000, blocks=8).is_starved
    assert not Launch("sum", 50_000, blocks=1).is_starved
    assert not Launch("sum", 50_000_000, blocks=1024).is_starved
    assert not Launch("Gemm", 50_000_000).is_starved


@pytest.mark.parametrize("side", ["ours", pytest.param("inductor", marks=pytest.mark.slow)])
def test_both_sides_count_a_matmul_alike(side):
    found = launches.launches_of(launches.count(side, "mlp-tiny"))
    # The gradient of a 64 x 64 weight is a matmul of two 16 x 64 operands.
    weight_gradient = 4 * (64 * 64 + 2 * 16 * 64)
    assert sum(launch.bytes == weight_gradient for launch in found) >= 2
