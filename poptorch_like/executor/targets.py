"""Chooses the devices that an executor compiles for, and the compiler's back end for them."""

import dataclasses
from collections.abc import Sequence

from poptorch_like.compiler.backends.base import Backend
from poptorch_like.compiler.backends.cpu.backend import CpuBackend
from poptorch_like.compiler.backends.cuda.backend import CudaBackend
from poptorch_like.compiler.pipeline import Pipeline
from poptorch_like.options.settings import Settings
from poptorch_like.runtime.devices.device import Device, choose_devices

BACKENDS: dict[str, type[Backend]] = {"cpu": CpuBackend, "cuda": CudaBackend}
"""By the provider of a device."""


def backend_for(devices: Sequence[Device]) -> Backend:
    return BACKENDS[devices[0].provider](devices[0].threads)


def pipeline_for(devices: Sequence[Device], settings: Settings) -> Pipeline:
    return Pipeline(settings, backend_for(devices), len(devices))


def target_devices(settings: Settings, offline: bool) -> list[Device]:
    """An offline target may name GPUs that this machine lacks."""
    if not (offline and settings.devices):
        return choose_devices(settings.devices)
    hosts = choose_devices([name.replace("cuda", "cpu") for name in settings.devices])
    return [
        dataclasses.replace(host, name=name, provider=name.partition(":")[0])
        for name, host in zip(settings.devices, hosts, strict=True)
    ]
