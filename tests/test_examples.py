"""Runs every example at a small size, but those that have a test of their own."""

import re
import runpy
import struct
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.integration

FOLDER = Path(__file__).parent.parent / "examples"
TESTED_ELSEWHERE = {"digits.py", "mixed_precision.py"}
TESTED_ELSEWHERE |= {"finetune_gpt2.py", "finetune_lora.py", "finetune_text.py"}
TESTED_ELSEWHERE |= {"with_lightning.py", "with_trainer.py"}
EXAMPLES = sorted({path.name for path in FOLDER.glob("*.py")} - TESTED_ELSEWHERE)
SMALL_SIZES = {
    "fashion_mnist.py": "--data . --epochs 1",
    "recipes.py": "--data . --epochs 1",
}
LEARNERS = {"config_file.py", "ctc_decoding.py", "custom_op.py"}
LAST_WORDS = {"control_flow.py": "From 0: 1 2 3\nFrom 1: 2 3 4\nFrom 2: 0 0 0\n"}


def write_noise_as_fashion_mnist():
    for split, count in (("train", 640), ("t10k", 100)):
        for name, shape, top in (("images", (count, 28, 28), 256), ("labels", (count,), 10)):
            header = struct.pack(f">4B{len(shape)}I", 0, 0, 8, len(shape), *shape)
            data = torch.randint(top, shape, dtype=torch.uint8).numpy().tobytes()
            Path(f"{split}-{name}-idx{len(shape)}-ubyte").write_bytes(header + data)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(sys, "argv", [name, *SMALL_SIZES.get(name, "").split()])
    # Building kernels would take longer than these few steps.
    monkeypatch.setenv("POPTORCH_FUSION", "never")
    write_noise_as_fashion_mnist()
    runpy.run_path(str(FOLDER / name), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.endswith(LAST_WORDS.get(name, "\n"))
    assert not re.search(r"\bnan\b", printed)
    if name in LEARNERS:
        first, *_, last = map(float, re.findall(r"loss ([\d.]+)", printed))
        assert last < first / 10
