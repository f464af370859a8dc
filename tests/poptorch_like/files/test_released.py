"""The files in `released/` stand for what users have stored, so they are never written again."""

import importlib
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.apex import amp
from tests import stored_models
from tests.poptorch_like.files.write_released import optimizer_record

RELEASED = Path(__file__).with_name("released")
each_setup = pytest.mark.parametrize("name", stored_models.SETUPS)


def assert_trains_on(trainer, name):
    expected = torch.load(RELEASED / f"{name}.next.pt")
    # Another processor may round a float16 result to the neighbouring value.
    is_half = name.startswith(("amp", "autocast"))
    tolerance = {"rtol": 2e-3, "atol": 1e-3} if is_half else {}
    outputs = [trainer(*batch) for batch in expected["batches"]]
    assert_close(outputs, expected["outputs"], **tolerance)
    # A state dict has Composer's names for some layers, and the stored ones have their own.
    model = trainer.model
    weights = dict(model.named_parameters()) if name == "surgered" else {}
    state = {key: x for key, x in model.state_dict().items() if "pool_and_mlp" not in key}
    assert_close(state | weights, expected["model"], **tolerance)
    return expected


@each_setup
def test_load_opens_a_saved_executable(name):
    trainer = poptorch.load(RELEASED / f"{name}.poptorch")
    assert_trains_on(trainer, name)
    assert "Loaded from" in trainer.summary()


@each_setup
def test_a_new_executor_takes_the_state_dicts_and_the_executable(name):
    model, options, optimizer = stored_models.SETUPS[name]()
    states = torch.load(RELEASED / f"{name}.states.pt")
    model.load_state_dict(states["model"])
    optimizer.load_state_dict(states["optimizer"])
    if "amp" in states:
        amp.load_state_dict(states["amp"])
    trainer = poptorch.trainingModel(model, options, optimizer)
    trainer.loadExecutable(RELEASED / f"{name}.poptorch")
    expected = assert_trains_on(trainer, name)
    assert "Loaded from" in trainer.summary()
    if "amp" in states:
        assert amp.state_dict() == expected["amp"] != states["amp"]


@each_setup
def test_torch_load_opens_a_model_with_its_options_and_optimizer(name):
    objects = torch.load(RELEASED / f"{name}.objects.pt", weights_only=False)
    assert_trains_on(poptorch.trainingModel(*objects), name)


def test_torch_load_opens_a_wrapped_function():
    model, x = torch.load(RELEASED / "function.pt", weights_only=False), torch.randn(3)
    assert_close(model(x), x.tanh())


def test_torch_load_needs_no_import_before_it():
    code = "import sys, torch; torch.load(sys.argv[1], weights_only=False)"
    command = [sys.executable, "-c", code, RELEASED / "pipelined.objects.pt"]
    done = subprocess.run(command, cwd=RELEASED.parents[3], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_pickle_finds_each_public_class_and_function():
    """A model can hold any of them, as in `self.loss = poptorch.identity_loss`."""
    for public, stored in json.loads((RELEASED / "public_objects.json").read_text()).items():
        module, name = public.split(":")
        reference = "c{}\n{}\n.".format(*stored.split(":")).encode()
        assert pickle.loads(reference) is getattr(importlib.import_module(module), name), stored


@pytest.mark.parametrize("name", stored_models.OPTIMIZERS)
def test_an_optimizer_is_described_as_it_was(name, tmp_path):
    """The description, which has the name of the update rule, decides whether a file fits."""
    saved = json.loads((RELEASED / "optimizers.json").read_text())[name]
    present = optimizer_record(stored_models.OPTIMIZERS[name], tmp_path)
    assert {key: present[key] for key in saved} == saved
