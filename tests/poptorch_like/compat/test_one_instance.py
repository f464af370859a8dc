"""`popdist`, `horovod.torch` and `libpvti` in a process that no launcher has started."""

import json

import pytest
import torch
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import profiling
from poptorch_like.compat import instances


def test_popdist_describes_a_lone_process(aliased):
    popdist = aliased("popdist")
    popdist.init()
    assert not popdist.isPopdistEnvSet() and not torch.distributed.is_initialized()
    assert (popdist.getInstanceIndex(), popdist.getNumInstances()) == (0, 1)
    assert (popdist.getNumLocalReplicas(), popdist.getNumTotalReplicas()) == (1, 1)
    assert popdist.execute_on_instances({0}, dict, function=1) == {"function": 1}
    with pytest.raises(poptorch.Error, match="no instance 1"):
        popdist.execute_on_instances({1}, print)


def test_popdists_options_have_the_launchers_replicas(aliased, monkeypatch, tmp_path):
    monkeypatch.setenv("POPDIST_NUM_TOTAL_REPLICAS", "2")
    options = aliased("popdist.poptorch").Options(ipus_per_replica=4)
    with pytest.raises(poptorch.Error, match="--num-replicas"):
        options.replicationFactor(3)
    executor = poptorch.inferenceModel(torch.nn.Softmax(0), options)
    executor.compileAndExport(tmp_path / "saved", torch.ones(4))
    assert poptorch.load(tmp_path / "saved")(torch.ones(4)).tolist() == [0.5] * 4


def test_an_instance_that_cannot_reach_the_others_says_how_to_start(aliased, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    with pytest.raises(poptorch.Error, match="--num-instances"):
        aliased("popdist").init()


def test_horovods_collectives_return_copies(aliased):
    hvd, x = aliased("horovod.torch"), torch.tensor([1.0, 2])
    hvd.init()
    assert (hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size()) == (0, 1, 0, 1)
    for result in (hvd.allreduce(x), hvd.allgather(x), hvd.broadcast(x, root_rank=0)):
        assert_close(result, x)
        assert result.data_ptr() != x.data_ptr()
    assert hvd.allreduce(x, op=hvd.Sum, prescale_factor=2, postscale_factor=3).tolist() == [6, 12]


def test_horovod_refuses_what_it_lacks(aliased):
    hvd, x = aliased("horovod.torch"), torch.ones(1, requires_grad=True)
    with pytest.raises(poptorch.Error, match="gradient cannot pass"):
        hvd.allreduce(x).backward()
    with pytest.raises(ValueError, match="only one"):
        hvd.allreduce(x, average=True, op=hvd.Sum)
    with pytest.raises(ValueError, match="root_rank"):
        hvd.broadcast(x, 1)
    with pytest.raises(AttributeError, match="trainingModel"):
        hvd.DistributedOptimizer(None)


def test_libpvti_records_on_the_profiling_channels(aliased, monkeypatch):
    pvti, events = aliased("libpvti"), []
    monkeypatch.setenv("PVTI_OPTIONS", '{"enable": "true"}')
    monkeypatch.setattr(profiling, "_events_for", lambda folder: events)
    channel = pvti.createTraceChannel("app")
    with pvti.Tracepoint(channel, "epoch"):
        pvti.Tracepoint.event(channel, "now")
        assert pvti.instrument_fn(channel)(abs)(-1) == 1
        pvti.Graph("loss", "nats").addSeries("train").add(torch.tensor(2.0))
    pvti.disableTraceChannel(channel)
    pvti.Tracepoint.begin(channel, "unseen")
    assert [(event["name"], event["ph"]) for event in json.loads(json.dumps(events))] == [
        *(("app.epoch", "B"), ("app.now", "i"), ("app.abs", "X")),
        *(("loss.train", "C"), ("app.epoch", "E")),
    ]
    assert events[3]["args"] == {"nats": 2} and events[0]["ts"] < events[-1]["ts"]


def test_collectives_work_beside_a_group_that_takes_only_gpu_tensors(aliased, monkeypatch):
    hvd, dist = aliased("horovod.torch"), torch.distributed
    monkeypatch.setattr(instances, "count", lambda: 2)  # A lone process would skip the group.
    dist.init_process_group("cuda:gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        x = torch.arange(3.0)
        aliased("popdist").synchronize()
        for result in (hvd.allreduce(x), hvd.broadcast(x, 0), hvd.allgather(x)):
            assert_close(result, x)
        assert hvd.broadcast_object("text") == "text"
    finally:
        dist.destroy_process_group()
