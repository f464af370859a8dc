"""Complex tensors and Fourier transforms follow eager PyTorch, gradients included."""

import functools

import pytest
import torch
from torch import fft, nn
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.oracle import Loss, assert_trains_as_eager, sgd
from tests.sweep.compare import Status, compare


def writes_through_views(z, x):
    a, b, c = z.clone(), z.clone(), x[:, :4].clone()
    a.imag.mul_(x)
    conjugate = b.conj()
    conjugate[1] = z[0] * 2j
    b[2].add_(1j)
    torch.view_as_complex(c.view(3, 2, 2)).mul_(z[:, :2])
    return a, b, conjugate * 1, conjugate.imag, c, z.conj().as_strided((2, 2), (1, 2)) * 1


CASES = {
    "arithmetic": lambda z, x: (z * z - x / z + 2j) / (1 - z) * x + z.conj() ** 3 + z**-2,
    "functions": lambda z, x: (z.exp(), z.log(), z.sqrt(), z.tanh(), z.sin(), z.sgn(), z**1.5j),
    "parts": lambda z, x: (z.abs(), z.angle(), z.real * z.conj().imag, torch.polar(x, x)),
    "matmuls": lambda z, x: (z @ z.mH, torch.einsum("ab,cb->ca", z, z), z[0].vdot(z[1])),
    "moves": lambda z, x: torch.cat([z.flip(0)[:, 1::2], z.where(x > 0, 2j)], 1).cumsum(1).mean(0),
    "casts": lambda z, x: (z.cdouble(), x.cfloat(), z.bool(), z == z.conj(), torch.ones_like(z)),
    "filled": lambda z, x: torch.full((2,), z.detach()[0, 0]) * x[0, 0],
    "weighted-covariance": lambda z, x: z.cov(aweights=x[0].detach().abs()),
    "writes": writes_through_views,
    "extremes": lambda z, x: ((z * 1e30) / (z.flip(0) * 1e30), (z * 1e30).abs(), (0 * z).abs()),
}


@pytest.mark.parametrize("function", CASES.values(), ids=list(CASES))
def test_operators_follow_eager(function, monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", "never")
    z, x = torch.randn(3, 5, dtype=torch.complex64), torch.randn(3, 5)
    outcome = compare(function, (z.requires_grad_(), x.requires_grad_()), backward=True)
    assert outcome.status == Status.PASS, outcome.detail


@pytest.mark.parametrize(
    "length", [1, 12, 400, 1031, pytest.param(135 * 135, marks=pytest.mark.slow)]
)
def test_transforms_of_short_long_and_prime_lengths(length, monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", "never")

    def transforms(x):
        half = fft.rfft(x, norm="ortho")
        return half, fft.irfft(half * 1j, length, norm="ortho"), fft.ifft2(x, norm="ortho")

    outcome = compare(transforms, (torch.randn(2, length, requires_grad=True),), backward=True)
    assert outcome.status == Status.PASS, outcome.detail


class LogMel(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.head = nn.Conv1d(1, 1, 3), nn.Linear(8, 2)
        self.register_buffer("window", torch.hann_window(400))
        self.register_buffer("filters", torch.rand(8, 201))

    def forward(self, audio):
        audio = self.gain(audio[:, None])[:, 0]
        spectrum = torch.stft(audio, 400, 160, window=self.window, return_complex=True)
        mel = (self.filters @ spectrum.abs() ** 2).clamp(min=1e-10).log10()
        return self.head(mel.mean(-1))


def test_a_log_mel_front_end_trains_at_lengths_that_vary():
    batches = [(torch.randn(2, n), torch.randn(2, 2)) for n in (1600, 2000, 1111)]
    trainer = assert_trains_as_eager(
        Loss(LogMel()), batches, functools.partial(torch.optim.SGD, lr=0.005)
    )
    assert len(trainer._traces.entries) == 2


def test_istft_undoes_stft():
    def round_trip(x, window):
        return torch.istft(x.stft(16, window=window, return_complex=True) * 1j, 16, window=window)

    arguments = torch.randn(2, 64, requires_grad=True), torch.hann_window(16)
    outcome = compare(round_trip, arguments, backward=True)
    assert outcome.status == Status.PASS, outcome.detail
    with pytest.raises(poptorch.Error, match="overlap"):
        poptorch.inferenceModel(round_trip)(torch.randn(2, 64), torch.zeros(16))


class Spectral(nn.Module):
    """A Fourier layer with a complex parameter, a complex buffer and one that it writes."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 2, 3, dtype=torch.complex64))
        self.register_buffer("turns", torch.polar(torch.ones(5), torch.randn(5)))
        self.register_buffer("total", torch.zeros((), dtype=torch.complex64))

    def forward(self, z):
        kept = torch.zeros_like(z)
        kept[..., :3] = torch.einsum("bix,iox->box", z[..., :3], self.weight)
        self.total += kept.detach().mean()
        return fft.irfft(kept * self.turns)


def spectral_batches():
    return [(torch.randn(4, 2, 5, dtype=torch.complex64), torch.randn(4, 2, 8)) for _ in range(3)]


class OwnAdam(torch.optim.Adam):
    def step(self):
        super().step()


@pytest.mark.parametrize(
    "optimizer",
    [
        sgd,
        torch.optim.AdamW,
        OwnAdam,
        functools.partial(torch.optim.Adagrad, initial_accumulator_value=1),
    ],
)
def test_complex_parameters_buffers_and_arguments_train(optimizer):
    assert_trains_as_eager(Loss(Spectral()), spectral_batches(), optimizer)


def test_a_step_with_complex_weights_is_saved_and_exported(tmp_path):
    batch = spectral_batches()[0]
    trainer = poptorch.trainingModel(Loss(Spectral()))
    trainer(*batch)
    trainer.save(tmp_path / "model.poptorch")
    trainer.exportStep(tmp_path / "step")
    expected = trainer(*batch)
    assert_close(poptorch.load(tmp_path / "model.poptorch")(*batch), expected)
    trainer.importState(tmp_path / "step" / "state.safetensors")
    assert_close(trainer(*batch), expected)


def test_a_lazy_conjugate_is_read_by_its_values():
    compiled, z = poptorch.inferenceModel(lambda z: z * z), torch.randn(4, dtype=torch.complex64)
    for each in (z, z, z, z.conj()):
        assert_close(compiled(each), each * each)


def test_an_operator_without_a_complex_rule_is_refused():
    with pytest.raises(poptorch.UnsupportedOpError, match="on complex tensors"):
        poptorch.inferenceModel(lambda z: z.cumprod(0))(torch.randn(4, dtype=torch.complex64))


def test_a_loop_carries_a_complex_state():
    def rotate(z, turn):
        return poptorch.for_loop(6, lambda state: [state * turn + 1j], [z])[0]

    z, turn = torch.randn(2, 4, dtype=torch.complex64).unbind()
    outcome = compare(rotate, (z.requires_grad_(), turn.requires_grad_()), backward=True)
    assert outcome.status == Status.PASS, outcome.detail


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_a_saved_step_keeps_a_lazy_conjugate_and_either_precision(tmp_path, dtype):
    model = Spectral()
    model.weight = nn.Parameter(model.weight.detach().to(dtype))
    turns = model.turns.to(dtype).conj()
    model.turns, model.total = turns, model.total.to(dtype)
    z, target = spectral_batches()[0]
    batch, model = (z.to(dtype), target.to(dtype.to_real())), Loss(model)
    trainer = poptorch.trainingModel(model, optimizer=torch.optim.Adam(model.parameters(), 0.1))
    trainer(*batch)
    trainer.save(tmp_path / "model.poptorch")
    trainer.exportStep(tmp_path / "step")
    loaded = poptorch.load(tmp_path / "model.poptorch")
    expected = [trainer(*batch) for _ in range(2)]
    assert_close([loaded(*batch) for _ in expected], expected)
    turns.zero_()
    trainer.importState(tmp_path / "step")
    assert_close([trainer(*batch) for _ in expected], expected)


@pytest.mark.parametrize(
    "view",
    [torch.t, torch.adjoint, torch.conj, lambda z: z.conj().imag],
    ids=["T", "H", "conj", "imag"],
)
def test_a_view_of_a_complex_constant_is_guarded_by_its_values(view):
    base, z = torch.randn(2, 3, 3, dtype=torch.complex128)
    constant = view(base)
    compiled = poptorch.inferenceModel(lambda z: z * constant)
    for factor in (1, 1, 2):
        base.data.mul_(factor)
        assert_close(compiled(z), z * constant)


@pytest.mark.parametrize("name", ["Adam", "RMSprop"])
def test_an_eager_step_treats_the_two_parts_as_torch_does(name):
    start = torch.randn(3, 2, dtype=torch.complex64)
    ours, theirs = nn.Parameter(start.clone()), nn.Parameter(start.clone())
    for weight, module in ((ours, poptorch.optim), (theirs, torch.optim)):
        optimizer = getattr(module, name)([weight], lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            weight.abs().square().sum().backward()
            optimizer.step()
    assert_close(ours, theirs)
