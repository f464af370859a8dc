"""The committed project installs and trains outside the checkout, without its extras."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
TRAIN = """
import sys
for extra in ("sklearn", "matplotlib", "onnxscript", "onnx_ir", "transformers", "pytest", "scipy"):
    sys.modules[extra] = None

import torch
import poptorch_like as poptorch

class Model(torch.nn.Linear):
    def forward(self, x):
        return poptorch.identity_loss(super().forward(x).square(), "mean")

trainer, x = poptorch.trainingModel(Model(256, 256)), torch.randn(64, 256)
assert trainer(x) > trainer(x)
print(poptorch.ops.__file__)
"""
# It never imports the package, so torch has to find the backend by its entry point.
COMPILE = """
import sys
import torch

layer, x = torch.nn.Linear(8, 4), torch.randn(2, 8)
torch.testing.assert_close(torch.compile(layer, backend="poptorch_like")(x), layer(x))
print(sys.modules["poptorch_like.dynamo.backend"].__file__)
"""


def python(*arguments, **options):
    command = [sys.executable, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    clone = tmp_path_factory.mktemp("clone")
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    python("-m", "build", "--no-isolation", cwd=clone)
    (wheel,), (sdist,) = clone.glob("dist/*.whl"), clone.glob("dist/*.tar.gz")
    plain = tmp_path_factory.mktemp("plain")  # As Git on Windows checks it out.
    subprocess.run(
        ["git", "clone", "--quiet", "-c", "core.symlinks=false", ROOT, plain], check=True
    )
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}", "no symlinks": plain}


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git", "no symlinks"])
def test_installs_and_trains(sources, kind, tmp_path):
    site = tmp_path / "site"
    offline = ("--no-deps", "--no-index", "--no-build-isolation")
    python("-m", "pip", "install", *offline, "--target", site, sources[kind], cwd=tmp_path)
    assert {path.name for path in site.iterdir() if not path.suffix} == {"bin", "poptorch_like"}
    assert (site / "poptorch_like" / "py.typed").exists()
    environment = os.environ | {"PYTHONPATH": str(site), "POPTORCH_FUSION": "always"}
    for program in (TRAIN, COMPILE):
        imported = python("-W", "error::UserWarning", "-c", program, cwd=tmp_path, env=environment)
        assert Path(imported.strip()).is_relative_to(site)
    (entry_points,) = site.glob("*.dist-info/entry_points.txt")
    assert "[torch_dynamo_backends]" in entry_points.read_text()
