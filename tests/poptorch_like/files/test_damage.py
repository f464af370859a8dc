"""Seeded damage to each kind of file gives a result or a `poptorch.Error`, and nothing else."""

import copy
import os
import random
import sys
import zipfile

import onnx
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.cli import main
from poptorch_like.runtime import archive
from tests.oracle import Loss

EXACT = {"rtol": 0, "atol": 0}
ODD_VALUES = [None, True, -1, 0, 1, 2, 7, 2**40, 2**70, 0.5, "", "../x", "fault", [], [[]], {}]
BATCH = torch.linspace(-1, 1, 16).view(4, 4), torch.tensor([0, 1, 2, 1])
ROUNDS = [40, pytest.param(1000, marks=pytest.mark.slow)]


def wrapped():
    torch.manual_seed(0)
    model = Loss(nn.Linear(4, 3), nn.functional.cross_entropy)
    options = poptorch.Options().deviceIterations(2)
    return poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), 0.1, 0.9))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The manifest and the members of a whole file."""
    path = tmp_path_factory.mktemp("whole") / "model.poptorch"
    wrapped().compileAndExport(path, *BATCH)
    with path.open("rb") as file:
        return archive.read(file)


def damaged(data, rng):
    """Cut short, with a bit flipped, with a part lost or doubled, or with junk behind."""
    at, to = sorted(rng.randrange(len(data)) for _ in "12")
    flipped = data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
    spliced = [data[:at], data[:at] + data[to:], data[:to] + data[at:], data + rng.randbytes(9)]
    return rng.choice([flipped, rng.choice(spliced)])


def spoil_one_value(record, rng):
    def positions(holder):
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            yield holder, key
            if isinstance(holder[key], dict | list):
                yield from positions(holder[key])

    holder, key = rng.choice(list(positions(record)))
    if rng.random() < 0.2:
        del holder[key]
    else:
        holder[key] = copy.deepcopy(rng.choice(ODD_VALUES))


def spoil_manifest(manifest, members, rng):
    spoil_one_value(manifest, rng)


def spoil_member(manifest, members, rng):
    name = rng.choice([name for name in members if name != "model.pickle"])
    members[name] = damaged(members[name], rng)


def spoil_graph(manifest, members, rng):
    name = rng.choice([name for name in members if name.endswith(".onnx")])
    graph = (model := onnx.load_from_string(members[name])).graph
    node, other = rng.sample([node for node in graph.node if node.input], 2)
    match rng.randrange(4):
        case 0:
            node.op_type = other.op_type
        case 1:
            node.input[-1] = other.input[0]
        case 2:
            graph.node.remove(node)
        case 3:
            dims = rng.choice([*graph.input, *graph.value_info]).type.tensor_type.shape.dim
            (dims[0] if dims else dims.add()).dim_value = rng.choice([0, 1, 5, 2**40])
    members[name] = model.SerializeToString()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize("spoil", [spoil_manifest, spoil_member, spoil_graph])
def test_a_spoiled_executable_with_right_checksums_runs_or_is_refused(
    saved, tmp_path, capsys, spoil, rounds
):
    """What still makes sense is another program, so only the errors can be checked."""
    path, refused = tmp_path / "model.poptorch", 0
    for seed in range(rounds):
        manifest, members = copy.deepcopy(saved)
        spoil(manifest, members, random.Random(seed))
        with path.open("wb") as file:
            archive.write(file, manifest, members)
        assert main(["inspect", str(path)]) == 0 or str(path) in capsys.readouterr().err
        try:
            wrapped().loadExecutable(path)
            poptorch.load(path)(*BATCH)
        except poptorch.Error:
            refused += 1
    assert refused > rounds / 2


def state_of(trainer):
    optimizer = trainer._state.optimizer.optimizer
    return copy.deepcopy((trainer.state_dict(), optimizer.state_dict()["state"], trainer.rng_state))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_damaged_state_file_is_taken_as_it_reads_or_changes_nothing(tmp_path):
    trainer, path, refused = wrapped(), tmp_path / "state.safetensors", 0
    trainer(*BATCH)
    trainer.exportStep(tmp_path)
    whole = path.read_bytes()
    for seed in range(300):
        path.write_bytes(whole)
        trainer.importState(path)
        trainer(*BATCH)
        before, data = state_of(trainer), damaged(whole, random.Random(seed))
        path.write_bytes(data)
        try:
            trainer.importState(path)
        except poptorch.Error as error:
            assert str(path) in str(error)
            assert_close(state_of(trainer), before, **EXACT)
            refused += 1
        else:
            weight = safetensors.torch.load(data)["weight/net.weight"]
            assert_close(trainer.net.weight.detach(), weight, equal_nan=True, **EXACT)
    assert 200 < refused < 300


CONFIG = b"""deviceIterations(4)  # A comment.
Training.gradientAccumulation(2)
outputMode(poptorch.OutputMode.EveryN, 2)
Precision.setPartialsType(torch.float16)
setExecutionStrategy(poptorch.PipelinedExecution(poptorch.Stage("a").ipu(1)))
"""


def test_a_damaged_config_file_is_read_or_changes_nothing(tmp_path):
    path, refused = tmp_path / "options.conf", 0
    for seed in range(300):
        path.write_bytes(damaged(CONFIG, random.Random(seed)))
        options = poptorch.Options()
        try:
            options.loadFromFile(path)
        except poptorch.ConfigFileError as error:
            assert str(path) in str(error)
            assert options.device_iterations == options.Training.gradient_accumulation == 1
            refused += 1
    assert 150 < refused < 300


HUGE = 1 << 36
"""Bytes: more than memory holds. The files below are holes, and take no room on the disk."""


def zeros(path):
    path.touch()
    os.truncate(path, HUGE)


def another_models_state(path):
    header = f'{{"weight/x":{{"dtype":"U8","shape":[{HUGE}],"data_offsets":[0,{HUGE}]}}}}'
    path.write_bytes((128).to_bytes(8, "little") + header.encode().ljust(128))
    os.truncate(path, 136 + HUGE)


def zip_claiming(path, *, rightly):
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as written:
        written.writestr("data.pkl", b"")
        member = written.getinfo("data.pkl")
        member.file_size = member.compress_size = HUGE
        written.start_dir += HUGE * rightly


OVERSIZED = {
    "zeros": zeros,
    "another model's state": another_models_state,
    "a ZIP of another kind": lambda path: zip_claiming(path, rightly=True),
    "a ZIP that claims too much": lambda path: zip_claiming(path, rightly=False),
    "endless": lambda path: path.symlink_to("/dev/zero"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and /dev/zero")
@pytest.mark.parametrize("kind", OVERSIZED)
def test_an_oversized_file_is_refused_unread(tmp_path, kind):
    OVERSIZED[kind](path := tmp_path / "huge")
    trainer, options = wrapped(), poptorch.Options()
    for read in (poptorch.load, trainer.loadExecutable, trainer.importState, options.loadFromFile):
        with pytest.raises(poptorch.Error, match="huge"):
            read(path)
    assert main(["inspect", str(path)]) == 1
    path.unlink()
