import re
import runpy
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.integration

EXAMPLE = Path(__file__).parents[3] / "examples" / "mixed_precision.py"


@pytest.mark.parametrize("network", ["cnn", pytest.param("transformer", marks=pytest.mark.slow)])
def test_each_mode_is_within_a_point_of_float32(network, monkeypatch, capsys, tmp_path):
    plot = tmp_path / "plot.png"
    monkeypatch.setattr(sys, "argv", ["example", "--network", network, "--plot", str(plot)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    full, *mixed = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert full > 95
    assert mixed == pytest.approx([full] * 3, abs=1)
    assert plot.stat().st_size
