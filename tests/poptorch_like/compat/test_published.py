"""Graphcore's published libraries, unchanged. Each needs old packages, so it gets a folder of its
own that comes first on the path. torch and all else are those that run the tests."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
REQUESTS = "requests==2.34.2 urllib3==2.8.1 certifi charset-normalizer==3.5.3"
PACKAGES = {
    "optimum": f"""
        optimum-graphcore==0.7.1 optimum==1.6.1 transformers==4.29.2 tokenizers==0.13.3
        huggingface_hub==0.16.4 typeguard==4.1.5 sentencepiece==0.2.3 {REQUESTS}
    """,
    "lightning": f"""
        pytorch-lightning==1.9.5 lightning-utilities==0.15.3 torchmetrics==0.11.4
        numpy==1.26.4 ml_dtypes==0.5.3 setuptools==80.9.0 transformers==4.29.2
        tokenizers==0.13.3 huggingface_hub==0.16.4 {REQUESTS}
    """,
}


@pytest.mark.parametrize("library", PACKAGES)
def test_it_runs_unchanged_and_follows_eager(library, tmp_path):
    install = [
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--no-compile",
        "--target",
        tmp_path / "site",
    ]
    subprocess.run([sys.executable, "-m", *install, *PACKAGES[library].split()], check=True)
    program = Path(__file__).with_name(f"{library}_program.py")
    path = os.pathsep.join(map(str, (tmp_path / "site", ROOT)))
    done = subprocess.run(
        [sys.executable, "-m", "poptorch_like", "run", program],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert done.returncode == 0, done.stderr[-5000:]
