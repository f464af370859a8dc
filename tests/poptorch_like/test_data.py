import pytest
import torch
from torch.utils.data import BatchSampler, IterableDataset

import poptorch_like as poptorch


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(15))


@pytest.fixture
def options():
    """Six micro-batches in each call."""
    options = poptorch.Options().deviceIterations(3)
    options.Training.gradientAccumulation(2)
    return options


def rows(loader):
    return [batch.tolist() for batch in loader]


def test_batches_are_combined_and_a_short_one_is_dropped(options, caplog):
    loader = poptorch.DataLoader(options.replicationFactor(2), range(50), batch_size=2)
    assert isinstance(loader, torch.utils.data.DataLoader)
    assert (loader.combinedBatchSize, len(loader), loader.options) == (24, 2, options)
    loader.terminate()
    assert rows(loader) == [list(range(24)), list(range(24, 48))]
    assert not caplog.text


def test_a_short_last_batch_or_none_at_all_is_announced(options, caplog):
    assert rows(poptorch.DataLoader(options, range(8), drop_last=False))[-1] == [6, 7]
    assert "not divisible" in caplog.text
    assert rows(poptorch.DataLoader(options, range(8), sampler=range(5))) == []
    assert "no batches" in caplog.text


def test_batching_can_be_turned_off(options):
    loader = poptorch.DataLoader(options, range(3), batch_size=None)
    assert (loader.combinedBatchSize, list(loader)) == (None, [0, 1, 2])


def test_torchs_arguments_pass_through(options):
    (shuffled,) = poptorch.DataLoader(options, range(12), 2, shuffle=True, collate_fn=tuple)
    assert tuple(sorted(shuffled)) == tuple(range(12)) != shuffled


@pytest.mark.parametrize(("drop_last", "sizes"), [(True, [12]), (False, [12, 4])])
def test_a_batch_sampler_gives_micro_batches(options, drop_last, sizes):
    sampler = BatchSampler(range(16), 2, drop_last=False)
    loader = poptorch.DataLoader(options, range(16), batch_sampler=sampler, drop_last=drop_last)
    assert ([len(batch) for batch in loader], len(loader)) == (sizes, len(sizes))
    for clash in ({"batch_size": 2}, {"shuffle": True}):
        with pytest.raises(poptorch.Error, match="mutually exclusive"):
            poptorch.DataLoader(options, range(16), batch_sampler=sampler, **clash)


def test_workers(options, caplog):
    assert rows(poptorch.DataLoader(options, Stream())) == [list(range(6)), list(range(6, 12))]
    assert not caplog.text
    assert poptorch.DataLoader(options, Stream(), num_workers=2).persistent_workers
    assert "duplicates" in caplog.text
    loader = poptorch.DataLoader(options, range(6), num_workers=1, persistent_workers=False)
    assert (loader.persistent_workers, rows(loader)) == (False, [list(range(6))])


def test_forgetting_the_options_is_explained():
    with pytest.raises(AssertionError, match="first argument needs a value of type Options"):
        poptorch.DataLoader(range(8), 2)
