"""PopTorch's options for one instance of a job."""

from typing import Self

from poptorch_like import options
from poptorch_like.compat import popdist
from poptorch_like.options.errors import Error


class Options(options.Options):
    """`poptorch.Options` with this instance's number and replicas. `ipus_per_replica` is a hint."""

    def __init__(self, ipus_per_replica: int | None = None) -> None:
        super().__init__()
        self.replicationFactor(popdist.getNumLocalReplicas())
        self.Distributed.configureProcessId(popdist.getInstanceIndex(), popdist.getNumInstances())

    def replicationFactor(self, replication_factor: int) -> Self:
        """Under a launcher, it must be the number of local replicas."""
        if popdist.isPopdistEnvSet() and replication_factor != popdist.getNumLocalReplicas():
            raise Error(
                f"The launcher gave this instance {popdist.getNumLocalReplicas()} replicas, so "
                f"its options cannot have replicationFactor({replication_factor!r}).",
                fix="Remove the call, and pass --num-replicas to `poptorch-like run`.",
            )
        return super().replicationFactor(replication_factor)
