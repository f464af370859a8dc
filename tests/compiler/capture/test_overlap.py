import pytest
import torch
from torch.testing import assert_close

import poptorch_like as poptorch

MODE = poptorch.OverlapMode.OverlapAccumulationLoop


def fed(x):
    return poptorch.set_overlap_for_input(x, MODE)


def sent(x):
    return poptorch.set_overlap_for_output(x, MODE)


def overlapping():
    options = poptorch.Options().setExecutionStrategy(poptorch.ShardedExecution())
    options.TensorLocations.numIOTiles(32)
    return options


def test_nested_inputs_and_outputs_pass_in_strict_mode():
    def model(pair):
        a, b = fed(pair)
        return sent({"sum": a + b["x"], "rest": [a * a]})

    pair = torch.randn(2), {"x": torch.randn(2)}
    assert_close(poptorch.inferenceModel(model, overlapping().strictMode())(pair), model(pair))


@pytest.mark.parametrize(
    ("model", "problem"),
    [
        (lambda x: fed(-x), "not a tensor input"),
        (lambda x: fed(x) + x, "only op applied to an input"),
        (lambda x: fed(x) + fed(x), "only op applied to an input"),
        (lambda x: -sent(x + 1), "not a tensor output"),
        (lambda x: (sent(y := -x), y), "returned twice"),
        (lambda x: (sent(-x),) * 2, "returned twice"),
    ],
)
def test_a_misplaced_hint_is_noted_and_in_strict_mode_refused(model, problem, caplog):
    x = torch.randn(2)
    assert_close(poptorch.inferenceModel(model, overlapping())(x), model(x))
    assert caplog.text.count(problem) == 1
    with pytest.raises(poptorch.Error, match=rf"(?s){problem}.*test_overlap\.py"):
        poptorch.inferenceModel(model, overlapping().strictMode())(x)
