"""`importState` takes a state file whole, or changes nothing."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.oracle import Loss

BATCH = torch.ones(2, 4), torch.ones(2, 3)


def model_with_a_spare():
    model = Loss(nn.Linear(4, 3))
    model.spare = nn.Linear(2, 2, bias=False)
    return model


@pytest.fixture
def exported(tmp_path):
    model = model_with_a_spare()
    trainer = poptorch.trainingModel(model)
    trainer(*BATCH)
    trainer.exportStep(tmp_path / "step")
    return model


def assert_refused(trainer, path, message):
    before = copy.deepcopy(trainer.state_dict())
    with pytest.raises(poptorch.Error, match=message):
        trainer.importState(path)
    assert_close(trainer.state_dict(), before, rtol=0, atol=0)


def test_a_flipped_bit_is_found(exported, tmp_path):
    path = tmp_path / "step" / "state.safetensors"
    content = bytearray(path.read_bytes())
    content[content.index(exported.net.weight.detach().numpy().tobytes())] ^= 1
    path.write_bytes(content)
    assert_refused(poptorch.trainingModel(model_with_a_spare()), path, "checksum")


def test_a_file_without_a_checksum_brings_every_weight_back(exported, tmp_path):
    save_file(load_file(tmp_path / "step" / "state.safetensors"), tmp_path / "plain")
    trainer = poptorch.trainingModel(model_with_a_spare())
    trainer.importState(tmp_path / "plain")
    assert_close(trainer.state_dict(), exported.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_missing_weight_is_an_error(exported, tmp_path, is_compiled):
    state = load_file(tmp_path / "step" / "state.safetensors")
    del state["weight/net.weight"]
    save_file(state, tmp_path / "step" / "part")
    trainer = poptorch.trainingModel(model_with_a_spare())
    if is_compiled:
        trainer.compile(*BATCH)
    assert_refused(trainer, tmp_path / "step" / "part", "lacks weight/net.weight")


def test_the_file_of_a_smaller_model_is_refused(exported, tmp_path):
    larger = model_with_a_spare()
    larger.head = nn.Linear(3, 3)
    assert_refused(poptorch.trainingModel(larger), tmp_path / "step", "lacks weight/head.weight")


def test_an_export_that_left_out_the_weights_it_never_reads_still_imports(exported, tmp_path):
    """Such an export has no `weights` in its manifest."""
    folder = tmp_path / "step"
    state, manifest = load_file(folder / "state.safetensors"), folder / "manifest.json"
    listed = json.loads(manifest.read_text())
    del state["weight/spare.weight"], listed["state"]["weight/spare.weight"], listed["weights"]
    save_file(state, folder / "trained")
    manifest.write_text(json.dumps(listed))
    trainer = poptorch.trainingModel(model_with_a_spare())
    trainer.importState(folder / "trained")
    assert_close(trainer.net.state_dict(), exported.net.state_dict())

    alone = (folder / "trained").rename(tmp_path / "alone")
    assert_refused(trainer, alone, r"call compile\(\) first")
    trainer.compile(*BATCH)
    trainer.importState(alone)
