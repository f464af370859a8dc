"""Keeps optimizers in step with a model whose parameters come and go."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from poptorch_like import optim
from poptorch_like.optim.masters import master_for
from poptorch_like.optim.mixed import mixed_step_of
from poptorch_like.optim.recipes import innermost, parameters_of

Optimizers = Optimizer | Iterable[Optimizer] | None


def listed(optimizers: Optimizers) -> list[Optimizer]:
    if optimizers is None:
        return []
    found = list(optimizers) if isinstance(optimizers, Iterable) else [optimizers]
    if not all(hasattr(each, "param_groups") for each in found):
        raise TypeError(f"optimizers must be an optimizer, several, or None, got {optimizers!r}.")
    return list(map(innermost, found))


def add_parameters(
    optimizers: Sequence[Optimizer], new: Mapping[str, Tensor], relatives: Sequence[Tensor]
) -> None:
    """Append to the only group, or else to that of the first of `relatives` that has one."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    if len(groups) > 1:
        held = map(master_for, relatives)
        homes = (g for old in held for g in groups if any(p is old for p in g["params"]))
        groups = [home] if (home := next(homes, None)) else []
    with _keeping_names(optimizers):
        for group in groups:
            group["params"].extend(new.values())
            group.get("param_names", []).extend(new)
    for optimizer in optimizers:
        if mixed := mixed_step_of(optimizer):
            mixed.complete_masters()


def remove_parameters(optimizers: Sequence[Optimizer], gone: Set[Tensor]) -> None:
    """An emptied group stays, since schedulers count the groups."""
    gone = {*gone, *map(master_for, gone)}
    holders = [each for each in optimizers if not gone.isdisjoint(parameters_of(each))]
    with _keeping_names(holders):
        for optimizer in holders:
            for group in optimizer.param_groups:
                _prune(group, gone)
            for parameter in gone:
                optimizer.state.pop(parameter, None)


@contextlib.contextmanager
def _keeping_names(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """The `state_dict` of `poptorch.optim` finds the compiled names by position, so they move."""
    names: dict[optim.Optimizer, dict[Tensor, str]] = {}
    for optimizer in optimizers:
        if isinstance(optimizer, optim.Optimizer) and optimizer._names is not None:
            before = parameters_of(optimizer)
            names[optimizer] = {before[i]: name for i, name in optimizer._names.items()}
    yield
    for optimizer, name_of in names.items():
        after = enumerate(parameters_of(optimizer))
        optimizer._name_parameters({i: name_of[p] for i, p in after if p in name_of})


def _prune(group: dict[str, Any], gone: Set[Tensor]) -> None:
    kept = [i for i, parameter in enumerate(group["params"]) if parameter not in gone]
    for key in group.keys() & {"params", "param_names"}:
        group[key][:] = [group[key][i] for i in kept]
