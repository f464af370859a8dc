"""Discrete Fourier transforms, as small matmuls, which every back end and every export can run."""

import math

import torch

from poptorch_like.ops.complex.pairs import Complex, lowers_complex, part_type
from poptorch_like.ops.ir import Builder, Value
from poptorch_like.ops.ir.size import ceiling_divide
from poptorch_like.ops.registry import Lowering, aten

_SHORT = 128
"""Up to this length, one matmul is quicker than two with their transposes."""
_LONG_PRIME = 1024
"""From this length, a prime one is computed as a convolution, not from a square table."""


def _roots(exponents: torch.Tensor, length: int) -> torch.Tensor:
    """The powers of the root of unity that a forward transform of `length` entries uses."""
    angles = (exponents % length).double() * (-2 * math.pi / length)
    # Whole quarter turns are exact, so a part that is zero in theory is zero here.
    parts = (x.where(x.abs() > 1e-15, 0) for x in (angles.cos(), angles.sin()))
    return torch.complex(*parts)


def _constant(g: Builder, table: torch.Tensor, like: Complex) -> Complex:
    parts = (table.real, table.imag)
    return Complex(*(g.constant(x.to(like.re.dtype).contiguous()) for x in parts))


def _resized(g: Builder, rows: Complex, length: int) -> Complex:
    return rows.map(lambda x: g.pad(x, [(0, 0), (0, length - x.shape[1])]))


def _transform(g: Builder, rows: Complex, length: int, count: int) -> Complex:
    """The first `count` entries of the transform of each row, which zeros fill up to `length`."""
    inner = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if length <= _SHORT or (inner == 1 and length < _LONG_PRIME):
        table = _roots(torch.arange(int(rows.shape[1]))[:, None] * torch.arange(count), length)
        return rows.product(_constant(g, table, rows), g.matmul)
    rows = _resized(g, rows, length)
    if inner == 1:
        return _resized(g, _bluestein(g, rows, length), count)
    return _resized(g, _cooley_tukey(g, rows, length // inner, inner, count), count)


def _cooley_tukey(g: Builder, rows: Complex, outer: int, inner: int, count: int) -> Complex:
    """Each row as a matrix: transform its columns, apply the twiddle factors, then its rows."""
    batch, needed = rows.shape[0], ceiling_divide(count, outer)

    def transposed(z: Complex, height: int, width: int) -> Complex:
        return z.map(lambda x: g.transpose(g.reshape(x, (batch, height, width)), (0, 2, 1)))

    def shaped(z: Complex, *shape: int) -> Complex:
        return z.map(lambda x: g.reshape(x, shape))

    z = _transform(g, shaped(transposed(rows, outer, inner), -1, outer), outer, outer)
    twiddles = _roots(torch.arange(inner)[:, None] * torch.arange(outer), outer * inner)
    z = shaped(z, batch, inner, outer) * _constant(g, twiddles, z)
    z = _transform(g, shaped(transposed(z, inner, outer), -1, inner), inner, needed)
    return shaped(transposed(z, outer, needed), batch, -1)


def _bluestein(g: Builder, rows: Complex, length: int) -> Complex:
    """A transform of any length is a convolution with a chirp, which may be of a longer one."""
    longer = 1 << (2 * length - 2).bit_length()
    chirp = _roots(torch.arange(length) ** 2, 2 * length)
    kernel = torch.cat([chirp, chirp.new_zeros(longer - 2 * length + 1), chirp[1:].flip(0)])
    response = _constant(g, torch.fft.fft(kernel.conj_physical()) / longer, rows)
    spectrum = _transform(g, rows * _constant(g, chirp, rows), longer, longer) * response
    convolved = _transform(g, spectrum.conjugate(), longer, length).conjugate()
    return convolved * _constant(g, chirp, rows)


def _along(g: Builder, z: Complex, axis: int, length: int, count: int, forward: bool) -> Complex:
    last, others = len(z.shape) - 1, z.shape[:axis] + z.shape[axis + 1 :]
    rows = z.map(lambda x: g.reshape(g.move_axis(x, axis, last), (-1, x.shape[axis])))
    rows = _transform(g, rows if forward else rows.conjugate(), int(length), int(count))
    rows = rows if forward else rows.conjugate()
    return rows.map(lambda x: g.move_axis(g.reshape(x, (*others, count)), last, axis))


def _whole_axes(g: Builder, z: Complex, axes: list[int], forward: bool) -> Complex:
    for axis in axes:
        z = _along(g, z, axis, z.shape[axis], z.shape[axis], forward)
    return z


def _scale(normalization: int, shape: tuple[int, ...], axes: list[int]) -> float:
    """ATen's modes are no scaling, by the root of the size, and by the size."""
    return float(math.prod(shape[axis] for axis in axes)) ** (-normalization / 2)


@lowers_complex(aten._fft_c2c.default)
def complex_to_complex(
    g: Lowering, z: Complex, axes: list[int], normalization: int, forward: bool
) -> Complex:
    z = Complex.of(g, z, part_type([g.out.dtype]))
    return _whole_axes(g, z, axes, forward) * _scale(normalization, z.shape, axes)


@lowers_complex(aten._fft_r2c.default)
def real_to_complex(
    g: Lowering, x: Value, axes: list[int], normalization: int, _onesided: bool
) -> Complex:
    z, last = Complex.of(g, x, part_type([g.out.dtype])), axes[-1]
    z = _along(g, z, last, x.shape[last], g.out.shape[last], forward=True)
    return _whole_axes(g, z, axes[:-1], forward=True) * _scale(normalization, x.shape, axes)


@lowers_complex(aten._fft_c2r.default)
def complex_to_real(
    g: Lowering, z: Complex, axes: list[int], normalization: int, length: int
) -> Value:
    """Each entry stands for its mirror image too, unless it is its own."""
    z = _whole_axes(g, Complex.of(g, z, part_type([g.out.dtype])), axes[:-1], forward=False)
    last, length = axes[-1], int(length)
    count = min(int(z.shape[last]), length // 2 + 1)
    copies = 1 + (2 * torch.arange(count) % length > 0).to(z.re.dtype)
    weights = copies * _scale(normalization, g.out.shape, axes)
    weight = g.constant(weights.reshape([count] + [1] * (len(z.shape) - last - 1)))
    z = z.map(lambda x: g.slice(x, last, 0, count) * weight)
    return _along(g, z, last, length, length, forward=False).re
