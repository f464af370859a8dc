"""`parameter.replicaGrouping`, which importing this module adds to every `nn.Parameter`."""

from torch import nn

from poptorch_like.options.enums import CommGroupType, VariableRetrievalMode
from poptorch_like.options.errors import Error
from poptorch_like.options.group import checked


def replicaGrouping(
    self: nn.Parameter,
    comm_group_type: CommGroupType,
    shards: int,
    variable_retrieval_mode: VariableRetrievalMode,
) -> None:
    """All replicas share each weight, so only `CommGroupType.All` is accepted."""
    checked("replicaGrouping's comm_group_type", comm_group_type, CommGroupType)
    checked("replicaGrouping's shards", shards, int)
    checked("replicaGrouping's retrieval mode", variable_retrieval_mode, VariableRetrievalMode)
    if comm_group_type != CommGroupType.All:
        raise Error(
            "Weights that differ between replica groups are not supported.",
            fix="Remove the call to replicaGrouping, or wrap one model for each group.",
        )


nn.Parameter.replicaGrouping = replicaGrouping  # type: ignore[attr-defined]
