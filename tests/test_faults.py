"""A failed compile, a lack of memory and loader workers lose nothing, and do not hang."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.compiler import pipeline
from poptorch_like.runtime.devices import engine
from tests import models
from tests.oracle import eager_step, sgd

pytestmark = pytest.mark.integration

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="forks, and limits its memory")


def run_alone(fault, **environment):
    command, root = [sys.executable, "-m", "tests.faults", fault], Path(__file__).parent.parent
    subprocess.run(command, cwd=root, env=os.environ | environment, check=True, timeout=600)


@on_linux
@pytest.mark.parametrize("fusion", ["never", pytest.param("always", marks=pytest.mark.slow)])
def test_running_out_of_memory_leaves_a_whole_update(fusion):
    # Else malloc would serve large blocks from what it had kept, unseen by the limit.
    strict = {"MALLOC_MMAP_THRESHOLD_": str(1 << 20), "MALLOC_ARENA_MAX": "1"}
    run_alone("out_of_memory", POPTORCH_FUSION=fusion, POPTORCH_DEVICES="cpu", **strict)


@on_linux
def test_forked_and_spawned_workers_do_not_hang():
    run_alone("workers", POPTORCH_DEVICES="cpu")


PHASES = {
    "tracing": (torch.nn.Tanh, "forward"),
    "lowering": (pipeline, "build_executable"),
    "optimizing": (pipeline.Pipeline, "optimize"),
    "starting": (engine.ort, "InferenceSession"),
}


@pytest.mark.parametrize("phase", PHASES)
def test_a_failed_compile_loses_nothing_and_the_next_call_works(phase, monkeypatch):
    reference = copy.deepcopy(model := models.normed())
    trainer = poptorch.trainingModel(model, optimizer=sgd(model.parameters()))
    optimizer, batches = sgd(reference.parameters()), [models.batch(6), models.batch(5)]
    for batch in batches:
        for failure, raised in [(MemoryError, poptorch.RecoverableError), [KeyboardInterrupt] * 2]:

            def fail(*args, failure=failure, **kwargs):
                raise failure

            with monkeypatch.context() as patch, pytest.raises(raised):
                patch.setattr(*PHASES[phase], fail)
                trainer(*batch)
        assert_close(trainer(*batch), eager_step(reference, optimizer, *batch))
    assert_close(model.state_dict(), reference.state_dict())
