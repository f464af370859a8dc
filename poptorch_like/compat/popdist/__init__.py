"""PopDist: what `poptorch-like run` or `torchrun` has given this process."""

import os
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from poptorch_like.compat import instances
from poptorch_like.options.errors import Error
from poptorch_like.options.parallel import number_in

T = TypeVar("T")

REPLICAS_VARIABLE = "POPDIST_NUM_TOTAL_REPLICAS"
IPUS_VARIABLE = "POPDIST_NUM_IPUS_PER_REPLICA"

getInstanceIndex, getNumInstances = instances.index, instances.count
getLocalInstanceIndex, synchronize = instances.local_index, instances.barrier


def init() -> None:
    """Connect to the other instances. Whatever needs them does so too."""
    instances.connect()


def isPopdistEnvSet() -> bool:
    """Whether a launcher has chosen the number of instances or of replicas."""
    return REPLICAS_VARIABLE in os.environ or getNumInstances() > 1


def getNumTotalReplicas() -> int:
    """The replicas of all instances together. By default each has one."""
    return number_in(REPLICAS_VARIABLE, getNumInstances())


def getNumLocalReplicas() -> int:
    """The replicas of this instance."""
    replicas, left = divmod(getNumTotalReplicas(), getNumInstances())
    if left or not replicas:
        raise Error(
            f"{getNumInstances()} instances cannot share {getNumTotalReplicas()} replicas evenly.",
            fix="Make --num-replicas a multiple of --num-instances.",
        )
    return replicas


def getReplicaIndexOffset() -> int:
    """The number of this instance's first replica."""
    return getInstanceIndex() * getNumLocalReplicas()


def getNumIpusPerReplica() -> int:
    return number_in(IPUS_VARIABLE, 1)


def isUniformReplicasPerInstance() -> bool:
    return True


def execute_on_instances(
    instances: Collection[int], function: Callable[..., T], /, *args: Any, **kwargs: Any
) -> T | None:
    """Call `function` in these instances. The others return None once they have all finished."""
    if absent := set(instances) - set(range(getNumInstances())):
        raise Error(f"There is no instance {min(absent)} among the {getNumInstances()} that run.")
    result = function(*args, **kwargs) if getInstanceIndex() in instances else None
    synchronize()
    return result


from poptorch_like.compat.popdist import poptorch  # noqa: E402, F401
