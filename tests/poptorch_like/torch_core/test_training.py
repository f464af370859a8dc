import io

import pytest
import torch
from torch.testing import assert_close

from poptorch_like import torch_core as tc


def test_the_processes_are_those_of_torchrun(monkeypatch):
    tc.distrib_barrier()
    assert (tc.rank_distrib(), tc.num_distrib()) == (0, 0)
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert (tc.rank_distrib(), tc.num_distrib()) == (2, 3)


def test_add_metrics():
    assert tc.add_metrics(None, torch.tensor(2)) == {"last_metrics": [2]}
    assert tc.add_metrics([1], (2, 3)) == {"last_metrics": [1, 2, 3]}


def test_remove_module_load_spares_other_keys():
    assert tc.remove_module_load({"module.a": 1, "classifier.b": 2}) == {"a": 1, "classifier.b": 2}


def test_try_save_writes_a_stream_or_a_whole_file(tmp_path):
    state, stream = {"a": torch.ones(2)}, io.BytesIO()
    tc.try_save(state, file=stream)
    tc.try_save(state, tmp_path, "saved")
    with pytest.raises(TypeError, match="pickle"):
        tc.try_save({"a": (x for x in state)}, tmp_path, "saved")
    for source in (io.BytesIO(stream.getvalue()), tmp_path / "saved"):
        assert_close(torch.load(source), state)
