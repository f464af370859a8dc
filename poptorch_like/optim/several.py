"""Lets a list of optimizers pass for one, as when Muon takes the matrices and AdamW the rest."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from poptorch_like.options.errors import Error
from poptorch_like.options.group import require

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


def as_one(given: Any) -> Any:
    """`given`, or one optimizer that stands for the list of them. It refuses what cannot step."""
    members = list(given) if isinstance(given, list | tuple) else [given]
    require(bool(members), "The list of optimizers is empty")
    for member in members:
        name = type(member).__name__
        require(
            all(hasattr(member, part) for part in ("param_groups", "state", "step")),
            f"Unsupported optimizer type {name}: pass a torch.optim.Optimizer, or a list of them",
        )
        try:
            if hasattr(type(member), "step"):
                inspect.signature(type(member).step).bind(member)
        except TypeError as error:
            raise Error(
                f"{name}.step() needs arguments ({error}), but a training step passes none: it "
                "cannot run the model again for a closure.",
                fix="Use an optimizer that steps from the gradients alone, or an eager loop.",
            ) from None
    return members[0] if len(members) == 1 else OptimizerList(members)
