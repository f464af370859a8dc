"""A pytest plugin: the generated kernels are built for AArch64, and run there under `qemu-user`."""

import hashlib
import subprocess
from pathlib import Path

import pytest

from poptorch_like.compiler.backends.cpu.c import toolchain
from poptorch_like.runtime.devices import engine

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
_HERE = Path(__file__).parent


@pytest.fixture(scope="session", autouse=True)
def _emulated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")
    subprocess.run([COMPILER, _HERE / "guest.c", "-o", folder / "guest"], check=True)

    def register(options, library):
        kernels = folder / hashlib.sha256(library).hexdigest()
        host = kernels.with_suffix(".so")
        if not host.exists():
            kernels.write_bytes(library)
            guest = f'-DGUEST="{EMULATOR} -L /usr/aarch64-linux-gnu {folder}/guest {kernels}"'
            build = ["cc", "-std=gnu17", "-shared", "-fPIC", guest, _HERE / "host.c", "-o", host]
            subprocess.run(build, check=True)
        options.register_custom_ops_library(str(host))

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", COMPILER)
        patch.setattr(engine, "_register_kernels", register)
        assert "__ARM_NEON" in toolchain.find().identity
        yield
    assert list(folder.glob("*.so")), "no kernel has run"
