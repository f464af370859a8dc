"""Lets a list of optimizers pass for one, as when Muon takes the matrices and AdamW the rest."""

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

Optimizers = Optimizer | Sequence[Optimizer]


class OptimizerList:
    """Steps its members in order. Each keeps its own groups, state and hooks."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self.members = list(members)
        self.loss_scaling = vars(members[0]).get("loss_scaling", 1.0)
        """There is one loss, so there is one scale."""

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for member in self.members for group in member.param_groups]

    @property
    def state(self) -> dict[Any, Any]:
        """The first member's, which keeps what belongs to no parameter, such as the loss scale."""
        return self.members[0].state

    def step(self) -> None:
        for member in self.members:
            member.step()


def members_of(optimizer: Any) -> list[Any]:
    return optimizer.members if isinstance(optimizer, OptimizerList) else [optimizer]
