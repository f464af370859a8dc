"""Equal layers are planned and built once."""

import torch
from torch import nn

from poptorch_like.compiler.backends.cpu.c import toolchain
from poptorch_like.compiler.backends.cpu.statements import Statement
from tests.oracle import Loss, assert_trains_as_eager


def test_more_layers_take_no_more_analyses_and_no_more_functions(monkeypatch):
    analysed, functions = [], []
    analyse, build = Statement.analyse, toolchain.build

    def counting_build(sources, *args, **kwargs):
        functions.append("".join(sources).count("JobQueue *queue) {"))
        return build(sources, *args, **kwargs)

    monkeypatch.setenv("POPTORCH_FUSION", "always")
    monkeypatch.setattr(toolchain, "build", counting_build)
    monkeypatch.setattr(Statement, "analyse", lambda *args: analysed.append(analyse(*args)))
    counts = []
    for depth in (4, 8):
        layers = (nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Tanh()) for _ in range(depth))
        model, batch = Loss(nn.Sequential(*layers)), tuple(torch.randn(2, 5, 6))
        assert_trains_as_eager(model, [batch], rtol=1e-4, atol=1e-5)  # It is deep and narrow.
        counts.append((len(analysed), functions.pop()))
        analysed.clear()
    assert counts[0] == counts[1] and all(counts[0])
