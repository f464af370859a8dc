"""The self-check finds bad kernels, is remembered, and decides what is compiled.

Run as a module, this file is the self-check's process on the stubs, with a fault planted in it.
"""

import contextlib
import io
import os
import subprocess
import sys
import warnings

import pytest
import torch
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.cli import doctor
from poptorch_like.compiler.backends.cuda import nvrtc
from poptorch_like.executor import self_check, self_check_cases
from poptorch_like.executor.self_check import KINDS, Outcome, Status
from poptorch_like.runtime.devices import cuda, driver
from tests.cuda import machine
from tests.cuda.stubs import cudnn

pytestmark = pytest.mark.integration

X = torch.arange(8.0)
PASSED = Outcome(Status.PASSED, "as planted")


@pytest.fixture(autouse=True)
def _unchecked(stubs, monkeypatch, tmp_path):
    monkeypatch.delenv(self_check.VARIABLE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    forget_in_this_process()
    yield
    forget_in_this_process()


def forget_in_this_process():
    self_check._checked_kinds.cache_clear()


@pytest.fixture
def processes(monkeypatch):
    """Runs the self-check's processes inside this one. Lists the kinds that each was given."""

    def run(command, real=subprocess.run, **keywords):
        if tuple(command[:3]) != self_check._COMMAND:
            return real(command, **keywords)
        started.append(command[4:])
        with monkeypatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as output:
            patch.setenv(self_check.VARIABLE, "")
            self_check_cases.main(int(command[3]), command[4:])
        return subprocess.CompletedProcess(command, 0, output.getvalue().encode(), b"")

    started = []
    monkeypatch.setattr(subprocess, "run", run)
    return started


def plant(monkeypatch, **results):
    """Each named kind has this outcome or raises this error, and the others pass."""

    def compare(kind, ordinal):
        if isinstance(result := results.get(kind, PASSED), Exception):
            raise result
        return result

    monkeypatch.setattr(self_check_cases, "compare", compare)


def compiled(options=None):
    """An executor, and the warnings that compiling it gave."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        scorer = poptorch.inferenceModel(torch.neg, options)
        scorer.compile(X)
    return scorer, [str(each.message) for each in warned]


def has_kernels(scorer):
    return any(program.launches for program in scorer._latest.programs.values())


def test_sound_kernels_pass(processes):
    outcomes = self_check.check(0)
    assert [outcome.status for outcome in outcomes.values()] == [Status.PASSED] * 3, outcomes
    assert processes == [list(KINDS)]


def test_a_kernel_without_its_barriers_fails(processes, monkeypatch):
    def build(kernels, architecture, real=nvrtc.build):
        images = real(kernels, architecture)
        return {name: x.replace(b"__syncthreads();", b";") for name, x in images.items()}

    monkeypatch.setattr(nvrtc, "build", build)
    (outcome,) = self_check.check(0).values()
    assert outcome.status is Status.FAILED and "relative errors" in outcome.detail


def test_attention_whose_passes_draw_different_masks_fails(monkeypatch):
    def draw(shape, seed):
        return torch.rand(shape)

    monkeypatch.setenv(self_check.VARIABLE, "")
    monkeypatch.setattr(cudnn, "draw", draw)
    outcome = self_check_cases.compare("attention", 0)
    assert outcome.status is Status.FAILED and "relative errors" in outcome.detail


def test_an_old_cudnn_is_named(stubs):
    stubs.cudnn.version = 91002
    status, detail = self_check_cases.compare("convolution", 0)
    assert status is Status.FAILED and "cuDNN 9.10.2 is too old; run `pip install" in detail


def test_it_runs_once_for_each_driver(processes, stubs, monkeypatch):
    plant(monkeypatch)
    for version, expected in [(13000, 1), (13000, 1), (13010, 2)]:
        stubs.driver_version = version
        forget_in_this_process()
        scorer, warned = compiled()
        assert (len(processes), has_kernels(scorer), warned) == (expected, True, [])
    assert_close(scorer(X), -X)


def test_failed_generated_kernels_give_way_with_one_warning(processes, monkeypatch):
    plant(monkeypatch, generated=RuntimeError("CUDA error 700"))
    (scorer, (warning,)), (_, warned_again) = compiled(), compiled()
    assert "generated kernels: failed (CUDA error 700)" in warning
    assert (has_kernels(scorer), warned_again, len(processes)) == (False, [], 1)


def test_a_missing_nvrtc_gives_way_with_one_warning(processes, monkeypatch):
    monkeypatch.setattr(nvrtc, "version", lambda: None)
    scorer, (warning,) = compiled()
    assert "pip install nvidia-cuda-nvrtc" in warning
    assert (has_kernels(scorer), processes) == (False, [])


def test_a_fresh_process_takes_the_kinds_after_a_failure(processes, monkeypatch):
    plant(monkeypatch, convolution=RuntimeError("CUDA error 700"))
    with pytest.warns(UserWarning, match="convolution kernels: failed"):
        assert self_check.trusted_kinds(0) == {"generated", "attention"}
    assert processes == [list(KINDS), ["attention"]]


def test_a_lack_of_memory_is_not_remembered(processes, monkeypatch):
    plant(monkeypatch, generated=poptorch.RecoverableError("out of memory"))
    assert self_check.check(0)["generated"].status is Status.NOT_RUN
    plant(monkeypatch)
    assert self_check.check(0)["generated"] == PASSED


def test_the_outcome_is_part_of_the_cache_key(monkeypatch, tmp_path):
    def outcome(kinds):
        monkeypatch.setenv(self_check.VARIABLE, kinds)
        scorer, _ = compiled(poptorch.Options().enableExecutableCaching(tmp_path / "executables"))
        return next(line for line in scorer.summary().splitlines() if line.startswith("Cache"))

    assert "miss" in outcome("generated,attention")
    assert "differs in: kernel compiler" in outcome("generated")
    assert "differs in: kernel compiler" in outcome("attention")
    assert "hit" in outcome("generated,attention")
    with pytest.raises(poptorch.Error, match="POPTORCH_CUDA_KERNELS is 'all'"):
        outcome("all")


def test_the_doctor_checks_again_and_shows_each_kind(processes, monkeypatch):
    monkeypatch.setattr(doctor, "torch", cuda.torch)
    plant(monkeypatch, attention=Outcome(Status.FAILED, "far off"))
    (finding,) = doctor._self_checks()
    assert finding.is_fault and "attention kernels: failed (far off)" in finding.text
    plant(monkeypatch)
    (finding,) = doctor._self_checks()
    assert not finding.is_fault and self_check.trusted_kinds(0) == set(KINDS)


def test_gpus_of_two_architectures_share_a_model_on_standard_ops(monkeypatch):
    monkeypatch.setenv(self_check.VARIABLE, "generated")
    monkeypatch.setattr(driver, "describe", lambda i: driver.Gpu("", f"sm_{90 - i}", 13000))
    options = poptorch.Options().useDevices(["cuda:0", "cuda:1"])
    assert has_kernels(compiled(options)[0])
    scorer, (warning,) = compiled(options.clone().replicationFactor(2))
    assert "differ in architecture" in warning and not has_kernels(scorer)


def test_a_crash_of_its_process_is_a_failure_that_leaves_this_one_alone(monkeypatch):
    monkeypatch.setattr(
        self_check, "_COMMAND", (sys.executable, "-m", "tests.cuda.test_self_check")
    )
    outcomes = self_check.check(0)
    assert outcomes["generated"] == outcomes["convolution"] == PASSED
    assert outcomes["attention"] == Outcome(Status.FAILED, "its process ended with 9 last words")


def crash_at_attention(kind, ordinal):
    if kind == "attention":
        print("last words", file=sys.stderr, flush=True)
        os._exit(9)
    return PASSED


if __name__ == "__main__":
    self_check_cases.compare = crash_at_attention
    with machine.on_stubs():
        self_check_cases.main(int(sys.argv[1]), sys.argv[2:])
