"""An optimizer's own step, between programs that are queued on a stream."""

import pytest

from tests.cuda.test_engine import computing  # noqa: F401
from tests.poptorch_like.optim.test_own_step import HOOKS, Run, adagrad


@pytest.mark.usefixtures("computing")
def test_the_step_and_the_hooks_wait_for_the_gradients():
    run = Run(adagrad, iterations=2, accumulation=2)
    run.both(HOOKS["accumulated"])
    run.step()
    assert "CUDAExecutionProvider" in run.trainer.summary()
