"""`parameter.replicaGrouping`, which importing this module adds to every `nn.Parameter`."""

from torch import nn

from poptorch_like import _executors
from poptorch_like.options.enums import CommGroupType, VariableRetrievalMode
from poptorch_like.options.errors import Error
from poptorch_like.options.group import checked, positive


def replicaGrouping(
    self: nn.Parameter,
    comm_group_type: CommGroupType,
    shards: int,
    variable_retrieval_mode: VariableRetrievalMode,
) -> None:
    """Give each group of `shards` replicas its own row of the parameter, in one executor.

    Call it as `executor.weight.replicaGrouping(...)`, before compiling. The parameter keeps its
    shape, so both retrieval modes give one row for each group.
    """
    checked("replicaGrouping's comm_group_type", comm_group_type, CommGroupType)
    checked("replicaGrouping's shards", shards, int)
    checked("replicaGrouping's retrieval mode", variable_retrieval_mode, VariableRetrievalMode)
    executor, is_shared = _executors.last_asked(), comm_group_type == CommGroupType.All
    weights = executor._model.weights(()).of_model if executor else {}
    name = next((name for name, weight in weights.items() if weight is self), None)
    if name is None:
        if is_shared:
            return
        raise Error(
            "replicaGrouping concerns one executor, but this parameter did not come from one.",
            fix="Wrap the model, and call executor.weight.replicaGrouping(...).",
        )
    groupings = {k: grouping for k, grouping in executor._replica_groups.items() if k != name}
    if not is_shared:
        if not self.ndim:
            raise Error(
                f"Scalars cannot be passed as per-replica weight tensor values, and {name} is one.",
                fix="Stack the groups' values along a new first dimension.",
            )
        size = 1 if comm_group_type == CommGroupType.NoGrouping else shards
        groupings[name] = (positive("replicaGrouping's shards", size), comm_group_type)
    if executor.isCompiled() and groupings != executor._replica_groups:
        raise Error(
            "replicaGrouping cannot change an executor that is compiled.",
            fix="Call it before the first call, or after destroy().",
        )
    executor._replica_groups = groupings


nn.Parameter.replicaGrouping = replicaGrouping  # type: ignore[attr-defined]
