"""Chooses the devices that an executor compiles for, and the compiler's back end for them."""

import dataclasses
from collections.abc import Sequence

from poptorch_like.compiler.backends.base import Backend
from poptorch_like.compiler.backends.cpu.backend import CpuBackend
from poptorch_like.compiler.backends.cuda.backend import CudaBackend
from poptorch_like.compiler.pipeline import Pipeline
from poptorch_like.executor import self_check
from poptorch_like.options.settings import Settings
from poptorch_like.runtime.devices import driver
from poptorch_like.runtime.devices.cudnn import plans
from poptorch_like.runtime.devices.device import Device, choose_devices


def backend_for(devices: Sequence[Device]) -> Backend:
    return (
        _cuda_backend(devices) if devices[0].provider == "cuda" else CpuBackend(devices[0].threads)
    )


def _cuda_backend(devices: Sequence[Device]) -> CudaBackend:
    """The back end for the first GPU, with the kinds of kernel that passed the self-check there."""
    backend = CudaBackend(devices[0].threads)
    if devices[0].is_offline or backend.fusion == "never":
        return backend
    trusted = self_check.trusted_kinds(devices[0].ordinal)
    if self_check.GENERATED not in trusted:
        return dataclasses.replace(backend, fusion="never")
    gpus = {i: driver.describe(x.ordinal) for i, x in enumerate(devices) if x.provider == "cuda"}
    architecture = gpus[0].architecture
    return dataclasses.replace(
        backend,
        architecture=architecture,
        unlike_devices=tuple(i for i, gpu in gpus.items() if gpu.architecture != architecture),
        disabled=tuple(kind for kind in self_check.KINDS if kind not in trusted),
        cudnn=plans.on(devices[0].ordinal),
    )


def pipeline_for(devices: Sequence[Device], settings: Settings) -> Pipeline:
    backend = backend_for(devices)
    if not devices[0].is_offline:
        backend = dataclasses.replace(backend, capacity=max(x.engine.capacity for x in devices))
    return Pipeline(settings, backend, len(devices))


def target_devices(settings: Settings, offline: bool) -> list[Device]:
    """An offline target may name GPUs that this machine lacks."""
    if not (offline and settings.devices):
        chosen = choose_devices(settings.devices)
        return [dataclasses.replace(x, is_offline=offline and x.provider == "cpu") for x in chosen]
    hosts = choose_devices([name.replace("cuda", "cpu") for name in settings.devices])
    return [
        dataclasses.replace(host, name=name, provider=name.partition(":")[0], is_offline=True)
        for name, host in zip(settings.devices, hosts, strict=True)
    ]
