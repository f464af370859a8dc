import gc
import pickle
import threading

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DistributedSampler, IterableDataset, get_worker_info

import poptorch_like as poptorch
from poptorch_like import AsynchronousDataAccessor, DataLoaderMode
from poptorch_like.compiler.capture.tracer.rng_lock import no_fetching

ASYNC, REBATCHED = DataLoaderMode.Async, DataLoaderMode.AsyncRebatched
pytestmark = pytest.mark.filterwarnings("ignore:This (process|DataLoader)")


class Split(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return ({"x": i} for i in range(worker.id, 14, worker.num_workers))


class Counted:
    """Five batches in one tensor. `fetched` is released for each."""

    def __init__(self, failing=None):
        self.fetched, self.failing = threading.Semaphore(0), failing

    def __iter__(self):
        reused = torch.zeros(2)
        for i in range(5):
            if i == self.failing:
                raise KeyError("bad sample")
            self.fetched.release()
            yield reused.fill_(i), torch.tensor([i, i])

    def fetches_exactly(self, count):
        done = all(self.fetched.acquire(timeout=30) for _ in range(count))
        return done and not self.fetched.acquire(timeout=0.05)


def loader_of(dataset, **arguments):
    return poptorch.DataLoader(poptorch.Options().deviceIterations(2), dataset, 2, **arguments)


def rows(loader):
    return [batch.tolist() for batch in loader]


def firsts(accessor):
    return [int(x[0]) for x, _ in accessor]


@pytest.mark.parametrize("drop_last", [True, False])
@pytest.mark.parametrize(
    "arguments",
    [
        {"mode": ASYNC},
        {"mode": ASYNC, "num_workers": 1},
        {"mode": ASYNC, "async_options": {"load_indefinitely": False, "buffer_size": 1}},
        {"mode": REBATCHED},
        {"mode": REBATCHED, "rebatched_worker_size": 3},
    ],
    ids=str,
)
def test_every_mode_gives_the_batches_of_sync(arguments, drop_last):
    expected = rows(loader_of(range(22), drop_last=drop_last))
    loader = loader_of(range(22), drop_last=drop_last, **arguments)
    assert (len(loader), loader.combinedBatchSize) == (len(expected), 4)
    assert rows(loader) == rows(loader) == expected
    for taken in (0, 1, len(expected)):
        list(zip(range(taken), loader, strict=False))
        assert rows(loader) == expected
    loader.terminate()
    loader.terminate()
    assert rows(loader) == expected


@pytest.mark.parametrize(
    ("mode", "drop_last", "sizes"),
    [(ASYNC, True, [4, 4]), (ASYNC, False, [4, 4, 4, 2]), (REBATCHED, True, [4, 4, 4])],
)
def test_rebatching_joins_the_workers_remainders(mode, drop_last, sizes):
    batches = [b["x"] for b in loader_of(Split(), num_workers=2, mode=mode, drop_last=drop_last)]
    assert list(map(len, batches)) == sizes
    assert len(torch.cat(batches).unique()) == sum(sizes)


def test_any_iterable_can_be_rebatched():
    accessor = AsynchronousDataAccessor(list(torch.arange(12).view(3, 4)), rebatched_size=5)
    assert (len(accessor), rows(accessor)) == (2, [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]])
    accessor = AsynchronousDataAccessor(loader_of(range(7), drop_last=False), rebatched_size=5)
    assert (len(accessor), rows(accessor)) == (2, [[0, 1, 2, 3, 4], [5, 6]])
    with pytest.raises(poptorch.Error, match="Only batches of tensors"):
        list(loader_of([(1, "name")] * 8, mode=REBATCHED, rebatched_worker_size=2))


def test_batches_are_lists_that_stay_as_they_were():
    batches = list(AsynchronousDataAccessor(Counted()))
    assert (type(batches[0]), firsts(batches)) == (list, [0, 1, 2, 3, 4])


def test_loading_runs_ahead_by_the_buffer_and_only_within_an_epoch():
    source = Counted()
    accessor = AsynchronousDataAccessor(source, early_preload=True)
    assert source.fetches_exactly(0)
    batches = iter(accessor)
    assert source.fetches_exactly(3)
    next(accessor)
    assert source.fetches_exactly(1)
    assert firsts(batches) == [1, 2, 3, 4]
    assert source.fetches_exactly(1)


class Growing(torch.utils.data.Dataset):
    """Empty at first. Its length and its samples both follow `stage`."""

    stage = 0

    def __len__(self):
        return 8 * self.stage

    def __getitem__(self, index):
        return 100 * self.stage + index


MODES = {
    "sync": {},
    "async": {"mode": ASYNC},
    "preloading": {"mode": ASYNC, "async_options": {"early_preload": True}},
    "rebatched": {"mode": REBATCHED, "rebatched_worker_size": 3},
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("mode", MODES.values(), ids=list(MODES))
def test_each_epoch_sees_the_dataset_and_the_sampler_as_they_are_then(mode, workers):
    data = Growing()
    sampler = DistributedSampler(range(8), 1, 0)
    pairs = [
        (
            loader_of(data, sampler=order, num_workers=workers, **mode),
            torch.utils.data.DataLoader(data, 4, sampler=order),
        )
        for order in (None, sampler)
    ]
    for data.stage in (1, 2):
        sampler.set_epoch(data.stage)
        for ours, theirs in pairs:
            assert (len(ours), rows(ours)) == (len(theirs), rows(theirs))


def test_a_share_follows_a_dataset_that_grows():
    data, options = Growing(), poptorch.Options()
    options.Distributed.configureProcessId(1, 2)
    loader = poptorch.DataLoader(options, data, 4)
    data.stage = 1
    assert rows(loader) == [[104, 105, 106, 107]]


def test_a_collate_function_may_be_replaced_between_epochs():
    loader = loader_of(range(4), mode=ASYNC)
    assert rows(loader) == [[0, 1, 2, 3]]
    loader.collate_fn = lambda samples: -torch.tensor(samples)
    assert rows(loader) == [[0, -1, -2, -3]]


def test_persistent_workers_serve_every_epoch():
    loader = loader_of(range(12), mode=ASYNC, num_workers=1, persistent_workers=True)
    next(iter(loader))
    assert rows(loader) == rows(loader) == rows(loader_of(range(12)))


def test_loading_waits_while_a_trace_has_the_generator():
    source = Counted()
    with no_fetching():
        accessor = AsynchronousDataAccessor(source)
        iter(accessor)
        assert source.fetches_exactly(1)
    assert source.fetches_exactly(2)
    accessor.terminate()


def test_a_failure_reaches_the_caller_after_the_good_batches():
    with pytest.raises(KeyError, match="bad sample"):
        list(AsynchronousDataAccessor(Counted(failing=0)))
    source = Counted(failing=2)
    accessor = AsynchronousDataAccessor(source)
    batches = iter(accessor)
    assert firsts([next(batches), next(batches)]) == [0, 1]
    with pytest.raises(KeyError, match="bad sample"):
        next(batches)
    source.failing = None
    assert firsts(accessor) == [0, 1, 2, 3, 4]


def test_misuse_is_explained():
    with pytest.raises(poptorch.Error, match="empty"):
        AsynchronousDataAccessor([])
    loader = loader_of(range(8), mode=ASYNC)
    with pytest.raises(poptorch.Error, match="already asynchronous"):
        AsynchronousDataAccessor(loader)
    with pytest.raises(poptorch.Error, match="one loop at a time"):
        list(zip(loader, loader, strict=True))
    with pytest.raises(AssertionError, match="needs rebatched_size"):
        AsynchronousDataAccessor(loader_of(range(8), drop_last=False))
    with pytest.raises(AssertionError, match="rebatched_worker_size"):
        loader_of(range(8), mode=REBATCHED, rebatched_worker_size=5)
    with pytest.raises(AssertionError, match="rebatched_size"):
        loader_of(range(8), mode=REBATCHED, async_options={"rebatched_size": 4})


def test_deleting_the_loader_ends_its_thread():
    before = set(threading.enumerate())
    loader = loader_of(range(99), mode=ASYNC)
    iter(loader)
    (thread,) = set(threading.enumerate()) - before
    del loader
    gc.collect()
    assert not thread.is_alive()


@pytest.mark.parametrize("workers", [0, 1])
def test_the_shuffle_is_torchs_whatever_the_program_draws_meanwhile(workers):
    def epochs(loader):
        torch.manual_seed(1)
        return [[(batch.tolist(), torch.rand(7))[0] for batch in loader] for _ in range(3)]

    ours = loader_of(range(16), shuffle=True, num_workers=workers, mode=ASYNC)
    assert epochs(ours) == epochs(torch.utils.data.DataLoader(range(16), 4, shuffle=True))


def test_two_loaders_shuffle_differently():
    first, second = (loader_of(range(16), shuffle=True, mode=ASYNC) for _ in range(2))
    assert rows(first) != rows(second)


@pytest.mark.parametrize("strategy", poptorch.SharingStrategy)
def test_the_accessors_hints_change_no_batch_and_nothing_has_to_pickle(strategy):
    class Local(list):
        pass

    source = Local([{"x": torch.ones(2)}, {"x": -torch.ones(2)}])
    accessor = poptorch.AsynchronousDataAccessor(source, 2, 5, False, False, strategy)
    assert len(accessor) == 2
    assert_close(list(accessor), list(source))


def test_a_rebatched_size_must_exceed_one():
    with pytest.raises(AssertionError, match="greater than 1"):
        poptorch.AsynchronousDataAccessor([torch.ones(2)], rebatched_size=1)


def test_a_loader_that_has_run_can_be_pickled():
    loader = loader_of(range(8), mode=ASYNC)
    expected = rows(loader)
    assert rows(pickle.loads(pickle.dumps(loader))) == expected == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_the_length_of_a_rebatched_list_counts_a_short_batch_as_it_is():
    accessor = AsynchronousDataAccessor(list(torch.arange(9).split(4)), rebatched_size=3)
    assert len(accessor) == len(list(accessor)) == 3
