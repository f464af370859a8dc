"""Decides which kinds of CUDA kernel a GPU can be trusted with, by comparing each with torch once.

The comparison runs in a process of its own, since a bad kernel can ruin a process's CUDA context.
"""

import contextlib
import enum
import functools
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import filelock

from poptorch_like.compiler.backends import kernel_cache
from poptorch_like.compiler.backends.cuda import nvrtc
from poptorch_like.compiler.formats import key
from poptorch_like.options.errors import Error
from poptorch_like.options.log import logger, warn
from poptorch_like.runtime.devices import custom_op, driver
from poptorch_like.runtime.devices.cudnn import plans

GENERATED = "generated"
KINDS = (GENERATED, "convolution", "attention")
"""The others are cuDNN's, and run only between generated kernels."""
VARIABLE = "POPTORCH_CUDA_KERNELS"
"""Lists the kinds to use without a check."""

_COMMAND = (sys.executable, "-m", "poptorch_like.executor.self_check_cases")
_TIMEOUT_SECONDS = 300
_DRIVER_BUILD = Path("/proc/driver/nvidia/version")


class Status(enum.StrEnum):
    PASSED = "passed"
    UNSUPPORTED = "unsupported"
    """The library has no such kernels for this GPU, which is no fault."""
    FAILED = "failed"
    NOT_RUN = "could not be checked"
    """The cause may pass, so it is not remembered."""


class Outcome(NamedTuple):
    status: Status
    detail: str

    @property
    def is_fault(self) -> bool:
        return self.status in (Status.FAILED, Status.NOT_RUN)


def trusted_kinds(ordinal: int) -> frozenset[str]:
    """The kinds of kernel to use on this GPU. Standard ops do the work of the others."""
    listed = frozenset(os.environ.get(VARIABLE, "").replace(",", " ").split())
    if listed - set(KINDS):
        raise Error(f"{VARIABLE} is {os.environ[VARIABLE]!r}.", fix=f"List some of {KINDS}.")
    return listed or _checked_kinds(ordinal)


@functools.cache
def _checked_kinds(ordinal: int) -> frozenset[str]:
    outcomes = check(ordinal)
    if faults := {kind: outcome for kind, outcome in outcomes.items() if outcome.is_fault}:
        warn(
            "Running with standard ops, which are slower, in place of some CUDA kernels.\n"
            f"{described(faults)}\n`python -m poptorch_like doctor` checks them again."
        )
    return frozenset(kind for kind, x in outcomes.items() if x.status is Status.PASSED)


def described(outcomes: dict[str, Outcome]) -> str:
    return "\n".join(f"{kind} kernels: {x.status} ({x.detail})" for kind, x in outcomes.items())


def check(ordinal: int, *, again: bool = False) -> dict[str, Outcome]:
    """The outcome for each kind, which is stored on disk. `again` ignores a stored one."""
    if problem := custom_op.problem():
        return {GENERATED: Outcome(Status.NOT_RUN, problem)}
    if nvrtc.version() is None:
        problem = "NVRTC was not found; run `pip install nvidia-cuda-nvrtc`"
        return {GENERATED: Outcome(Status.NOT_RUN, problem)}
    path = kernel_cache.path_for(".self-check", repr(_identity(ordinal)))
    with contextlib.ExitStack() as held:
        # The processes of one job start together, and one check serves them all.
        with contextlib.suppress(OSError, NotImplementedError):
            held.enter_context(filelock.FileLock(f"{path}.lock", len(KINDS) * _TIMEOUT_SECONDS))
        if not again and (stored := kernel_cache.read(path)):
            return _parsed(stored.decode())
        outcomes = _compare_all(ordinal)
        if all(outcome.status is not Status.NOT_RUN for outcome in outcomes.values()):
            with contextlib.suppress(OSError):
                kernel_cache.write(path, "".join(map(report, outcomes, outcomes.values())).encode())
        return outcomes


def _identity(ordinal: int) -> tuple[object, ...]:
    """All that an outcome depends on."""
    build = _DRIVER_BUILD.read_text() if os.access(_DRIVER_BUILD, os.R_OK) else ""
    libraries = nvrtc.version(), plans.version()
    return driver.describe(ordinal), build, libraries, key.versions(), key.source_digest()


def report(kind: str, outcome: Outcome) -> str:
    """A line of text for an outcome. A later line about the same kind replaces it."""
    return f"\n{VARIABLE}{json.dumps([kind, *outcome])}\n"


def _parsed(text: str) -> dict[str, Outcome]:
    lines = (x.removeprefix(VARIABLE) for x in text.splitlines() if x.startswith(f"{VARIABLE}["))
    return {kind: Outcome(Status(status), text) for kind, status, text in map(json.loads, lines)}


def _compare_all(ordinal: int) -> dict[str, Outcome]:
    """A process stops at its first failure, and a fresh one takes the remaining kinds."""
    logger.info("Checking the CUDA kernels on this GPU, which is done once.")
    outcomes = _compare(ordinal, KINDS)
    while outcomes[GENERATED].status is Status.PASSED and len(outcomes) < len(KINDS):
        outcomes |= _compare(ordinal, KINDS[len(outcomes) :])
    return outcomes


def _compare(ordinal: int, kinds: Sequence[str]) -> dict[str, Outcome]:
    """The outcomes of the first of these kinds, and of those that one process reaches after it."""
    if getattr(sys, "frozen", False):
        return {kinds[0]: Outcome(Status.NOT_RUN, "this program cannot start Python")}
    environment = {name: text for name, text in os.environ.items() if not name.startswith("POP")}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, sys.path))
    command = [*_COMMAND, str(ordinal), *kinds]
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, timeout=_TIMEOUT_SECONDS
        )
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        output, ending = done.stdout, f"its process ended with {done.returncode} {last_line}"
    except subprocess.TimeoutExpired as error:
        output, ending = error.stdout or b"", f"no result in {_TIMEOUT_SECONDS} s"
    except OSError as error:
        output, ending = b"", str(error)
    outcomes = _parsed(output.decode(errors="replace")) or {kinds[0]: Outcome(Status.NOT_RUN, "")}
    return {kind: Outcome(x.status, x.detail or ending.strip()) for kind, x in outcomes.items()}
