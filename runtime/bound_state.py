"""Keeps the host's tensors and their places on the devices in step, around each call."""

from collections.abc import Mapping, Set

import torch
from torch import Tensor

from poptorch_like.runtime import behind, store


class BoundState:
    """The weights, moments and private state that one runner's programs are bound to."""

    def __init__(self, hosts: Mapping[str, Tensor], homes: Mapping[str, torch.device]) -> None:
        """A slot without a home stays on the host."""
        self._hosts = hosts
        self.residents = {name: store.resident(hosts[name], home) for name, home in homes.items()}
        self.tensors = {
            name: self.residents[name].tensor if name in homes else host.detach()
            for name, host in hosts.items()
        }
        """What the programs read and write."""
        self._shadows = {name: item for name, item in self.residents.items() if item.shadowed}
        self._unshadowed = [hosts[name] for name in hosts.keys() - self._shadows.keys()]
        self._written_shadows: list[store.Resident] = []
        self._written_hosts: list[Tensor] = []

    @property
    def needs_no_care(self) -> bool:
        """Whether the programs only read the host's own memory."""
        return not (self._shadows or self._written_hosts)

    def expect_writes(self, slots: Set[str]) -> list[Tensor]:
        """Take note of the slots that a call writes. Returns the hosts that will fall behind."""
        written = {name: host for name, host in self._hosts.items() if name in slots}
        store.refuse_shared_memory(written)
        shadowed = [name for name in written if name in self._shadows]
        self._written_shadows = [self._shadows[name] for name in shadowed]
        self._written_hosts = [self.tensors[name] for name in written.keys() - shadowed]
        return [written[name] for name in shadowed]

    def upload(self) -> None:
        for item in self._shadows.values():
            item.upload()

    def before_call(self) -> None:
        behind.fetch(self._unshadowed)
        for item in self._shadows.values():
            item.upload_if_changed()

    def after_call(self) -> None:
        if self._written_hosts:
            store.note_writes(self._written_hosts)
        for item in self._written_shadows:
            item.note_write()
