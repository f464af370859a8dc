"""A capture is a torch.fx.GraphModule that is valid, can be printed, and runs as eager does."""

import copy

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.compiler import names
from poptorch_like.compiler.pipeline import Pipeline
from tests import models
from tests.oracle import Loss


@torch.library.custom_op("graph_module_test::accumulate", mutates_args=["total"])
def accumulate(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    return total.add_(x.sum()) * 2


accumulate.register_fake(lambda x, total: torch.empty_like(total))
poptorch.register_lowering(accumulate)(
    lambda g, x, total: ((new := total + g.reshape(g.sum(x, range(x.rank)), ())) * 2, new)
)


def writes_through_views(self, x, y):
    scores = self.fc(x)
    scores[:, 1:].mul_(torch.tensor([2.0, 3.0]))
    scores.t()[0] += torch.arange(6, dtype=torch.float32).add(1, alpha=2)
    return scores, nn.functional.mse_loss(scores, y)


def calls_a_writing_op(self, x, y):
    scores = self.fc(x) + accumulate(x, self.total)
    return scores, nn.functional.mse_loss(scores, y)


def encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)
    return Loss(nn.Sequential(layer, nn.Linear(4, 3)))


def convolutions():
    layers = (nn.Conv1d(1, 2, 2), nn.MaxPool1d(1), nn.Flatten(), nn.Linear(6, 3))
    return Loss(nn.Sequential(nn.Unflatten(1, (1, 4)), *layers))


MODELS = {
    "batch norm": models.normed,
    "encoder": encoder,
    "convolutions": convolutions,
    "views": lambda: models.Custom(writes_through_views),
    "writing op": lambda: models.Custom(calls_a_writing_op),
}


@pytest.fixture
def captures(monkeypatch):
    seen, compile_capture = [], Pipeline.compile

    def spy(self, captured, *rest):
        seen.append(captured.module)
        return compile_capture(self, captured, *rest)

    monkeypatch.setattr(Pipeline, "compile", spy)
    return seen


@pytest.mark.parametrize("make", MODELS.values(), ids=list(MODELS))
def test_the_captured_module_gives_eagers_results_gradients_and_buffers(make, captures):
    model, batch = make(), models.batch()
    poptorch.trainingModel(model).compile(*batch)
    (module,) = captures
    assert isinstance(module, fx.GraphModule)
    module.graph.lint()
    assert "torch.ops.aten." in module.code

    given = {names.weight(name): x.clone() for name, x in model.state_dict().items()}
    given |= {names.input_(i): x for i, x in enumerate(batch)}
    given[names.LOSS_SCALE] = torch.ones((), dtype=torch.float64)
    before = copy.deepcopy(given)
    outputs = module(*(given[x.meta["slot"]] for x in module.graph.find_nodes(op="placeholder")))
    assert_close(given, before, rtol=0, atol=0)

    results = model(*batch)
    results[1].backward()
    assert_close([outputs[names.output(i)] for i in range(2)], list(results))
    for name, weight in model.named_parameters():
        assert_close(outputs[names.gradient(name)], weight.grad)
    for name, buffer in model.named_buffers():
        assert_close(outputs.get(names.working(name), given[names.weight(name)]), buffer)
