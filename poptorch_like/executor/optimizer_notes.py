"""Finds an optimizer's settings, and tells the user of those that a compiled step ignores."""

import logging
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from poptorch_like.options.log import logger

_NOT_SETTINGS = {
    *("state", "param_groups", "defaults", "variable_attrs", "optim"),
    *("step", "zero_grad", "add_param_group"),
    *("params", "param_names"),
}
_ALWAYS_READ = {"loss_scaling", "max_grad_norm"}


def settings_of(holder: Mapping[str, Any]) -> dict[str, Any]:
    """Those entries of a group, or attributes of an optimizer, that may steer the update."""
    return {k: v for k, v in holder.items() if k not in _NOT_SETTINGS and k[:1] != "_"}


def _attributes(optimizer: Optimizer) -> set[tuple[str, str]]:
    found = {("optimizer", key) for key in settings_of(vars(optimizer)).keys() - _ALWAYS_READ}
    for index, group in enumerate(optimizer.param_groups):
        own = settings_of(group).keys() - optimizer.defaults.keys()
        found |= {(f"group {index}", key) for key in own}
    return found


class OptimizerNotes:
    """An attribute that an optimizer has when its class is first seen is taken to be its own."""

    def __init__(self, relaxed: bool) -> None:
        self._level = logging.DEBUG if relaxed else logging.WARNING
        self._class: type | None = None
        self._seen: set[tuple[str, str]] = set()

    def on_link(self, optimizer: Optimizer) -> None:
        if type(optimizer) is not self._class:
            self._class = type(optimizer)
            self._seen |= _attributes(optimizer)
        for index, group in enumerate(optimizer.param_groups):
            for name in sorted(group.keys() & getattr(optimizer, "_WIDE", {}).keys()):
                self._report(optimizer, f"group {index}", name)

    def report_new_attributes(self, optimizer: Optimizer) -> None:
        for owner, name in sorted(_attributes(optimizer) - self._seen):
            self._report(optimizer, owner, name)

    def _report(self, optimizer: Optimizer, owner: str, name: str) -> None:
        self._seen.add((owner, name))
        cls = type(optimizer).__name__
        logger.log(self._level, "Ignoring unexpected %s attribute in %s: %s", owner, cls, [name])
