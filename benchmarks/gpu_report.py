"""Runs the doctor, a short numeric suite and the benchmark on a GPU, and writes one report.

Each part runs in a process of its own and has a share of the time, so one that crashes or hangs
costs only itself. The report is written again after each part. Nothing uses the network.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

_ROOT = Path(__file__).parent.parent
_TESTS = {
    "models": "tests/cuda/test_models_on_the_gpu.py",
    "operators": "tests/cuda/test_sweep.py::test_a_seeded_entry_follows_eager",
    "generated kernels": "tests/compiler/backends/cuda/test_results.py",
    "convolutions": "tests/compiler/backends/cuda/cudnn/test_convolution.py",
    "attention": "tests/compiler/backends/cuda/cudnn/test_attention.py",
    "sorts and scans": "tests/compiler/backends/cuda/test_sort_and_scan.py",
}
_WORKLOADS = {
    "cuda": ("encoder", "mlp", "llama", "resnet18", "transformer-small", "transformer-large-bf16"),
    "cpu": ("mlp-tiny", "mlp", "cnn"),
}
"""The most telling ones come first, since the time may not reach the last."""
_SETTINGS = ("POPTORCH_", "CUDA_", "NVIDIA_", "TORCH_")
"""The variables that start with these change what is measured, so the report lists them."""
_RESERVE = 0.03
"""The share of the time that is kept for stopping a part and writing the report."""
_LONGEST_OUTPUT = 12_000
PASSED, NOT_STARTED = "passed", "not started, since the time was up"


class Part(NamedTuple):
    title: str
    arguments: Sequence[str]
    """For Python."""
    environment: Mapping[str, str] = {}


class Stage(NamedTuple):
    """Parts that run at the same time."""

    parts: Sequence[Part]
    share: float
    """The most that it may take of the whole time. What it leaves goes to later stages."""


class Outcome(NamedTuple):
    title: str
    status: str
    seconds: float = 0
    output: str = ""


def stages_for(device: str, scratch: Path) -> list[Stage]:
    doctor = Part("Doctor", ["-m", "poptorch_like", "doctor", "--device", device])
    # The tests compare with float32, which TF32 would miss. The benchmark turns it off by itself.
    exact = {"NVIDIA_TF32_OVERRIDE": "0"}
    pytest = ["-m", "pytest", "-v", "--tb=short", "-m", "", "-p", "no:cacheprovider"]
    tests = [Part(f"Numbers: {name}", [*pytest, path], exact) for name, path in _TESTS.items()]
    benchmark = ["-m", "benchmarks", "--device", device, "--sections", "training"]
    benchmark += ["--out", str(scratch), "--workloads"]
    timed = [Part(f"Speed: {name}", [*benchmark, name]) for name in _WORKLOADS[device]]
    return [Stage([doctor], 0.2), Stage(tests, 0.25), *(Stage([part], 0.3) for part in timed)]


def run_stages(stages: Sequence[Stage], seconds: float, scratch: Path) -> Iterator[Outcome]:
    """The outcome of every part, within `seconds` in all."""
    deadline = time.monotonic() + seconds * (1 - _RESERVE)
    for stage in stages:
        allowed = min(seconds * stage.share, deadline - time.monotonic())
        if allowed < seconds * _RESERVE:
            yield from (Outcome(part.title, NOT_STARTED) for part in stage.parts)
        else:
            yield from _run_together(stage.parts, allowed, scratch)


def _run_together(parts: Sequence[Part], seconds: float, scratch: Path) -> list[Outcome]:
    start, outcomes = time.monotonic(), []
    with contextlib.ExitStack() as stack:
        # A pipe would fill up, or stay open in a process that cannot be stopped.
        logs = [stack.enter_context(tempfile.TemporaryFile(dir=scratch)) for _ in parts]
        processes = [
            stack.enter_context(_started(part, log.fileno()))
            for part, log in zip(parts, logs, strict=True)
        ]
        while time.monotonic() < start + seconds and any(p.poll() is None for p in processes):
            time.sleep(0.05)
        for part, process, log in zip(parts, processes, logs, strict=True):
            status = _status(process.poll())
            output = os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0)
            outcomes.append(
                Outcome(
                    part.title, status, time.monotonic() - start, output.decode(errors="replace")
                )
            )
    return outcomes


@contextlib.contextmanager
def _started(part: Part, log: int) -> Iterator[subprocess.Popen[bytes]]:
    """On leaving, the part and the processes that it has started are killed."""
    process = subprocess.Popen(
        [sys.executable, "-u", "-X", "faulthandler", *part.arguments],
        cwd=_ROOT,
        env={**os.environ, "HF_HUB_OFFLINE": "1", **part.environment},
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        # A process that waits for a hung GPU may not end at once.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout=1)


def _status(code: int | None) -> str:
    if code is None:
        return "stopped at its time limit"
    if code < 0:
        return f"crashed ({signal.strsignal(-code)})"
    return "failed" if code else PASSED


def markdown(outcomes: Sequence[Outcome], device: str) -> str:
    settings = [f"`{k}={v}`" for k, v in sorted(os.environ.items()) if k.startswith(_SETTINGS)]
    lines = [
        f"# poptorch_like on {device}\n",
        "TF32 is off in the numeric suite, and for every contestant of the benchmark. "
        f"Settings in the environment: {', '.join(settings) or 'none'}.\n",
        "| Part | Outcome | Seconds |\n| --- | --- | ---: |",
        *(f"| {each.title} | {each.status} | {each.seconds:.0f} |" for each in outcomes),
    ]
    for each in outcomes:
        if text := each.output.strip():
            if len(text) > _LONGEST_OUTPUT:
                text = f"{text[: _LONGEST_OUTPUT // 4]}\n[...]\n{text[-3 * _LONGEST_OUTPUT // 4 :]}"
            lines.append(f"\n## {each.title}\n\n```text\n{text}\n```")
    return "\n".join(lines) + "\n"


def main(arguments: Sequence[str] | None = None) -> int:
    """Status 1 unless every part that started has passed."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=__doc__)
    parser.add_argument("--seconds", type=float, default=460, help="limit (default: %(default)s)")
    parser.add_argument("--device", choices=_WORKLOADS, default="cuda", help="cpu is a dry run")
    parser.add_argument(
        "--out", type=Path, default=Path("build/gpu-report.md"), help="file (default: %(default)s)"
    )
    args = parser.parse_args(arguments)
    if args.seconds <= 0:
        parser.error("--seconds must be positive")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    outcomes: list[Outcome] = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        for outcome in run_stages(stages_for(args.device, scratch), args.seconds, scratch):
            outcomes.append(outcome)
            args.out.write_text(markdown(outcomes, args.device))
            print(f"{outcome.title}: {outcome.status}", flush=True)
    print(f"The report is in {args.out}")
    return any(outcome.status not in (PASSED, NOT_STARTED) for outcome in outcomes)


if __name__ == "__main__":
    # So that the running parts are killed, as they are on Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
