"""The cache, saved executables and exported steps keep symbolic sizes."""

import copy
import json

import onnx
import onnxruntime
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.compiler.formats.stored_sizes import parse_sizes
from poptorch_like.compiler.records import FormatError
from poptorch_like.ops.ir.variables import Variables
from tests.oracle import eager_step, sgd


class Sequence(nn.Module):
    """It has positions, a shift, a stride, a mean and a guard, which all depend on the length."""

    def __init__(self):
        super().__init__()
        self.layer, self.head = nn.TransformerEncoderLayer(8, 2, 8, 0.0), nn.Conv1d(8, 8, 3, 1, 1)

    def forward(self, x):
        length = x.shape[1]
        y = self.layer((x + torch.arange(length)[:, None] / length).transpose(0, 1))
        y = self.head(y.permute(1, 2, 0))
        return y[..., 1::2].square().mean() * (2 if length > 100 else 1)


def batch(length):
    return torch.randn(4, length, 8)


def trainer_of(model, options=None):
    options = (options or poptorch.Options()).varyingDimensions(x=1)
    return poptorch.trainingModel(model, options, sgd(model.parameters()))


def assert_goes_on_as_eager(trainer, reference, lengths, kept):
    optimizer = sgd(reference.parameters())
    for length in lengths:
        x = batch(length)
        assert_close(trainer(x), eager_step(reference, optimizer, x))
    assert f"1 of {kept} kept" in trainer.summary()


def test_the_cache_serves_other_sizes(tmp_path):
    model = Sequence()
    for length, outcome in ((9, "miss"), (14, "hit"), (120, "miss")):
        options = poptorch.Options().enableExecutableCaching(tmp_path)
        trainer = trainer_of(copy.deepcopy(model), options)
        assert_goes_on_as_eager(trainer, copy.deepcopy(model), (length, length + 7), kept=1)
        assert f"Cache: {outcome}" in trainer.summary()


def test_a_saved_executable_serves_other_sizes(tmp_path):
    model, path = Sequence(), tmp_path / "saved"
    trainer_of(model).compileAndExport(path, batch(9))
    loaded = poptorch.load(path)
    assert_goes_on_as_eager(loaded, copy.deepcopy(model), (9, 30, 17), kept=1)
    assert "Loaded from" in loaded.summary()

    fresh = poptorch.trainingModel(copy.deepcopy(model), optimizer=None)
    fresh.setOptimizer(sgd(fresh.parameters()))
    fresh.loadExecutable(path)
    assert f"Loaded from {path}\n" in fresh.summary()
    assert_goes_on_as_eager(fresh, copy.deepcopy(model), (12, 31, 101), kept=2)


def test_a_saved_size_may_grow_past_the_other_dimensions(tmp_path):
    model, path = nn.Linear(8, 5), tmp_path / "saved"
    saved = poptorch.inferenceModel(model)
    for rows in (3, 4, 9):
        saved(torch.randn(rows, 8))
    saved.save(path)
    loaded = poptorch.load(path)
    for x in (torch.randn(rows, 8) for rows in (9, 2, 6, 40)):
        assert_close(loaded(x), model(x))
        assert "Loaded from" in loaded.summary()


def test_an_exported_step_takes_other_sizes_and_refuses_those_that_break_a_guard(tmp_path):
    model, options = Sequence(), poptorch.Options()
    options.Training.gradientAccumulation(2)
    reference = copy.deepcopy(model)
    trainer = trainer_of(model, options)
    trainer.compile(batch(9))
    trainer.exportStep(tmp_path)
    onnx.checker.check_model(tmp_path / "step.onnx", full_check=True)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    session = onnxruntime.InferenceSession(tmp_path / "step.onnx")
    state, optimizer = load_file(tmp_path / "state.safetensors"), sgd(reference.parameters())
    changing = {name: output for name, output in manifest["state"].items() if output}
    for x in map(batch, (20, 7)):
        results = session.run([*changing.values()], state | {"input/0": x.numpy()})
        state.update(zip(changing, results, strict=True))
        eager_step(reference, optimizer, x)
    for name, weight in reference.named_parameters():
        assert_close(torch.from_numpy(state[f"weight/{name}"]), weight)
    with pytest.raises(Exception, match="sizes_must_fit_the_export"):
        session.run([*changing.values()], state | {"input/0": batch(101).numpy()})


@pytest.mark.parametrize("text", ["s2", "s0 ** 2", "print(1)", "s0 +", "1.5", "((s0, 1), 2)"])
def test_text_that_is_no_size_is_refused(text):
    with pytest.raises(FormatError, match="is not a size"):
        parse_sizes(text, Variables([3, 4]))
