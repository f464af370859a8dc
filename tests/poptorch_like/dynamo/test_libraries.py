"""The loops of other libraries follow eager when they are told to use the backend."""

import copy
import re
import runpy
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from tests.poptorch_like.dynamo.compiling import (
    assert_same_gradients,
    compiled,
    products,
    torch_operators,
    twins,
)
from tests.poptorch_like.dynamo.test_loops import batches, classifier

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh_accelerate(monkeypatch):
    """It keeps its settings in a singleton and in the environment."""
    state = pytest.importorskip("accelerate.state")
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "no")
    yield
    state.AcceleratorState._reset_state(reset_partial_state=True)


def test_transformers_trainer_with_accumulation_and_ragged_labels(tmp_path, log):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=32, num_attention_heads=2, **sizes)
    model, eager = twins(transformers.LlamaForCausalLM(config))
    rows = [torch.randint(1, 32, (int(length),)) for length in torch.randint(4, 12, (24,))]

    def collate(rows):
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return {"input_ids": ids, "attention_mask": ids > 0, "labels": ids.where(ids > 0, -100)}

    def train(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=3,
            gradient_accumulation_steps=2,
            num_train_epochs=1,
            optim="sgd",
            learning_rate=0.5,
            logging_steps=1,
            save_strategy="no",
            remove_unused_columns=False,
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = transformers.Trainer(model, arguments, collate, rows, rows[:8])
        trainer.train()
        steps = [(x["loss"], x["grad_norm"]) for x in trainer.state.log_history if "loss" in x]
        return torch.tensor(steps), torch.tensor(trainer.evaluate()["eval_loss"])

    assert_close(train(model), train(eager))
    assert_close(model.state_dict(), eager.state_dict())
    assert log.compilations and not log.left_to_torch
    with torch_operators() as operators:
        train(model)
    assert not products(operators)


def test_accelerate_with_accumulation():
    accelerate = pytest.importorskip("accelerate")

    def train(model):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        for x, labels in batches():
            with accelerator.accumulate(model):
                accelerator.backward(functional.cross_entropy(model(x), labels))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
        return accelerator.unwrap_model(model, keep_torch_compile=False).state_dict()

    net = classifier()
    eager = copy.deepcopy(net)
    assert_close(train(compiled(net)), train(eager))
    with torch_operators() as operators:
        train(compiled(net))
    assert not products(operators)


def _compiled_in_place(module):
    module.compile(backend="poptorch_like")
    return module


def _with_compiled_steps(module):
    module.log = torch.compiler.disable(module.log)
    return compiled(module)


_TRACES_LOG = pytest.mark.xfail(
    torch.__version__ >= "2.13",
    reason="whatever the backend, Dynamo fails on the call of inspect in Lightning's log",
    raises=torch._dynamo.exc.InternalTorchDynamoError,
)


@pytest.mark.parametrize(
    "wrap", [_compiled_in_place, _with_compiled_steps, pytest.param(compiled, marks=_TRACES_LOG)]
)
def test_lightning_with_logging(wrap):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = classifier()

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            scores = self(batch[0])
            loss = functional.cross_entropy(scores, batch[1])
            self.log("loss", loss, on_epoch=True)
            self.log("accuracy", (scores.argmax(1) == batch[1]).float().mean())
            return loss

        def validation_step(self, batch):
            self.log("validation", functional.cross_entropy(self(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def train(module):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", gradient_clip_val=1, **quiet)
        loader = torch.utils.data.DataLoader(batches(), batch_size=None)
        trainer.fit(module, loader, loader)
        return trainer.callback_metrics

    module = Module()
    eager = copy.deepcopy(module)
    model = wrap(module)
    assert_close(train(model), train(eager))
    assert_close(module.state_dict(), eager.state_dict())
    with torch_operators() as operators:
        train(model)
    assert not products(operators)


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def test_detr_with_its_matcher(float64):
    """Its decoder starts from zeros, whose layer norm magnifies the rounding of float32."""
    transformers = pytest.importorskip("transformers")
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic", out_features=["stage1"]
    )
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    halves = {f"{half}_{key}": n for half in ("encoder", "decoder") for key, n in sizes.items()}
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=16, num_queries=5, num_labels=3, dropout=0.0, **halves
    )
    model = transformers.DetrForObjectDetection(config)
    torch.nn.init.normal_(model.model.query_position_embeddings.weight)
    model, eager = twins(model)

    def batch(counts):
        boxes = [0.2 + 0.4 * torch.rand(n, 4) for n in counts]
        labels = [{"class_labels": torch.randint(3, (len(x),)), "boxes": x} for x in boxes]
        return {"pixel_values": torch.randn(2, 3, 16, 16), "labels": labels}

    for given in map(batch, ((2, 3), (4, 2))):
        losses = [each(**given).loss for each in (model, eager)]
        sum(losses).backward()
        assert_close(*losses)
        assert_same_gradients(model, eager)
    with torch_operators() as operators:
        model(**given).loss.backward()
    assert not products(operators)


@pytest.fixture
def last_numbers(tmp_path, monkeypatch, capsys, log):
    """Runs an example, and returns the numbers on the last line that it prints."""

    def run(name):
        monkeypatch.chdir(tmp_path)
        runpy.run_path(str(Path(__file__).parents[3] / "examples" / name), run_name="__main__")
        assert log.compilations and not log.left_to_torch
        return [*map(float, re.findall(r"\d+\.\d+", capsys.readouterr().out.splitlines()[-1]))]

    return run


def test_the_trainer_example_learns_to_count(last_numbers):
    first, last = last_numbers("with_trainer.py")
    assert last < first / 5


def test_the_lightning_example_learns_the_digits(last_numbers):
    assert last_numbers("with_lightning.py")[0] > 97
