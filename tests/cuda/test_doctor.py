import pytest

from poptorch_like.cli import doctor, main
from poptorch_like.runtime.devices import cuda


@pytest.fixture
def report(capsys):
    def run(*arguments):
        status = main(["doctor", *arguments])
        lines = capsys.readouterr().out.splitlines()
        return status, "\n".join(lines), [line.split()[1] for line in lines if line[:3] == "FIX"]

    return run


def test_a_sound_machine_passes_and_trains(report):
    status, text, faults = report()
    assert (status, faults) == (0, [])
    assert "CPUExecutionProvider" in text and "of eager PyTorch's" in text


def test_each_fault_comes_with_its_fix(report, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(cuda, "has_gpu", lambda: True)
    monkeypatch.setattr(cuda, "problem", lambda *_: "the driver is old; update it")
    monkeypatch.setattr(doctor, "_WHEELS", ("torch", "onnx"))
    status, text, faults = report("--device", "cuda")
    assert (status, faults) == (1, ["ONNX", "GPUs", "C", "Training"])
    assert "pip uninstall" in text and "Install gcc" in text
    assert "Cannot use cuda: the driver is old; update it" in text
