import copy
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from safetensors.numpy import load_file, save_file
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from tests import models
from tests.oracle import Loss, eager_step, sgd

EXAMPLE = Path(__file__).parents[3] / "examples" / "train_without_torch"
FIXTURES = Path(__file__).parent / "format1"


def run_export(folder, batches, result):
    """Each step's outputs. The state after the last is written to `result`."""
    manifest = json.loads((folder / "manifest.json").read_text())
    onnx.checker.check_model(folder / "step.onnx", full_check=True)
    assert [opset.domain for opset in onnx.load(folder / "step.onnx").opset_import] == [""]
    session = onnxruntime.InferenceSession(folder / "step.onnx", providers=["CPUExecutionProvider"])
    state, steps = load_file(folder / "state.safetensors"), []
    assert manifest["format"] == 1
    assert state.keys() == manifest["state"].keys()
    for batch in batches:
        feed = state | {k: x.numpy() for k, x in zip(manifest["inputs"], batch, strict=True)}
        names = [output.name for output in session.get_outputs()]
        values = dict(zip(names, session.run(None, feed), strict=True))
        state |= {name: values[output] for name, output in manifest["state"].items() if output}
        steps.append(tuple(torch.from_numpy(values[name]) for name in manifest["outputs"]))
    save_file(state, result)
    return steps


@pytest.mark.parametrize("mode", ["Final", "All", "Sum"])
@pytest.mark.parametrize(("accumulation", "replicas"), [(1, 1), (3, 2)])
def test_an_export_trains_as_its_executor_does(tmp_path, mode, accumulation, replicas):
    def wrap(model, iterations):
        options = poptorch.Options().deviceIterations(iterations).replicationFactor(replicas)
        options.outputMode(poptorch.OutputMode[mode]).Training.gradientAccumulation(accumulation)
        optimizer = poptorch.optim.AdamW(model.parameters(), max_grad_norm=1.0, loss_scaling=8.0)
        return poptorch.trainingModel(model, options.randomSeed(5), optimizer)

    model, rows = models.normed(), 4 * accumulation * replicas
    model.net.insert(2, nn.Dropout(0.3))
    exporter, in_place = wrap(copy.deepcopy(model), 2), wrap(model, 1)
    batches, last = models.batches(3, rows), models.batch(rows)
    exporter.compile(*models.batch(2 * rows))
    exporter.exportStep(tmp_path)
    steps = run_export(tmp_path, batches, tmp_path / "trained")
    assert_close(steps, [in_place(*batch) for batch in batches])

    fresh = wrap(copy.deepcopy(exporter.model), 1)
    fresh.importState(tmp_path / "trained")
    assert_close(fresh(*last), in_place(*last))
    assert_close(fresh.state_dict(), in_place.state_dict())


def test_an_inference_export_keeps_unused_and_returned_inputs(tmp_path):
    model = models.Custom(lambda self, x, unused: (self.fc(x).view(3, 6), x, x[:0]))
    scorer, batch = poptorch.inferenceModel(model), models.batch()
    scorer(*batch)
    scorer.exportStep(tmp_path)
    assert_close(run_export(tmp_path, [batch], tmp_path / "after"), [model(*batch)])
    assert not any(json.loads((tmp_path / "manifest.json").read_text())["state"].values())


def test_a_bfloat16_expand_is_written_in_a_form_that_runs(monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", "never")
    x = torch.randn(3)
    expanded = poptorch.inferenceModel(lambda x: x.bfloat16().expand(2, 3))(x)
    assert_close(expanded, x.bfloat16().expand(2, 3))


def test_a_bad_label_sets_the_fault_and_holds_the_weights(tmp_path):
    trainer = poptorch.trainingModel(Loss(nn.Linear(4, 3), nn.functional.cross_entropy))
    x, before = torch.randn(2, 4), copy.deepcopy(trainer.state_dict())
    trainer.compile(x, torch.tensor([0, 1]))
    trainer.exportStep(tmp_path)
    run_export(tmp_path, [(x, torch.tensor([0, 3])), (x, torch.tensor([0, 1]))], tmp_path / "after")
    with pytest.warns(UserWarning, match="bad data"):
        trainer.importState(tmp_path / "after")
    assert_close(trainer.state_dict(), before, rtol=0, atol=0)


def test_hyperparameters_come_back_and_a_mismatch_changes_nothing(tmp_path):
    model = models.linear()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.5, betas=(0.7, 0.8))
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    trainer(*models.batch())
    trainer.exportStep(tmp_path)
    optimizer.param_groups[0].update(lr=0.1, betas=(0.9, 0.9))
    trainer.importState(tmp_path)
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"]) == (
        0.5,
        (0.7, 0.8),
    )

    (tmp_path / "short").write_bytes((tmp_path / "state.safetensors").read_bytes()[:-3])
    for other, path, message in (
        (models.linear(), tmp_path, "neither the model nor the optimizer has"),
        (Loss(nn.Linear(5, 3)), tmp_path, r"net.weight is float32\[3, 4\]"),
        (models.linear(), tmp_path / "short", "Cannot read the state file"),
    ):
        before = copy.deepcopy(other.state_dict())
        with pytest.raises(poptorch.Error, match=message):
            poptorch.trainingModel(other).importState(path)
        assert_close(other.state_dict(), before, rtol=0, atol=0)


def test_the_committed_files_of_format_1_open_and_train_as_eager(tmp_path):
    """They stand for what users have stored, so they are never written again.

    Both hold a convolution, a max pool and a linear layer, after one step of SGD with momentum.
    """
    batches = [(torch.randn(2, 1, 4, 4), torch.randint(3, (2,))) for _ in range(2)]
    trainer = poptorch.load(FIXTURES / "model.poptorch")
    reference, twin = copy.deepcopy(trainer.model), copy.deepcopy(trainer.model)
    optimizer, state = sgd(reference.parameters()), load_file(FIXTURES / "state.safetensors")
    for name, weight in reference.named_parameters():
        velocity = torch.tensor(state[f"optimizer/{name}/momentum_buffer"])
        optimizer.state[weight]["momentum_buffer"] = velocity
    expected = [eager_step(reference, optimizer, *batch) for batch in batches]

    assert_close([trainer(*batch) for batch in batches], expected)
    assert_close(trainer.state_dict(), reference.state_dict())
    assert "Loaded from" in trainer.summary()
    assert_close(run_export(FIXTURES, batches, tmp_path / "trained"), expected)
    poptorch.trainingModel(twin, None, sgd(twin.parameters())).importState(tmp_path / "trained")
    assert_close(twin.state_dict(), reference.state_dict())
    bare = poptorch.trainingModel(twin, None, sgd(twin.parameters()))
    bare.loadExecutable(FIXTURES)
    assert_close(bare(*batches[0]), reference(*batches[0]))


def test_the_environment_asks_for_the_model_at_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("POPTORCH_EXPORT_PROTO_FILE", str(tmp_path / "new" / "model.onnx"))
    poptorch.trainingModel(models.linear()).compile(*models.batch())
    outputs = onnx.load(tmp_path / "new" / "model.onnx").graph.output
    assert "next/weight/net.bias" in [output.name for output in outputs]


WITHOUT_TORCH = """
import runpy, sys
sys.modules.update(torch=None, onnx=None, poptorch_like=None)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def test_the_example_trains_without_torch_to_the_same_weights(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("POPTORCH_FUSION", "never")
    monkeypatch.syspath_prepend(EXAMPLE)
    runpy.run_path(EXAMPLE / "export.py")["main"](tmp_path)
    command = [sys.executable, "-c", WITHOUT_TORCH, EXAMPLE / "train.py", tmp_path]
    subprocess.run(command, check=True)
    runpy.run_path(EXAMPLE / "bring_back.py")["main"](tmp_path)
    difference, accuracy = re.findall(r": ([\d.e+-]+)", capsys.readouterr().out)
    assert float(difference) < 1e-3
    assert float(accuracy) > 93


def test_torchs_sync_batch_norm_is_refused_among_replicas():
    options = poptorch.Options().replicationFactor(2)
    with pytest.raises(poptorch.Error, match="SyncBatchNorm cannot share"):
        poptorch.inferenceModel(nn.SyncBatchNorm(4), options)(torch.randn(4, 4))
