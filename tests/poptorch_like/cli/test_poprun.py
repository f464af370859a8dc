"""`run` with PopRun's flags. Its processes talk on loopback."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from poptorch_like.cli import main

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[3]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.offsets = nn.Linear(3, 2), nn.Parameter(torch.randn(4, 1, 2))

    def forward(self, x):
        return (self.layer(x) + self.offsets).square().mean()


def joint_batches():
    return torch.randn(3, 8, 3, generator=torch.Generator().manual_seed(5))


def test_two_instances_end_with_the_weights_of_one_process_on_the_joint_batch(tmp_path):
    flags = ["-vv", "--num-instances=2", "--num-replicas", "4", "--only-output-from-instance=0"]
    flags += ["--vipu-partition=p", "--mpi-local-args= -x PATH -x GREETING=hello"]
    program = ["python3", Path(__file__).with_name("popdist_program.py"), tmp_path, "--n", "-m"]
    done = subprocess.run(
        [sys.executable, "-m", "poptorch_like", "run", *flags, *program],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert (done.returncode, done.stdout) == (1, "instance 0 hello ['--n', '-m']\n"), done.stderr
    assert "The second instance fails at the end." in done.stderr
    assert done.stderr.endswith("Instance 1 ended with status 1.\n")

    torch.manual_seed(1)
    model, losses = Net(), []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for x in joint_batches():
        optimizer.zero_grad()
        losses.append(model(x.view(4, 2, 3)))
        losses[-1].backward()
        optimizer.step()
    for instance in range(2):
        expected = {
            "weights": model.state_dict(),
            "losses": losses,
            "replicas": [2, 4],
            "ranks": [instance, 2, instance, 2 * instance],
            "sums": [torch.tensor([3, 20]), torch.tensor([3.0, 20])],
            "averages": [torch.tensor([1, 10]), torch.tensor(60000.0).half()],
            "gathered": [torch.tensor([[0], [1], [1]]), torch.tensor([1, 2])],
            "broadcast": torch.tensor([2, 10]).bfloat16(),
            "is_on_loopback": True,
            "executed": 7 * instance,
        }
        assert_close(torch.load(tmp_path / f"{instance}.pt"), expected)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a script in this process, which is afterwards as it was."""
    for name in ("argv", "path", "meta_path"):
        monkeypatch.setattr(sys, name, [*getattr(sys, name)])
    script = tmp_path / "script.py"
    script.write_text(
        "import os; from poptorch_like.compat import popdist as p\n"
        "print(p.isPopdistEnvSet(), p.poptorch.Options().replication_factor,"
        " p.getNumIpusPerReplica(), p.poptorch.Options().cache_dir)"
    )
    with mock.patch.dict(os.environ):
        yield lambda flags: main(["run", *flags.split(), str(script)])


@pytest.mark.parametrize(
    ("flags", "printed"),
    [
        ("--numa-aware yes --host localhost --offline-mode=no", "False 1 1 None"),
        ("--num-replicas 4 --ipus-per-replica 2 --executable-cache-path /c", "True 4 2 /c"),
    ],
)
def test_one_instance_runs_in_this_process(run, flags, printed, capsys):
    assert run(flags) == 0
    assert capsys.readouterr().out == printed + "\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-instances 2 --num-replicas 3", "multiple of --num-instances"),
        ("--host a,b", "--host a,b is not supported"),
        ("--offline-mode yes", "--offline-mode is not supported"),
        ("--import-config c.yml", "--import-config is not supported"),
        ("--only-output-from-instance 1", "only 1 will run"),
    ],
)
def test_a_job_that_cannot_run_is_refused(run, flags, message, capsys):
    assert run(flags) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["--num-instances=0", "--no-such-flag"])
def test_a_bad_flag_is_named(run, flags, capsys):
    with pytest.raises(SystemExit):
        run(flags)
    assert flags.partition("=")[0] in capsys.readouterr().err
