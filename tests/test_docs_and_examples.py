import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def python_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("page", list(filter(python_of, PAGES)), ids=lambda page: page.name)
@pytest.mark.integration
def test_a_pages_python_runs_without_a_warning(page, caplog):
    Path("page.py").write_text(python_of(page), "utf-8")
    runpy.run_path("page.py", run_name="__main__")
    # pytest also listens to torch's structured trace, which no user sees.
    assert not [each for each in caplog.records if each.name != "torch.__trace"]


@pytest.fixture
def accuracies(monkeypatch, capsys):
    """Runs an example, and returns the percentages that it prints."""

    def run(name):
        monkeypatch.setattr(sys, "argv", [name])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return [float(number) for number in re.findall(r"([\d.]+)%", capsys.readouterr().out)]

    return run


def test_the_demo_learns_the_digits(accuracies):
    assert accuracies("digits.py")[-1] > 97


@pytest.mark.slow
@pytest.mark.skipif(not FASHION_MNIST.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist_reaches_89_percent_and_the_plain_model_agrees(accuracies):
    compiled, plain = accuracies("fashion_mnist.py")
    assert compiled >= 89
    assert plain == pytest.approx(compiled, abs=0.015)  # One image may be a tie.
    assert Path("fashion_mnist_loss.png").stat().st_size
