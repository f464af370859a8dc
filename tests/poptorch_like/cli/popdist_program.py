"""A program for two instances of two replicas each. It saves what it has seen."""

import os
import sys
from pathlib import Path

import horovod.torch as hvd
import popdist
import poptorch
import torch

from tests.poptorch_like.cli.test_poprun import Net, joint_batches


def is_on_loopback():
    """Whether Linux shows 127.0.0.1 as the one address on which the launcher's store listens."""
    port = f":{int(os.environ['MASTER_PORT']):04X}"
    tables = (path.read_text() for path in Path("/proc/net").glob("tcp*"))
    rows = [line.split() for table in tables for line in table.splitlines()]
    listening = {row[1] for row in rows if row[1].endswith(port) and row[3] == "0A"}
    return sys.platform != "linux" or listening == {"0100007F" + port}


popdist.init()
hvd.init()
me = popdist.getInstanceIndex()
print("instance", me, os.environ["GREETING"], sys.argv[2:])

torch.manual_seed(me)
model = Net()
hvd.broadcast_parameters(model.state_dict(), root_rank=1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.1 + me)
hvd.broadcast_optimizer_state(optimizer, root_rank=0)
trainer = poptorch.trainingModel(model, popdist.poptorch.Options(ipus_per_replica=1), optimizer)
trainer.offsets.replicaGrouping(
    poptorch.CommGroupType.NoGrouping, 1, poptorch.VariableRetrievalMode.OnePerGroup
)
losses = [hvd.allreduce(trainer(x.chunk(2)[me]).mean()) for x in joint_batches()]

mine = torch.tensor([1 + me, 10])
seen = {
    "weights": model.state_dict(),
    "losses": losses,
    "replicas": [popdist.getNumLocalReplicas(), popdist.getNumTotalReplicas()],
    "ranks": [hvd.rank(), hvd.size(), hvd.local_rank(), popdist.getReplicaIndexOffset()],
    "sums": hvd.grouped_allreduce([mine, mine.float()], op=hvd.Sum),
    "averages": [hvd.allreduce(mine), hvd.allreduce(torch.tensor(60000.0).half())],
    "gathered": [hvd.allgather(torch.full([1 + me, 1], me)), hvd.allgather(mine[0])],
    "broadcast": hvd.broadcast(mine.bfloat16(), root_rank=1),
    "is_on_loopback": is_on_loopback(),
    "executed": popdist.execute_on_instances({1}, int, "7") or 0,
}
torch.save(seen, f"{sys.argv[1]}/{me}.pt")
popdist.synchronize()
if me == 1:
    raise RuntimeError("The second instance fails at the end.")
