"""`POPTORCH_DUMP_DIR` gets each step of a compilation."""

import re
from pathlib import Path

import onnx
import pytest
import torch

import poptorch_like as poptorch
from tests import models


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("POPTORCH_DUMP_DIR", str(tmp_path / "dump"))
    monkeypatch.setenv("POPTORCH_FUSION", "always")
    return tmp_path / "dump"


def assert_has_every_shape(path):
    graph = onnx.load(path).graph
    described = (*graph.input, *graph.output, *graph.value_info)
    shapes = {value.name for value in described if value.type.tensor_type.HasField("shape")}
    assert {name for node in graph.node for name in node.output} <= shapes


def test_a_dump_has_the_fx_graph_each_pass_the_source_and_the_final_programs(folder):
    poptorch.trainingModel(models.normed())(*models.batch())
    text = (folder / "training.fx.py").read_text()
    compile(text, "training.fx.py", "exec")
    assert '"f32[6, 5]" = torch.ops.aten.tanh.default(' in text
    assert "oracle.py" in text
    steps = sorted(path.name for path in folder.glob("training.gradient.*.txt"))
    assert steps[0] == "training.gradient.00-lower.txt"
    assert any(step.endswith("-join_sums.txt") for step in steps)
    assert "MatMul(" in (folder / steps[0]).read_text()
    assert "Kernel(" in (folder / steps[-1]).read_text()
    assert "for (" in (folder / "training.kernels.c").read_text()
    for program in ("gradient", "update"):
        assert_has_every_shape(folder / f"training.{program}.final.onnx")


def test_an_offline_cuda_target_is_dumped(folder):
    options = poptorch.Options().useOfflineIpuTarget().useDevices(["cuda"])
    poptorch.trainingModel(models.normed(), options).compile(*models.batch())
    assert (folder / "training.fx.py").exists()
    assert len(list(folder.glob("training.gradient.*.txt"))) > 3
    assert_has_every_shape(folder / "training.gradient.final.onnx")


def test_a_second_compilation_keeps_the_first_dump_and_is_not_taken_from_the_cache(
    folder, tmp_path
):
    options = poptorch.Options().enableExecutableCaching(str(tmp_path / "cache"))
    for _ in range(2):
        poptorch.inferenceModel(torch.nn.Tanh(), options)(torch.ones(3))
    finals = sorted(path.name for path in folder.glob("*.final.onnx"))
    assert finals == ["inference-2.forward.final.onnx", "inference.forward.final.onnx"]


def test_a_folder_that_cannot_be_written_is_an_error(folder):
    folder.write_text("a file")
    with pytest.raises(poptorch.Error, match="POPTORCH_DUMP_DIR"):
        poptorch.inferenceModel(torch.nn.Tanh())(torch.ones(3))


def test_symbolic_sizes_show_in_the_dump(tmp_path, monkeypatch):
    monkeypatch.setenv("POPTORCH_DUMP_DIR", str(tmp_path))
    options = poptorch.Options().varyingDimensions(x=0)
    poptorch.inferenceModel(lambda x: x.tanh(), options)(torch.ones(5, 3))
    assert "float32[s0, 3] = Tanh" in next(tmp_path.glob("*00-lower.txt")).read_text()


def test_the_architecture_page_quotes_a_real_dump_and_real_paths(tmp_path, monkeypatch):
    root = Path(__file__).parents[2]
    page = (root / "docs/architecture.md").read_text()
    paths = re.findall(r"\b(?:options|ops|compiler|runtime|poptorch_like)/[\w/]*(?:\.py)?", page)
    assert [path for path in paths if not (root / path).exists()] == []

    monkeypatch.setenv("POPTORCH_DUMP_DIR", str(tmp_path))
    monkeypatch.setenv("POPTORCH_FUSION", "always")
    section = page.partition("## One model")[2].partition("\n## ")[0]
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], {"__name__": "page"})
    dump = "".join(file.read_text() for file in tmp_path.iterdir() if file.suffix != ".onnx")
    quoted = "".join(re.findall(r"```text\n(.*?)```", section, re.DOTALL)).splitlines()
    assert [part for line in quoted for part in line.split("...") if part not in dump] == []
