import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import BatchSampler, IterableDataset, Subset, TensorDataset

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
    assert not poptorch.DataLoader(options, Stream(), num_workers=2).persistent_workers
    assert "duplicates" in caplog.text
    loader = poptorch.DataLoader(options, range(6), num_workers=1, persistent_workers=True)
    assert (loader.persistent_workers, rows(loader)) == (True, [list(range(6))])


def test_forgetting_the_options_is_explained():
    with pytest.raises(AssertionError, match="first argument needs a value of type Options"):
        poptorch.DataLoader(range(8), 2)


def test_tensors_are_fetched_by_index_and_equal_torchs_batches(options, monkeypatch):
    columns = (
        torch.randn(4, 40, 3).transpose(0, 1),
        torch.arange(40),
        torch.randn(40).bfloat16(),
        torch.randn(40, 2, requires_grad=True),
    )
    dataset = Subset(Subset(TensorDataset(*columns), torch.randperm(40)), range(5, 38))

    def epochs(loader):
        torch.manual_seed(1)
        return [*loader, *loader]

    expected = epochs(torch.utils.data.DataLoader(dataset, 12, shuffle=True))
    monkeypatch.setattr(TensorDataset, "__getitem__", None)
    batches = epochs(poptorch.DataLoader(options, dataset, 2, shuffle=True, drop_last=False))
    torch.testing.assert_close(batches, expected, rtol=0, atol=0)
    assert all(type(batch) is list and batch[0].is_contiguous() for batch in batches)


def test_a_subclass_of_tensor_dataset_fetches_its_own_way(options):
    class Negated(TensorDataset):
        def __getitem__(self, index):
            return -self.tensors[0][index]

    assert rows(poptorch.DataLoader(options, Negated(torch.ones(6)))) == [[-1] * 6]


def shares(count, seed=None, **arguments):
    """The loaders of three processes."""
    for process in range(3):
        options = poptorch.Options() if seed is None else poptorch.Options().randomSeed(seed)
        options.Distributed.configureProcessId(process, 3)
        yield poptorch.DataLoader(options, range(count), **{"batch_size": 2} | arguments)


def samples(loader):
    return torch.cat(list(loader)).tolist()


def test_processes_get_contiguous_shares():
    assert list(map(samples, shares(11))) == [[0, 1], [2, 3], [4, 5]]
    kept = list(map(samples, shares(11, drop_last=False)))
    assert kept == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10]]
    assert [len(each) for each in shares(11, auto_distributed_partitioning=False)] == [5] * 3


@pytest.mark.parametrize("mode", poptorch.DataLoaderMode)
def test_shuffled_shares_are_disjoint_and_change(mode):
    loaders = list(shares(32, seed=1, shuffle=True, mode=mode))
    first, second = ([i for each in loaders for i in samples(each)] for _ in range(2))
    assert len(set(first)) == len(set(second)) == len(first) == 30
    assert first != second


def test_what_cannot_be_partitioned_is_refused():
    for arguments in ({"shuffle": True}, {"batch_size": None}, {"sampler": [0]}):
        with pytest.raises(AssertionError, match="auto_distributed_partitioning"):
            next(shares(9, **arguments))
    with pytest.raises(poptorch.Error, match="auto_distributed_partitioning"):
        next(shares(9, batch_size=1, batch_sampler=[[0]]))


def test_shuffled_shares_shift_on_alternate_epochs_and_streams_are_refused():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(4))

    options = poptorch.Options().randomSeed(5)
    group = options.Distributed.configureProcessId(1, 2)
    assert (group.distributed_process_id, group.num_distributed_processes) == (1, 2)
    loader = poptorch.DataLoader(options, range(11), 4, shuffle=True)
    generator = torch.Generator().manual_seed(5)
    for start in (4, 7, 4):
        assert_close(list(loader), [torch.randperm(11, generator=generator)[start : start + 4]])
    with pytest.raises(AssertionError, match="auto_distributed_partitioning"):
        poptorch.DataLoader(options, Stream())


@pytest.mark.filterwarnings("ignore:This DataLoader")
def test_several_workers_on_a_stream_are_warned_of_unless_they_are_set_up(caplog):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(4))

    poptorch.DataLoader(poptorch.Options(), Stream(), num_workers=2, worker_init_fn=abs)
    assert not caplog.text
    poptorch.DataLoader(poptorch.Options(), Stream(), num_workers=2)
    assert "duplicates" in caplog.text
