"""Makes the product see a machine with two GPUs, which are the stubs."""

import contextlib

import pytest
import torch

from poptorch_like.compiler.backends.cuda import nvrtc
from poptorch_like.dynamo import compilation
from poptorch_like.executor import self_check
from poptorch_like.runtime.devices import cuda, launcher
from poptorch_like.runtime.devices.device import choose_devices
from tests.cuda import stubs
from tests.cuda.stubs.bounds import with_bounds
from tests.cuda.stubs.build import PROVIDERS
from tests.cuda.stubs.fake_torch import FakeTorch

HAS_PROVIDER = (PROVIDERS / "libonnxruntime_providers_cuda.so").exists()
CAN_STUB = HAS_PROVIDER and not torch.version.cuda
"""A torch for CUDA has loaded the real libraries."""


def _sources_as_images(kernels, architecture):
    """In place of NVRTC. The stub driver builds an image for the host when it is loaded."""
    return dict.fromkeys(kernels, "\n".join([nvrtc.PRELUDE, *kernels.values()]).encode())


@contextlib.contextmanager
def on_stubs(patch=None):
    """Inside, `cuda` names the stubs and is the default device. Any fault there fails the test.

    A test that patches the same settings must share its `patch`, so that they are undone in order.
    """
    if not CAN_STUB:
        pytest.skip("the stubs need Linux, onnxruntime-gpu, and a torch that has not loaded CUDA")
    loaded = stubs.load()
    loaded.reset()
    loaded.take_faults()
    with contextlib.ExitStack() as cleanup:
        patch = patch or cleanup.enter_context(pytest.MonkeyPatch.context())
        # torch computes many tiny library calls, between which further threads would only spin.
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        patch.setenv("POPTORCH_DEVICES", "cuda")
        patch.setenv("POPTORCH_FORCE_SHADOWS", "1")
        # Under torch.compile the tensors choose the device, and these all lie on the host.
        patch.setattr(compilation, "device_for", lambda place: choose_devices(["cuda"])[0])
        patch.setattr(cuda, "torch", FakeTorch(loaded.driver))
        patch.setattr(launcher, "nodes_of", with_bounds(launcher.nodes_of, loaded.driver))
        # The probe needs the provider's own kernels.
        patch.setattr(cuda, "provider_problem", lambda ordinal: None)
        patch.setattr(nvrtc, "build", _sources_as_images)
        patch.setattr(nvrtc, "version", lambda: "of the stubs")
        patch.setenv(self_check.VARIABLE, ",".join(self_check.KINDS))
        yield loaded
    faults = loaded.take_faults()
    assert not faults, faults
