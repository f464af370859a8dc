"""Options and variables whose effect no other test reaches."""

import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.oracle import Loss


def test_source_location_excludes_skip_a_file():
    library = {}
    exec(compile("def pick(x): return x.diag().det()", "vendored/pick.py", "exec"), library)

    def location(options):
        with pytest.raises(poptorch.Error) as caught:
            poptorch.inferenceModel(lambda x: library["pick"](x), options)(torch.ones(2))
        return caught.value.location

    assert location(poptorch.Options()).startswith("vendored/pick.py")
    assert location(poptorch.Options().sourceLocationExcludes(["vendored"])).startswith(__file__)


def test_the_process_can_come_from_variables_of_any_name(monkeypatch):
    monkeypatch.setenv("TOTAL", "4")
    monkeypatch.setenv("MINE", "3")
    group = poptorch.Options().Distributed.setEnvVarNames("TOTAL", "MINE")
    assert (group.processId, group.numProcesses) == (3, 4)


def test_the_log_takes_its_level_and_file_from_the_environment(tmp_path):
    log = tmp_path / "log.txt"
    script = "from poptorch_like.options.log import logger; logger.info('a'); logger.debug('b')"
    variables = {"POPTORCH_LOG_LEVEL": "INFO", "POPTORCH_LOG_DEST": str(log)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | variables, check=True)
    assert log.read_text().endswith("[INFO] a\n")


def test_the_small_ipu_model_chooses_the_cpu(monkeypatch):
    monkeypatch.setenv("POPTORCH_DEVICES", "cuda:99")
    monkeypatch.setenv("POPTORCH_SMALL_IPU_MODEL", "1")
    negate = poptorch.inferenceModel(lambda x: -x)
    assert negate(torch.ones(())) == -1
    assert "Devices: cpu" in negate.summary()


def test_the_velocity_is_stored_in_its_own_type():
    model = Loss(torch.nn.Linear(2, 2))
    optimizer = poptorch.optim.SGD(model.parameters(), 0.1, 0.9, velocity_accum_type=torch.half)
    poptorch.trainingModel(model, optimizer=optimizer)(torch.ones(1, 2), torch.ones(1, 2))
    assert optimizer.state[model.net.weight]["momentum_buffer"].dtype == torch.half


def test_keep_precision_adds_the_parts_in_float32():
    lhs, rhs = torch.tensor([[2048.0, 1, 1, 1, 1]]).half(), torch.ones(5, 1).half()
    mode = poptorch.MatMulSerializationMode.ReducingDim
    product = poptorch.inferenceModel(lambda a, b: poptorch.serializedMatMul(a, b, mode, 5, True))
    assert_close(product(lhs, rhs), torch.tensor([[2052.0]]).half(), rtol=0, atol=0)


@pytest.mark.parametrize("kept", [True, False])
def test_saving_the_random_state_is_optional(kept, tmp_path):
    dropout = poptorch.inferenceModel(torch.nn.Dropout(), poptorch.Options().randomSeed(1))
    dropout(torch.ones(8))
    dropout.save(tmp_path / "file", save_rng_state=kept)
    assert (poptorch.load(tmp_path / "file").rng_state == dropout.rng_state) == kept


def test_a_separate_backward_phase_is_a_chainable_hint():
    strategy = poptorch.SerialPhasedExecution("a", "b")
    assert strategy.useSeparateBackwardPhase() is strategy
