import copy
import os
import shutil
import threading
import time

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch_like as poptorch
from poptorch_like import _torch
from poptorch_like.cli import main
from poptorch_like.compiler import pipeline
from poptorch_like.compiler.backends.cpu.c import toolchain
from poptorch_like.ops import registry
from poptorch_like.runtime import archive
from poptorch_like.runtime.cache import Cache
from tests import models
from tests.oracle import Loss, assert_trains_as_eager, eager_step


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("POPTORCH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("POPTORCH_FUSION", "never")
    return tmp_path / "cache"


def entries(folder):
    return sorted(folder.glob("*.poptorch-cache"))


def outcome(executor):
    return next(line for line in executor.summary().splitlines() if line.startswith("Cache: "))[7:]


def trained(model, rows=6, **arguments):
    """What the cache did for a run that is checked against eager."""
    return outcome(assert_trains_as_eager(model, models.batches(2, rows), **arguments))


def through(function):
    return Loss(models.Custom(lambda self, x: function(self.fc(x))))


def forbid(monkeypatch, owner, *names):
    for name in names:
        monkeypatch.setattr(owner, name, lambda *_, name=name: pytest.fail(f"{name} ran"))


def test_new_weights_and_a_new_rate_hit_and_skip_all_but_the_forward_trace(monkeypatch):
    assert trained(models.normed()) == "miss; the cache was empty"
    forbid(monkeypatch, pipeline, "build_executable")
    forbid(monkeypatch, pipeline.Pipeline, "optimize")
    forbid(monkeypatch, _torch, "run_backward")
    faster = lambda parameters: torch.optim.SGD(parameters, lr=0.2, momentum=0.5)  # noqa: E731
    assert trained(models.normed(), make_optimizer=faster) == "hit"


def test_the_summary_names_the_part_that_missed(monkeypatch):
    trained(models.linear())
    assert trained(models.linear(), rows=5).endswith("in: input shapes, traced code")
    assert trained(models.linear(), make_optimizer=torch.optim.Adam).endswith("in: optimizer")
    options = poptorch.Options().outputMode(poptorch.OutputMode.All)
    assert trained(models.linear(), options=options).endswith("in: options")
    assert trained(models.linear(), options=poptorch.Options().randomSeed(3)) == "hit"
    monkeypatch.setenv("POPTORCH_FUSION", "auto")
    assert trained(models.linear()).endswith("in: kernel compiler")
    monkeypatch.setenv("POPTORCH_FUSION", "never")
    threads = torch.get_num_threads()
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads + 1)
    assert trained(models.linear()).endswith("in: devices and threads")


def scaled_backward(factor):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * factor

    return Scale.apply


def hooked(factor):
    def run(x):
        x.register_hook(lambda grad: grad * factor)
        return x

    return run


def node_hooked(factor):
    def run(x):
        x.grad_fn.register_prehook(lambda grads: (grads[0] * factor,))
        return x

    return run


def unpacked(factor):
    def run(x):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t * factor):
            return x.sin()

    return run


def one_product_unrecorded(which):
    def run(x):
        x = x.clone()
        for factor in (2, 3):
            with torch.set_grad_enabled(factor != which):
                x.mul_(factor)
        return x

    return run


EDITS = {
    "function": lambda n: (torch.sin, torch.cos)[n - 2],
    "constant": lambda n: lambda x: n * x.cos(),
    "plain tensor": lambda n: lambda x, t=torch.tensor([1.0, 2.0, n]): x * t,  # noqa: B008
    "custom backward": scaled_backward,
    "tensor hook": hooked,
    "node hook": node_hooked,
    "saved tensor hook": unpacked,
    "no_grad": one_product_unrecorded,
    "checkpoint": lambda n: lambda x: checkpoint(lambda y: (n * y).sin(), x, use_reentrant=False),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=list(EDITS))
def test_an_edit_misses_and_its_undoing_hits(edit):
    outcomes = [trained(through(edit(n))) for n in (2, 3, 2)]
    assert outcomes[1:] == ["miss; the nearest entry differs in: traced code", "hit"]


def test_a_hook_on_a_weight_is_part_of_the_key():
    for factor in (2, 3):
        model, batch = models.linear(), models.batch()
        reference = copy.deepcopy(model)
        for each in (model, reference):
            each.net.weight.register_hook(lambda grad, factor=factor: grad * factor)
        poptorch.trainingModel(model)(*batch)
        eager_step(reference, torch.optim.SGD(reference.parameters(), lr=0.01), *batch)
        assert_close(model.state_dict(), reference.state_dict())


def test_a_submodules_mode_and_a_frozen_weight_miss():
    trained(models.normed())
    model = models.normed()
    model.net[1].eval()
    assert trained(model).startswith("miss")
    model.net[0].weight.requires_grad_(False)
    assert trained(model).startswith("miss")


def test_an_operator_that_the_user_named_is_stored_as_it_stands(monkeypatch, tmp_path):
    def total(g, x):
        return g.op("::ReduceSum", [x, g.full((1,), 1, torch.int64)], (2, 1)) * x

    monkeypatch.setitem(registry.RULES, torch.ops.aten.sin.default, total)
    x = torch.randn(2, 3)
    poptorch.inferenceModel(torch.sin).compile(x)
    executor = poptorch.inferenceModel(torch.sin)
    executor.compileAndExport(tmp_path / "file", x)
    assert outcome(executor) == "hit"
    assert_close(poptorch.load(tmp_path / "file")(x), x.sum(1, keepdim=True) * x)


FACTOR = 2.0


def test_what_a_users_lowering_refers_to_is_part_of_the_key(monkeypatch):
    x = torch.randn(3)
    monkeypatch.setitem(registry.RULES, torch.ops.aten.sin.default, lambda g, x: x * FACTOR)
    for factor, expected in ((2.0, "miss"), (3.0, "miss"), (2.0, "hit")):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        executor = poptorch.inferenceModel(torch.sin)
        assert_close(executor(x), x * factor)
        assert outcome(executor).startswith(expected)


def test_moved_code_hits_and_errors_point_at_its_new_line():
    for file, blank in (("old.py", 0), ("new.py", 7)):
        scope = {}
        exec(compile("\n" * blank + "def pick(x, i):\n return x[i]", file, "exec"), scope)
        executor = poptorch.inferenceModel(scope["pick"])
        with pytest.raises(IndexError, match=f"{file}:{blank + 2}"):
            executor(torch.ones(3), torch.tensor([5]))
    assert outcome(executor) == "hit"


def flip_a_byte(data):
    return data[:200] + bytes([data[200] ^ 1]) + data[201:]


@pytest.mark.parametrize("damage", [lambda data: data[:-40], flip_a_byte, lambda data: b"other"])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    trained(models.linear())
    (entry,) = entries(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    assert [trained(models.linear()) for _ in "12"] == ["miss; its entry was damaged", "hit"]


def test_another_keys_entry_is_not_run(folder):
    trained(through(torch.sin))
    (sine,) = entries(folder)
    trained(through(torch.cos))
    (cosine,) = set(entries(folder)) - {sine}
    shutil.copy(sine, cosine)
    assert trained(through(torch.cos)).startswith("miss")


def test_a_folder_that_cannot_be_written_costs_a_warning(folder):
    folder.write_text("a file in the folder's place")
    with pytest.warns(UserWarning, match="could not be cached"):
        trained(models.linear())


def test_a_full_disk_costs_a_warning_and_leaves_nothing(folder, monkeypatch):
    def fill(file, *_):
        file.write(b"PK")
        raise OSError("No space left on device")

    monkeypatch.setattr(archive, "write", fill)
    with pytest.warns(UserWarning, match="No space left"):
        trained(models.linear())
    assert [path.name for path in folder.iterdir()] == [".locks"]


def test_what_a_killed_writer_left_is_ignored_and_later_removed(folder):
    trained(models.linear())
    (entry,) = entries(folder)
    partial = entry.rename(f"{entry}.0123{archive.PARTIAL}")
    os.utime(partial, (0, 0))
    assert trained(models.linear()) == "miss; the cache was empty"
    assert not partial.exists()


def test_of_several_that_want_one_entry_one_compiles(monkeypatch):
    builds, build = [], pipeline.build_executable

    def slow(*arguments):
        builds.append(time.sleep(0.3))
        return build(*arguments)

    monkeypatch.setattr(pipeline, "build_executable", slow)
    trainers, batch = [poptorch.trainingModel(models.linear()) for _ in range(3)], models.batch()
    threads = [threading.Thread(target=trainer, args=batch) for trainer in trainers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(builds) == 1
    assert sorted(outcome(trainer)[:3] for trainer in trainers) == ["hit", "hit", "mis"]


def test_the_least_recently_used_entry_goes_first(folder, monkeypatch):
    trained(models.linear(), rows=2)
    megabytes = 2.5 * entries(folder)[0].stat().st_size / 2**20
    monkeypatch.setenv("POPTORCH_CACHE_MAX_MB", f"{megabytes:f}")
    outcomes = [trained(models.linear(), rows)[:3] for rows in (3, 2, 4, 2, 3)]
    assert outcomes == ["mis", "hit", "mis", "hit", "mis"]
    assert len(entries(folder)) == 2


def test_kernels_outlive_their_folder_but_are_not_taken_from_a_shared_cache(
    folder, tmp_path, monkeypatch
):
    monkeypatch.setenv("POPTORCH_FUSION", "always")
    trained(models.linear())
    folder.chmod(0o777)
    assert "optimized again" in trained(models.linear())
    folder.chmod(0o755)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    forbid(monkeypatch, toolchain, "build")
    trainer = assert_trains_as_eager(models.linear(), models.batches(2))
    assert outcome(trainer) == "hit"
    assert "Kernel" in trainer.summary()


def test_a_hit_can_be_saved(tmp_path):
    trained(models.normed())
    trainer, batch = assert_trains_as_eager(models.normed(), models.batches(1)), models.batch()
    trainer.save(tmp_path / "file")
    assert outcome(trainer) == "hit"
    assert_close(poptorch.load(tmp_path / "file")(*batch), trainer(*batch), rtol=0, atol=0)


def test_the_command_lists_measures_and_clears_only_entries(folder, capsys):
    trained(models.linear())
    (entry,) = entries(folder)
    (folder / "notes.txt").write_text("mine")
    for action, expected in (("list", entry.name), ("size", "1 entries"), ("clear", "Removed 1")):
        assert main(["cache", action]) == 0
        assert expected in capsys.readouterr().out
    assert not entry.exists()
    assert (folder / "notes.txt").exists()


def test_an_entry_above_the_limit_evicts_no_other(folder, monkeypatch):
    monkeypatch.setenv("POPTORCH_CACHE_MAX_MB", "0.01")
    cache, small, large = Cache(folder), {"graph": "0a"}, {"graph": "0b"}
    cache.write(small, {}, {})
    os.utime(entries(folder)[0], (0, 0))
    cache.write(large, {}, {"data": os.urandom(20_000)})
    assert cache.read(small) and not cache.read(large)
