"""When a graph compiles again, and what it shares with the wrappers: sizes, the cache and dumps."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.compiler.pipeline import Pipeline
from tests.poptorch_like.dynamo.compiling import assert_same_gradients, compiled, twins
from tests.versions import fails_on_oldest_torch


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)

    def forward(self, ids):
        hidden = self.layer(self.embedding(ids))
        return hidden.sin().mean(), hidden[:, 1:], ids.shape[1] * 2


@pytest.mark.parametrize(
    ("dynamic", "compilations"), [pytest.param(None, 2, marks=pytest.mark.slow), (True, 1)]
)
def test_one_compilation_serves_all_lengths(dynamic, compilations, log):
    model, eager = twins(Encoder(), dynamic=dynamic)
    batches = [torch.randint(11, (3, length)) for length in (5, 7, 4, 9, 7, 12)]
    # All are alive at once, so each backward pass must find its own sizes.
    results = [[each(ids) for ids in batches] for each in (model, eager)]
    assert_close(*results)
    for each in results:
        sum(loss + part.cos().mean() for loss, part, _ in each).backward()
    assert_same_gradients(model, eager)
    assert log.compilations == compilations and not log.left_to_torch


def test_strides_may_vary_with_the_sizes(log):
    def function(x, y):
        return (x * y).sum(0)

    ours = compiled(function, dynamic=True)
    for rows, columns in ((3, 5), (4, 7), (6, 2)):
        x, y = torch.randn(rows, columns + 9)[:, :columns], torch.randn(columns, rows).t()
        assert_close(ours(x, y), function(x, y))
    assert log.compilations == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_cache_spares_a_second_compilation(dynamic, tmp_path, monkeypatch, log):
    def function(x, w):
        return (x @ w).tanh()[1:].sum(0)

    def step(each, rows):
        x = torch.linspace(-1, 1, rows * 4).view(rows, 4)
        return (y := each(x, w)), torch.autograd.grad(y.square().sum(), w)

    monkeypatch.setenv("POPTORCH_CACHE_DIR", str(tmp_path))
    w = torch.randn(4, 3, requires_grad=True)
    step(compiled(function, dynamic=dynamic), 5)
    torch.compiler.reset()
    monkeypatch.delattr(Pipeline, "compile_region")
    ours = compiled(function, dynamic=dynamic)
    for rows in (5, 7) if dynamic else (5,):
        assert_close(step(ours, rows), step(function, rows))
    assert log.lines[-1].endswith("Cache: hit")


def test_the_cache_tells_layouts_and_results_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("POPTORCH_CACHE_DIR", str(tmp_path))
    x = torch.randn(3, 3)
    for function in (lambda x: (x + 1, x * 2), lambda x: (y := x + 1, x * 2, y)[1:]):
        for given in (x, x.t()):
            assert_close(compiled(function)(given), function(given))


def test_a_dump_has_both_programs(tmp_path, monkeypatch):
    monkeypatch.setenv("POPTORCH_DUMP_DIR", str(tmp_path))
    compiled(nn.Linear(2, 2))(torch.ones(1, 2))
    expected = {"region.fx.py", "region.forward.final.onnx", "region.backward.final.onnx"}
    assert expected <= {path.name for path in tmp_path.iterdir()}


@pytest.mark.parametrize(
    ("activation", "norm_first", "masks"),
    [("relu", False, ()), ("gelu", True, (0, 1))],
)
@fails_on_oldest_torch("torch 2.11 has no shape rule for the fast path, and so runs it itself")
def test_an_encoder_layers_fast_path_compiles(activation, norm_first, masks, log):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.1, activation, 1e-3, True, norm_first).eval()
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.5)
    causal, padding = torch.ones(3, 3).triu(1) > 0, torch.arange(3) > torch.arange(3)[:, None] // 2
    given = (
        torch.randn(3, 3, 8),
        *(x if i in masks else None for i, x in enumerate((causal, padding))),
    )
    with torch.no_grad():
        assert_close(compiled(layer)(*given), layer(*given))
    assert log.compilations == 1 and not log.left_to_torch


def test_a_wrapper_traces_a_compiled_model_as_it_was_written(log):
    model, eager = twins(Encoder())
    ids = torch.randint(11, (2, 4))
    assert_close(poptorch.inferenceModel(model)(ids), eager(ids))
    assert not log.compilations and not log.left_to_torch


@pytest.mark.slow
def test_the_backend_is_found_without_an_import():
    program = """if True:
        import torch
        y = torch.compile(torch.nn.Linear(2, 2), backend="poptorch_like")(torch.ones(2))
        print(y.grad_fn.name())
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "CompiledGraphBackward\n", done.stderr
