"""In a kernel of one task, the workers divide each loop nest among themselves."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.compiler.backends.cpu.plan import Kernel
from poptorch_like.ops.ir.size import varies
from tests.oracle import assert_trains_as_eager

pytestmark = pytest.mark.usefixtures("_threads")


class Convolutions(nn.Module):
    """With whole numbers for weights and pixels, every order of summing gives the same result."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(32, 32, 3, padding=1)
        self.depthwise = nn.Conv2d(32, 32, 3, padding=1, groups=32)
        self.strided = nn.Conv2d(32, 48, 3, stride=2, padding=1)
        for weight in self.parameters():
            weight.data = torch.randint(-1, 2, weight.shape).float()

    def forward(self, x):
        x = x + F.relu6(self.depthwise(F.relu6(self.first(x))))
        return self.strided(x).sum((2, 3))


@pytest.fixture
def parts(monkeypatch):
    """The number of parts of each loop nest that is printed."""
    found, parts_of = [], Kernel.parts_of

    def recording(kernel, nest):
        found.append(parts_of(kernel, nest))
        return found[-1]

    monkeypatch.setenv("POPTORCH_CACHE_DIR", "")
    monkeypatch.setattr(Kernel, "parts_of", recording)
    return found


def is_divided_among_threads(parts):
    return any(varies(n) or n > 1 for n in parts) == (torch.get_num_threads() > 1)


def image(height, width):
    return torch.randint(-2, 3, (1, 32, height, width)).float()


@pytest.mark.parametrize("shape", [(32, 32), (27, 35)])
def test_each_layer_reads_what_all_workers_wrote_in_the_one_before(shape, parts):
    model = Convolutions()
    scorer = poptorch.inferenceModel(model)
    for _ in range(50):
        x = image(*shape)
        assert_close(scorer(x), model(x), rtol=0, atol=0)
    assert is_divided_among_threads(parts)


def test_images_whose_size_varies(parts):
    model = Convolutions()
    scorer = poptorch.inferenceModel(model)
    for height in (32, 30, 28, 24, 6, 2, 40, 33):
        x = image(height, 32)
        assert_close(scorer(x), model(x), rtol=0, atol=0)
    assert is_divided_among_threads(parts)


def test_training_on_one_image(parts):
    class Trained(nn.Module):
        def __init__(self):
            super().__init__()
            layers = [(nn.Conv2d(32, 32, 3, padding=1), nn.Tanh()) for _ in range(3)]
            self.net = nn.Sequential(*(layer for pair in layers for layer in pair))

        def forward(self, x):
            y = self.net(x)
            return y, F.mse_loss(y, x)

    assert_trains_as_eager(Trained(), [(torch.randn(1, 32, 24, 24),) for _ in range(3)])
    assert is_divided_among_threads(parts)
