import copy
import json
import math
import re
import time

import onnx
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.models import Custom


def test_counters_have_a_time_for_each_piece_of_each_tensor():
    options = poptorch.Options().deviceIterations(3).outputMode(poptorch.OutputMode.Final)
    model = poptorch.inferenceModel(lambda x, y: x + y, options)
    assert list(model.getPerfCounters().values()) == [[[]]] * 4
    assert model.getLatency() == (0, 0, 0)
    before = time.perf_counter()
    model(torch.ones(3), torch.ones(3))
    counters = model.getPerfCounters()
    assert [list(map(len, each)) for each in counters.values()] == [[3, 3], [3, 3], [1], [1]]
    times = [before, *(each[0][0] for each in counters.values()), time.perf_counter()]
    assert times == sorted(set(times))
    parts = model.getHostIpuLatency(), model.getComputeLatency(), model.getIpuHostLatency()
    assert model.getLatency() == pytest.approx(list(map(sum, zip(*parts, strict=True))))


def test_synthetic_data_replaces_the_inputs():
    options = poptorch.Options().deviceIterations(2).enableSyntheticData(True)
    model = poptorch.inferenceModel(lambda x, labels: (x, labels.add_(1)), options)
    given = torch.full((2,), 9)
    noise, labels = model(torch.full((2, 5000), 9.0), given)
    assert_close(torch.std_mean(noise), (torch.tensor(1.0), torch.tensor(0.0)), atol=0.05, rtol=0)
    assert (labels.tolist(), given.tolist()) == ([1, 1], [9, 9])
    assert model.getPerfCounters()["input"] == [[], []]


@pytest.mark.parametrize("by_environment", [False, True])
def test_a_profile_shows_ops_and_modules(by_environment, tmp_path, monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", "never")  # Each op keeps its own line.
    options = poptorch.Options().modelName("../net").autoRoundNumIPUs()
    if by_environment:
        engine = {"autoReport.all": "true", "autoReport.directory": str(tmp_path)}
        monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", json.dumps(engine))
    else:
        options.enableProfiling(tmp_path)
    net, x = nn.Sequential(nn.Sequential(nn.Linear(64, 64)), nn.Tanh()), torch.randn(64, 64)
    model, totals = poptorch.inferenceModel(net, options), []
    for _ in range(2):
        assert_close(model(x), net(x))
        summary = model.summary()
        totals.append(float(summary.partition("Profile: ")[2].split()[0]))
    assert 0 < totals[0] < totals[1]
    ops, _, modules = summary.partition("Time per op kind:")[2].partition("Time per module:")
    assert "ms  Tanh" in ops and "ms  0.0" in modules
    assert "Hints that had no effect: autoRoundNumIPUs" in summary
    (folder,) = tmp_path.iterdir()
    assert onnx.load(folder / "forward.onnx").graph.node[-1].name.startswith("1/")
    assert list(folder.glob("forward*.json"))


def test_a_profile_names_a_fused_kernel_by_its_main_work(tmp_path, monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", "always")
    model = poptorch.inferenceModel(
        lambda x: x.tanh() + 1, poptorch.Options().enableProfiling(tmp_path)
    )
    model(torch.randn(10_000))
    assert "ms  fused " in model.summary()
    assert (
        [folder.name for folder in tmp_path.iterdir()]
        == [model.options.model_name]
        == ["inference"]
    )


def test_an_exception_names_the_first_bad_op_and_spares_a_mask():
    def attention(x, mask):
        weights = (x.masked_fill(x > 5, -math.inf) + mask).softmax(0)
        roots = (x - 1).sqrt()
        return weights * roots.log1p()

    options = poptorch.Options()
    options.Precision.enableFloatingPointExceptions(True)
    model, mask = poptorch.inferenceModel(attention, options), torch.tensor([0, -math.inf, 0])
    x = torch.tensor([2.0, 3, 9])
    assert_close(model(x, mask), attention(x, mask))
    with pytest.raises(poptorch.Error, match=r"(?s)sqrt yields NaN.*roots = \(x - 1\)"):
        model(x - 2, mask)


def test_an_exception_in_the_backward_pass_names_its_line():
    class Net(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            roots = hidden.abs().sqrt()
            weights = roots.masked_fill(x > 5, -math.inf).softmax(0)
            return poptorch.identity_loss(weights * roots, "sum")

    options = poptorch.Options()
    options.Precision.enableFloatingPointExceptions(True)
    trainer = poptorch.trainingModel(Net(2, 2, bias=False), options)
    assert trainer(torch.tensor([1.0, 9])).isfinite()
    with pytest.raises(poptorch.Error, match=r"(?s)backward pass yields NaN.*roots = hidden"):
        trainer(torch.zeros(2))


def test_exceptions_leave_a_healthy_step_as_it_is():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.norm = nn.Embedding(5, 4), nn.BatchNorm1d(3)
            self.layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
            self.mask = nn.Transformer.generate_square_subsequent_mask(3)

        def forward(self, tokens):
            x = self.layer(self.norm(self.embed(tokens)) * torch.tensor(2.0), self.mask)
            x = nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
            return nn.functional.cross_entropy(x.flatten(1), tokens[:, 0])

    net, tokens = Net(), torch.randint(5, (2, 3))
    eager, options = copy.deepcopy(net), poptorch.Options()
    options.Precision.enableFloatingPointExceptions(True)
    poptorch.trainingModel(net, options)(tokens)
    eager(tokens).backward()
    torch.optim.SGD(eager.parameters(), lr=0.01).step()
    assert_close(net.state_dict(), eager.state_dict())


def test_only_new_shapes_count_toward_the_recompile_warning(recwarn):
    model = poptorch.inferenceModel(Custom(lambda m, x: torch.stack([*x]) * m.training))
    for switch in (model.eval, model.train):
        switch()
        for size in range(1, 6):
            model(torch.ones(size))
    assert not recwarn
    with pytest.warns(UserWarning, match="keeps recompiling"):
        model(torch.ones(6))


def test_tracepoints_do_nothing_unless_tracing_is_on(monkeypatch):
    monkeypatch.delenv("PVTI_OPTIONS", raising=False)
    channel, layer = poptorch.profiling.Channel("mine"), nn.Identity()
    with channel.tracepoint("block"):
        assert channel.instrument(layer, "forward") is layer
    assert "forward" not in vars(layer)


def test_a_summary_gives_the_memory_of_stages_whose_sizes_vary():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    poptorch.BeginBlock(model[0], ipu_id=0)
    poptorch.BeginBlock(model[2], ipu_id=1)
    options = poptorch.Options().deviceIterations(2).useDevices(["cpu:0", "cpu:1"])
    scorer = poptorch.inferenceModel(model, options)
    for rows in (4, 6):
        scorer(torch.ones(rows, 3))
    assert "Sizes that vary" in scorer.summary()
    assert len(re.findall(r"^Stage .* activations \d+ B", scorer.summary(), re.MULTILINE)) == 2
