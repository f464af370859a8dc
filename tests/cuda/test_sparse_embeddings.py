"""A sparse embedding's update, in generated kernels that write to the table in place."""

import pytest

from tests.cuda.test_engine import computing  # noqa: F401
from tests.poptorch_like.optim.test_sparse_embeddings import OPTIMIZERS, Lookup, Run


@pytest.mark.usefixtures("computing")
@pytest.mark.parametrize("name", ["SGD", "SparseAdam"])
def test_an_update_touches_only_its_rows(name):
    run = Run(OPTIMIZERS[name], Lookup(padding_idx=-2))
    run.step()
    run.assert_costs_only_its_rows()
    assert "CUDAExecutionProvider" in run.trainer.summary()
