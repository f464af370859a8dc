import collections
import contextlib
import copy
import dataclasses
import json
import pickle
import random
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.apex import amp
from poptorch_like.apex.parallel import LARC
from poptorch_like.cli import main
from poptorch_like.compiler.pipeline import Pipeline
from poptorch_like.files.saving import SavedFile
from poptorch_like.runtime import archive
from tests import models
from tests.oracle import Loss

ROOT = Path(__file__).parents[3]
EXACT = {"rtol": 0, "atol": 0}
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Scores:
    values: torch.Tensor
    note: str


@pytest.fixture
def file(tmp_path):
    return tmp_path / "new" / "model.poptorch"


def dropping():
    model = models.normed()
    model.net.insert(2, nn.Dropout(0.5))
    return model


def saved_linear(file, **arguments):
    trainer = poptorch.trainingModel(models.linear())
    trainer.compileAndExport(file, *models.batch(), **arguments)
    return trainer


def rewrite(file, change):
    """Edits a file and gives it right checksums."""
    with file.open("rb") as stream:
        manifest, members = archive.read(stream)
    change(manifest, members)
    with file.open("wb") as stream:
        archive.write(stream, manifest, members)


RESUME = """
import sys, torch, poptorch_like
trainer = poptorch_like.load(sys.argv[1])
losses = [trainer(*batch) for batch in torch.load(sys.argv[2])]
torch.save((losses, trainer.state_dict(), trainer.rng_state), sys.argv[2])
trainer.save(sys.argv[1])
"""


def test_a_new_process_continues_bit_for_bit(file, tmp_path):
    model, options = dropping(), poptorch.Options().replicationFactor(2)
    options.Training.gradientAccumulation(2).setAutomaticLossScaling(True)
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=0.01, loss_scaling=64.0)
    trainer, batches = poptorch.trainingModel(model, options, optimizer), models.batches(5, 12)
    batches[0][1][0] = torch.inf  # The overflow moves the scale.
    for batch in batches[:2]:
        trainer(*batch)
    trainer.save(file)
    assert SavedFile(file).state()["optimizer/<scaler>/scale"] == 32
    torch.save(batches[2:], tmp_path / "io")
    subprocess.run([sys.executable, "-c", RESUME, file, tmp_path / "io"], cwd=ROOT, check=True)
    losses = [trainer(*batch) for batch in batches[2:]]
    expected = (losses, model.state_dict(), trainer.rng_state)
    assert_close(torch.load(tmp_path / "io"), expected, **EXACT)
    trainer.save(tmp_path / "unbroken")
    assert_close(SavedFile(file).state(), SavedFile(tmp_path / "unbroken").state(), **EXACT)


def with_masters():
    model = models.normed()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scaler = poptorch.optim.LossScaler(4.0, interval=2)
    model, optimizer = amp.initialize(
        model, optimizer, opt_level="O2", loss_scale=scaler, verbosity=0
    )
    return poptorch.trainingModel(model, optimizer=optimizer)


def with_clipping_and_an_average():
    trainer = poptorch.trainingModel(models.linear())
    trainer._state.optimizer.clip_with("value", 0.05)
    trainer._state.optimizer.average_weights(0.9)
    return trainer


def inside_larc():
    model = models.linear()
    optimizer = LARC(poptorch.optim.SGD(model.parameters(), 0.1, 0.9, max_grad_norm=0.1))
    return poptorch.trainingModel(model, optimizer=optimizer)


def in_two_stages():
    model, options = dropping(), poptorch.Options().useDevices(["cpu:0", "cpu:1"])
    poptorch.BeginBlock(model.net[4], ipu_id=1)
    options.Training.gradientAccumulation(3)
    return poptorch.trainingModel(model, options)


@pytest.mark.parametrize(
    "wrap", [with_masters, with_clipping_and_an_average, inside_larc, in_two_stages]
)
def test_every_kind_of_state_resumes_also_from_a_cache_hit(file, tmp_path, monkeypatch, wrap):
    monkeypatch.setenv("POPTORCH_CACHE_DIR", str(tmp_path / "cache"))
    batches = models.batches(6)
    wrap().compile(*batches[0])
    trainer = wrap()
    for batch in batches[:3]:
        trainer(*batch)
    assert "Cache: hit" in trainer.summary()
    trainer.save(file)
    loaded = poptorch.load(file)
    for batch in batches[3:]:
        assert_close(loaded(*batch), trainer(*batch), **EXACT)
    assert f"Loaded from {file}\n" in loaded.summary()
    trainer.save(file)
    loaded.save(tmp_path / "resumed")
    assert_close(SavedFile(tmp_path / "resumed").state(), SavedFile(file).state(), **EXACT)


def test_each_replica_keeps_its_own_buffers(file):
    trainer = poptorch.inferenceModel(
        models.Custom(add_up), poptorch.Options().replicationFactor(2)
    )
    x = torch.randn(4, 4)
    trainer(x)
    trainer.save(file)
    assert_close(poptorch.load(file)(x), trainer(x), **EXACT)


def add_up(self, x):
    return self.total.add_(x.sum()) * 1


def test_tied_weights_a_schedule_and_attributes_of_a_torch_optimizer_survive(file):
    model = Loss(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)))
    model.net[1].weight = model.net[0].weight
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    optimizer.max_grad_norm = 0.1
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    trainer, batch = poptorch.trainingModel(model, optimizer=optimizer), models.batch()
    trainer(*batch)
    scheduler.step()
    trainer.save(file)
    loaded = poptorch.load(file)
    assert loaded.isCompiled()
    assert loaded.net[1].weight is loaded.net[0].weight
    for each in (trainer, loaded):
        each(*batch)
    assert_close(loaded.state_dict(), model.state_dict(), **EXACT)
    assert "Loaded from" in loaded.summary()


class Mixed(nn.Module):
    """Has each kind of node whose stored form differs from the one in memory."""

    def __init__(self):
        super().__init__()
        self.table, self.conv = nn.Embedding(9, 6), nn.Conv2d(1, 4, 3, stride=2, padding=1)
        self.up = nn.ConvTranspose2d(4, 2, 2)
        self.offsets = torch.arange(6.0)

    def forward(self, ids):
        x = (self.table(ids) + self.offsets).flip(1).cumsum(2).unsqueeze(1)
        x = nn.functional.max_pool2d(self.up(self.conv(nn.functional.pad(x, (1, 2), value=0.5))), 2)
        x = x.flatten(1).unfold(1, 3, 2).half().float().softmax(1).topk(2).values
        return x[:0], poptorch.identity_loss(x.square(), "sum")


@pytest.mark.parametrize("fusion", ["never", "always"])
def test_programs_are_standard_onnx_and_read_back_the_same(file, fusion, monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", fusion)
    trainer, ids = poptorch.trainingModel(Mixed()), torch.randint(9, (2, 5))
    trainer.compileAndExport(file, ids)
    with file.open("rb") as stream:
        _, members = archive.read(stream)
    program = onnx.load_from_string(members["programs/0.onnx"])
    onnx.checker.check_model(program)
    assert {"IndexAdd", "ConvWeightGrad"} <= {function.name for function in program.functions}
    assert str(ROOT).encode() not in file.read_bytes()
    loaded = poptorch.load(file)
    assert_close([loaded(ids) for _ in "12"], [trainer(ids) for _ in "12"], **EXACT)


def structured(pair, *, named, scale=1):
    total = (pair.first + pair.second[0] + named["z"]) * scale
    return {"b": Scores(total, "sum"), "a": [None, total.sort(), torch.float16]}


def test_load_executable_rebuilds_structures_and_unpickles_nothing(file, monkeypatch):
    x = torch.randn(3)
    args, kwargs = [Pair(x, [x * 2])], {"named": {"z": x * 3, 1: "one"}, "scale": 2}
    poptorch.inferenceModel(structured).compileAndExport(file, *args, **kwargs)
    rewrite(file, lambda _, members: members.update({"model.pickle": b"no pickle"}))
    executor = poptorch.inferenceModel(structured)
    executor.loadExecutable(file)
    result, expected = executor(*args, **kwargs), structured(*args, **kwargs)
    assert "Loaded from" in executor.summary()
    assert list(result) == ["b", "a"]
    assert (result["b"].note, result["a"][::2]) == ("sum", [None, torch.float16])
    assert_close(result["b"].values, expected["b"].values)
    assert_close(result["a"][1].indices, expected["a"][1].indices)


def test_load_executable_uses_the_wrapped_models_weights(file):
    saved_linear(file, export_model=False)
    with pytest.raises(AssertionError, match="loadExecutable"):
        poptorch.load(file)
    model, batch = models.linear(), models.batch()
    trainer = poptorch.trainingModel(model)
    trainer.loadExecutable(file.parent)
    expected = model(*batch)
    assert_close(trainer(*batch), expected)


def test_load_executable_lowers_nothing_for_the_same_forward(file, monkeypatch):
    saved_linear(file, export_model=False)
    monkeypatch.delattr(Pipeline, "compile")
    model, batch = models.linear(), models.batch()
    trainer, expected = poptorch.trainingModel(model), model(*batch)
    trainer.loadExecutable(file)
    assert_close(trainer(*batch), expected)


@pytest.mark.parametrize("other", [nn.Tanh(), nn.LeakyReLU(0.5)], ids=["operator", "number"])
def test_load_executable_follows_another_forward(file, other):
    old, new = (nn.Sequential(nn.Linear(4, 4), last) for last in (nn.LeakyReLU(0.1), other))
    x, scorer = torch.randn(8, 4), poptorch.inferenceModel(new)
    poptorch.inferenceModel(old).compileAndExport(file, x, export_model=False)
    with pytest.warns(UserWarning, match="another forward"):
        scorer.loadExecutable(file)
    assert_close(scorer(x), new(x))


def test_load_executable_refuses_a_forward_that_fails_on_its_inputs(file):
    poptorch.inferenceModel(lambda x: x + 1).compileAndExport(
        file, torch.ones(3), export_model=False
    )
    scorer = poptorch.inferenceModel(lambda x: x.view(2, 2))
    with pytest.raises(poptorch.Error, match="fails on the inputs"):
        scorer.loadExecutable(file)
    assert not scorer.isCompiled()


def with_adam():
    model = models.linear()
    return poptorch.trainingModel(model, optimizer=torch.optim.Adam(model.parameters()))


MISMATCHES = {
    "weight/net.weight is float32": lambda: poptorch.trainingModel(Loss(nn.Linear(5, 3))),
    "training is True": lambda: poptorch.inferenceModel(models.linear()),
    "is 'train' in the file": lambda: poptorch.trainingModel(models.linear().eval()),
    "rule is 'sgd'": with_adam,
    "device_iterations is unset": lambda: poptorch.trainingModel(
        models.linear(), poptorch.Options().deviceIterations(2)
    ),
}


@pytest.mark.parametrize("message", MISMATCHES)
def test_another_executors_file_is_refused(file, message):
    saved_linear(file)
    executor = MISMATCHES[message]()
    with pytest.raises(poptorch.Error, match=message):
        executor.loadExecutable(file)
    assert not executor.isCompiled()


def test_an_inference_file_keeps_the_mode_that_was_wrapped(file):
    model, batch = dropping().eval(), models.batch()
    scorer, expected = poptorch.inferenceModel(model), model(*batch)
    scorer.compile(*batch)
    model.train()
    scorer.save(file)
    assert_close(poptorch.load(file)(*batch), expected)


def test_a_file_made_offline_for_a_gpu_runs_on_the_devices_of_its_loader(file):
    model, batch = models.linear(), models.batch()
    options = poptorch.Options().useOfflineIpuTarget().useDevices(["cuda:7"])
    poptorch.trainingModel(model, options).compileAndExport(file, *batch)
    with pytest.raises(poptorch.Error, match="cuda:7"):
        poptorch.load(file)
    with pytest.raises(poptorch.Error, match="changed device_iterations"):
        poptorch.load(file, lambda o: o.deviceIterations(2))
    assert_close(poptorch.load(file, lambda o: o.useDevices(["cpu"]))(*batch), model(*batch))


def test_a_damaged_file_is_refused_by_name_or_still_right(file):
    saved_linear(file)
    whole, batch, rng = file.read_bytes(), models.batch(), random.Random(0)
    expected, refused = poptorch.load(file)(*batch), 0
    for _ in range(100):
        at = rng.choice([rng.randrange(len(whole)), len(whole) - 1 - rng.randrange(400)])
        flipped = whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :]
        file.write_bytes(rng.choice([whole[:at], flipped, flipped]))
        try:
            assert_close(poptorch.load(file)(*batch), expected, **EXACT)
        except poptorch.Error as error:
            assert f"Invalid file {file}" in str(error)
            refused += 1
    assert refused > 60


def edit_node(op, change):
    def edit(_, members):
        model = onnx.load_from_string(members["programs/0.onnx"])
        change(next(node for node in model.graph.node if node.op_type == op))
        members["programs/0.onnx"] = model.SerializeToString()

    return edit


def later_composite(node):
    node.op_type, node.domain = "Later", "poptorch_like"


def text_for_numbers(node):
    node.attribute[0].CopyFrom(onnx.helper.make_attribute("perm", "1, 0"))


UNKNOWN = {
    "format 2": lambda manifest, _: manifest.update(format=2),
    "not a saved executable": lambda manifest, _: manifest.clear(),
    "teleports": lambda manifest, _: manifest["executable"].update(teleports=1),
    "10000000000 rows": lambda m, _: m["executable"]["slots"]["input/0"].update(rows=10**10),
    "does not fit its slot": lambda m, _: m["inputs"]["inputs[0]"].update(shape=[1]),
    "poptorch_like::Later": edit_node("Mul", later_composite),
    "attribute perm": edit_node("Transpose", text_for_numbers),
    "malformed": edit_node("MatMul", lambda node: node.input.reverse()),
    "nowhere:Thing": lambda manifest, _: manifest["result"].update(type="nowhere:Thing"),
}


@pytest.mark.parametrize("message", UNKNOWN)
def test_unknown_content_is_refused_by_name(file, message):
    saved_linear(file)
    rewrite(file, UNKNOWN[message])
    with pytest.raises(poptorch.Error, match=f"Invalid file.*{message}"):
        poptorch.trainingModel(models.linear()).loadExecutable(file)


def test_optional_additions_to_the_manifest_are_passed_over(file):
    trainer, batch = saved_linear(file), models.batch()
    rewrite(file, lambda manifest, members: (manifest.update(note=1), members.update(more=b"")))
    assert_close(poptorch.load(file)(*batch), trainer(*batch))


def test_a_failed_save_leaves_the_older_file_whole(file, monkeypatch):
    trainer = saved_linear(file)
    before = file.read_bytes()
    trainer.net.unpicklable = lambda: None
    with pytest.raises(poptorch.Error, match="export_model=False"):
        trainer.save(file)

    def fill(stream, *_):
        stream.write(b"PK")
        raise OSError("No space left on device")

    monkeypatch.setattr(archive, "write", fill)
    with pytest.raises(poptorch.Error, match="No space left"):
        trainer.save(file, export_model=False)
    assert [path.read_bytes() for path in file.parent.iterdir()] == [before]


class Stateful(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.calls, self.total = body, 0, torch.zeros(2)

    def forward(self, batch):
        return self.body(self, batch)


def counts_calls(m, batch):
    m.calls += 1
    return batch["x"] * m.calls


def adds_up(m, batch):
    m.total = m.total + batch["x"]
    return -m.total


def fills_the_batch(m, batch):
    batch["y"] = -batch["x"]
    return batch["x"] + 1


@pytest.mark.parametrize("body", [counts_calls, adds_up, fills_the_batch])
def test_a_loaded_model_goes_on_changing_python_objects(file, body):
    scorer, twin = poptorch.inferenceModel(Stateful(body)), Stateful(body)
    for _ in range(4):
        ours, theirs = {"x": torch.ones(2)}, {"x": torch.ones(2)}
        assert_close((scorer(ours), ours), (twin(theirs), theirs))
        assert_close((scorer.calls, scorer.total), (twin.calls, twin.total))
        scorer.save(file)
        scorer = poptorch.load(file)


FACTOR = 2


def scaled(m, batch):
    return batch["x"] * FACTOR


@pytest.mark.parametrize("lengths", [(2,), (2, 3)])
def test_a_loaded_model_follows_a_global_that_has_changed(file, monkeypatch, lengths):
    scorer, batch = poptorch.inferenceModel(Stateful(scaled)), {"x": torch.ones(lengths[-1])}
    for length in lengths:
        scorer({"x": torch.ones(length)})
    scorer.save(file)
    called, uncalled = poptorch.load(file), poptorch.load(file)
    assert_close(called(batch), batch["x"] * 2)
    assert f"Loaded from {file}\n" in called.summary()
    monkeypatch.setitem(globals(), "FACTOR", 3)
    for loaded in (called, uncalled, poptorch.load(file)):
        assert_close(loaded(batch), batch["x"] * 3)
    assert "whose trace differs" in uncalled.summary()


@contextlib.contextmanager
def in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def shifted_product(_, batch):
    return batch["x"] @ batch["x"] + torch.ones(2)


TORCH_SETTINGS = {
    "torch.autocast": lambda: torch.autocast("cpu"),
    "torch's default dtype": in_float64,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", TORCH_SETTINGS)
@pytest.mark.parametrize("is_saved_under_it", [False, True])
def test_a_torch_setting_that_is_not_the_files_is_named(file, name, is_saved_under_it):
    settings = [contextlib.nullcontext, TORCH_SETTINGS[name]]
    same, other = settings[::-1] if is_saved_under_it else settings
    batch = {"x": torch.tensor([[1.0, 2.0], [3.0, 4.0]])}
    with same():
        poptorch.inferenceModel(Stateful(shifted_product)).compileAndExport(file, batch)
    matching, differing = poptorch.load(file), poptorch.load(file)
    with same():
        assert_close(matching(batch), shifted_product(None, batch))
    with other(), pytest.warns(UserWarning, match=f"since {name} is .* in the file, but"):
        assert_close(differing(batch), shifted_product(None, batch))
    assert f"Loaded from {file}\n" in matching.summary()
    assert f"since {name}" in differing.summary()


@pytest.mark.filterwarnings("error")
def test_a_global_optimizer_hook_is_not_taken_for_another_forward(file):
    saved_linear(file)
    with register_optimizer_step_pre_hook(lambda *_: None):
        loaded = poptorch.load(file)
        loaded(*models.batch())
        assert "to run the optimizer's own step()" in loaded.summary()


def masked_ids(_, batch):
    return (batch["input_ids"] + 1) * batch.attention_mask


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("strict", [False, True])
def test_saved_programs_serve_a_tokenizers_batches(file, strict):
    tokenizers, transformers = map(pytest.importorskip, ("tokenizers", "transformers"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "_": 2}, "_"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_")
    first, *others = (
        tokenizer(texts, padding=True, return_tensors="pt")
        for texts in (["a b", "b"], ["b", "a a"], ["b a", "b b"])
    )
    options = poptorch.Options().strictMode(strict)
    poptorch.inferenceModel(Stateful(masked_ids), options).compileAndExport(file, first)
    loaded = poptorch.load(file)
    for batch in others:
        assert_close(loaded(batch), masked_ids(None, batch))
        assert f"Loaded from {file}\n" in loaded.summary()


def test_a_file_that_is_loaded_twice_is_kept_once(file):
    saved_linear(file)
    trainer = poptorch.load(file)
    trainer.loadExecutable(file)
    assert len(trainer._traces.entries) == 1


class Selecting(nn.Linear):
    def forward(self, x):
        return super().forward(x[x[:, 0] > 0]).square().mean()


@pytest.mark.parametrize("is_cached", [False, True])
def test_saved_programs_with_a_count_serve_another_size(file, tmp_path, monkeypatch, is_cached):
    options = poptorch.Options().varyingDimensions(x=[0])
    if is_cached:
        options.enableExecutableCaching(str(tmp_path / "cache"))
    poptorch.trainingModel(Selecting(4, 4), options).compileAndExport(file, torch.randn(12, 4))
    monkeypatch.delattr(Pipeline, "compile")
    trainer, x = poptorch.load(file), torch.randn(20, 4)
    expected = trainer.model(x)
    assert_close(trainer(x), expected)


def repeated(_, batch):
    return batch["x"].repeat_interleave(batch["x"])


@pytest.mark.filterwarnings("error")
def test_data_that_needs_other_room_than_the_file_has_gives_no_warning(file):
    poptorch.inferenceModel(Stateful(repeated)).compileAndExport(file, {"x": torch.tensor([1, 2])})
    scorer, batch = poptorch.load(file), {"x": torch.tensor([30, 40])}
    assert_close(scorer(batch), repeated(None, batch))
    assert "compiled again for other data" in scorer.summary()


def test_what_cannot_be_saved_says_why(file):
    with pytest.raises(poptorch.Error, match="not been compiled"):
        poptorch.trainingModel(models.linear()).save(file)
    layer = nn.Linear(2, 2)
    with pytest.raises(poptorch.Error, match="not part of the wrapped model"):
        poptorch.inferenceModel(lambda x: layer(x)).compileAndExport(file, torch.ones(2))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_an_executor_refuses_to_be_copied(duplicate):
    with pytest.raises(poptorch.Error, match=r"executor\.model"):
        duplicate(poptorch.trainingModel(models.linear()))


def test_inspect_shows_inputs_state_stages_and_versions(file, capsys):
    in_two_stages().compileAndExport(file, *models.batch())
    rewrite(file, lambda _, members: members.update({"model.pickle": b"no pickle"}))
    assert main(["inspect", str(file)]) == 0
    shown = capsys.readouterr().out
    for part in ("inputs[0]: float32[6, 4]", "net.4.bias: float32[3]", "on IPU 1", "torch 2"):
        assert part in shown
    file.write_text(json.dumps({}))
    assert main(["inspect", str(file)]) == 1
    assert "Invalid file" in capsys.readouterr().err
