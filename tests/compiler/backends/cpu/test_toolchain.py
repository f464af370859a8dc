"""What happens around the C compiler: its absence, its cache, and memory safety."""

import gc
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import onnxruntime as ort
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.compiler.backends import kernel_cache
from poptorch_like.compiler.backends.cpu.c import toolchain
from tests.oracle import Loss, assert_infers_as_eager, assert_trains_as_eager


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "poptorch_like" / "kernels"


def _train():
    model = Loss(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)))
    return assert_trains_as_eager(model, [(torch.randn(3, 4), torch.randn(3, 2))] * 3)


def _assert_runs_with_kernels():
    scorer, x = poptorch.inferenceModel(lambda x: x.tanh() + 1), torch.randn(5)
    assert_close(scorer(x), x.tanh() + 1)
    assert "Kernel " in scorer.summary()
    return scorer


@pytest.mark.parametrize("fault", ["missing", "fails"])
def test_without_a_working_compiler_the_standard_graph_runs(fault, tmp_path, monkeypatch):
    compiler = tmp_path / "cc"
    if fault == "fails":
        compiler.write_text(
            '#!/bin/sh\ncase "$*" in *-E*) exit 0;; esac\necho broken >&2; exit 1\n'
        )
        compiler.chmod(0o700)
    monkeypatch.setenv("CC", str(compiler))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        summaries = [_train().summary() for _ in range(2)]
    assert len([w for w in caught if "C compiler" in str(w.message)]) == 1
    assert not any("Kernel " in summary for summary in summaries)


def test_a_library_built_for_another_processor_is_not_reused(cache, monkeypatch):
    _train()
    here = toolchain.find()
    other = here._replace(identity=here.identity + "#define __OTHER_FEATURE__ 1\n")
    monkeypatch.setattr(toolchain, "find", lambda: other)
    _train()
    assert len(list(cache.glob("*.so"))) == 2


def test_a_source_that_is_built_ahead_is_compiled_once(monkeypatch):
    source = '#include "kernels.h"\nconst Kernel *const kernels[] = {0};\n'
    compiled, run = [], toolchain._run
    monkeypatch.setattr(toolchain, "_run", lambda *given: compiled.append(given[1]) or run(*given))
    toolchain.build_ahead((), [source])
    toolchain.build([source], ["driver.c"])
    assert compiled.count(source) == 1


def test_a_truncated_library_is_rebuilt(cache):
    source = '#include "kernels.h"\nconst Kernel *const kernels[] = {0};\n'
    library = toolchain.build([source], ["driver.c"])
    (kept,) = cache.glob("*.so")
    whole = kept.stat().st_size
    kept.write_bytes(kept.read_bytes()[: whole // 2])
    assert len(toolchain.build([source], ["driver.c"])) == len(library)
    assert kept.stat().st_size == whole


def test_the_folder_may_be_cleared_while_an_executor_is_detached(cache):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU()), torch.randn(3, 8)
    scorer = poptorch.inferenceModel(model)
    scorer(x)
    scorer.detachFromDevice()
    shutil.rmtree(cache.parent)
    assert_close(scorer(x), model(x))


def test_the_folder_may_be_cleared_during_a_build(cache, monkeypatch):
    run = toolchain._run

    def clearing_first(*arguments):
        shutil.rmtree(cache.parent, ignore_errors=True)
        return run(*arguments)

    monkeypatch.setattr(toolchain, "_run", clearing_first)
    _assert_runs_with_kernels()


def test_a_folder_that_refuses_code_is_passed_over(tmp_path, monkeypatch):
    """As one that is mounted noexec does, which only root could arrange."""
    register, refusing = ort.SessionOptions.register_custom_ops_library, tmp_path / "noexec"

    def unless_refused(options, path):
        if refusing in Path(path).parents:
            raise RuntimeError("failed to map segment from shared object")
        register(options, path)

    refusing.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(refusing))
    monkeypatch.setenv("XDG_CACHE_HOME", str(refusing))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(ort.SessionOptions, "register_custom_ops_library", unless_refused)
    _assert_runs_with_kernels()


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_kernels_are_unloaded_with_their_session():
    def mapped():
        gc.collect()
        return Path("/proc/self/maps").read_text().count("kernels.so")

    before, scorer = mapped(), _assert_runs_with_kernels()
    assert mapped() > before
    scorer.destroy()
    assert mapped() == before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It forks.")
def test_a_fork_waits_for_the_compiler(cache):
    """A child that had the pipes to the compiler would keep it from ending."""
    toolchain.build_ahead(["transpose.c", "driver.c"])
    if (child := os.fork()) == 0:
        os._exit(len(list(cache.glob("*.o"))))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2


AFTER_THE_MAIN_THREAD = """
import threading, torch
from tests.oracle import Loss, assert_trains_as_eager

def train():
    threading.main_thread().join()
    trainer = assert_trains_as_eager(Loss(torch.nn.Linear(512, 512)), torch.randn(2, 2, 3, 512))
    print("Kernel " in trainer.summary())
    print(torch.compile(lambda x: x + 1, backend="poptorch_like")(torch.ones(())).item())

import torch._dynamo
threading.Thread(target=train).start()
"""


def test_a_thread_may_compile_after_the_main_thread_has_ended():
    command = [sys.executable, "-c", AFTER_THE_MAIN_THREAD]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[4])
    assert done.stdout.split() == ["True", "2.0"], done.stderr


def test_the_cache_is_private_and_a_shared_folder_is_not_used(cache):
    _train()
    assert cache.stat().st_mode & 0o777 == 0o700
    cache.chmod(0o777)
    assert kernel_cache.cache_folder() != cache
    _train()


def test_names_from_the_model_never_reach_the_source(monkeypatch):
    sources, build = [], toolchain.build
    monkeypatch.setattr(toolchain, "build", lambda *args: sources.extend(args[0]) or build(*args))
    net = nn.Sequential()
    net.add_module("*/ hostile(); /*", nn.Linear(3, 3))
    assert_infers_as_eager(net, torch.randn(2, 3))
    assert sources and not any("hostile" in source for source in sources)


@pytest.mark.parametrize("index", [10, -1, 2**40, -(2**62)])
def test_an_index_from_data_is_checked(index):
    trainer = poptorch.trainingModel(Loss(nn.Embedding(10, 4)))
    with pytest.raises(IndexError, match="out of range"):
        trainer(torch.tensor([1, index]), torch.zeros(2, 4))


@pytest.mark.slow
def test_generated_code_is_clean_under_address_sanitizer():
    runtimes = [
        subprocess.check_output(["cc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    sanitized = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
        "POPTORCH_CFLAGS": "-fsanitize=address",
    }
    run_kernel_tests(__file__, **sanitized)


@pytest.mark.slow
def test_clang_builds_kernels_that_give_the_right_numbers():
    run_kernel_tests(CC="clang")


@pytest.mark.slow
def test_kernels_for_aarch64_give_the_right_numbers():
    run_kernel_tests("-p", "tests.compiler.backends.cpu.arm.plugin")


@pytest.mark.slow
def test_kernels_for_avx512_with_bfloat16_give_the_right_numbers():
    """The compiler splits their vectors into those that this processor has."""
    macros = "-ffreestanding -U__x86_64__ -D__AVX512F__ -D__AVX512BF16__"
    folder = Path(__file__).parent
    flags = f"{macros} -I{shlex.quote(str(folder / 'avx512'))}"
    run_kernel_tests(str(folder / "test_pairs.py"), POPTORCH_CFLAGS=flags)


def run_kernel_tests(*arguments, **environment):
    """A kernel that cannot be built fails these, where a user would get a warning."""
    names = (
        "../../codegen/test_layers",
        "test_attention",
        "test_convolutions",
        "test_elementary",
        "test_matmuls",
        "test_transposes",
        "../../codegen/test_random_programs",
        "../../../runtime/state/test_prepack",
    )
    tests = (str(Path(__file__).parent / f"{name}.py") for name in names)
    options = ("-q", "-s", "-m", "not slow", "-W", "error:Running without fused kernels")
    command = [sys.executable, "-m", "pytest", *options, *arguments, *tests]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
