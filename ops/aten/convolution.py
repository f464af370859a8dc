"""Convolutions of any rank, as three kinds of node that are each other's gradients."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from poptorch_like.ops.aten.matmul import require_one_dtype, unrounded
from poptorch_like.ops.ir import Shape, Value
from poptorch_like.ops.ir.size import varies
from poptorch_like.ops.ir.windows import Windows, negated, per_axis
from poptorch_like.ops.registry import Lowering, aten, compute_type, decomposes, lowers


@dataclass(frozen=True)
class _Convolution:
    """The linear map from a `wide` map to a `narrow` one. A transposed layer runs it backward."""

    g: Lowering
    weight: Value
    strides: list[int]
    padding: list[int]
    dilations: list[int]
    groups: int

    def _node(self, op: str, inputs: list[Value], shape: Shape, **attrs: object) -> Value:
        require_one_dtype(self.g, *inputs)
        if any(value.numel == 0 for value in inputs):
            return self.g.full(shape, 0, self.weight.dtype)
        rank = self.weight.rank - 2
        return self.g.op(
            op,
            inputs,
            shape,
            strides=per_axis(self.strides, rank),
            pads=per_axis(self.padding, rank) * 2,
            dilations=per_axis(self.dilations, rank),
            group=self.groups,
            **attrs,
        )

    def narrow(self, wide: Value, shape: Shape) -> Value:
        full = self._node("Conv", [wide, self.weight], (*shape[:2], *self._counts(wide.shape)))
        # An output padding as large as the stride makes room for windows that do not exist.
        return self.g.pad(full, [(0, a - b) for a, b in zip(shape, full.shape, strict=True)])

    def widen(self, narrow: Value, shape: Shape) -> Value:
        axes = zip(shape[2:], narrow.shape[2:], self._steps, self._spans, strict=True)
        spare = [divmod(size - (count - 1) * step - span, step) for size, count, step, span in axes]
        # ONNX Runtime wants an output padding below the stride. Zero windows give the rest.
        narrow = self.g.pad(narrow, [(0, 0), (0, 0), *((0, windows) for windows, _ in spare)])
        # An attribute cannot vary, so it then takes its largest value, and the excess is cropped.
        rests = list(zip((rest for _, rest in spare), self._steps, strict=True))
        extra = tuple(step - 1 if varies(rest) else rest for rest, step in rests)
        excess = [0, 0, *(step - 1 - rest if varies(rest) else 0 for rest, step in rests)]
        full = tuple(size + more for size, more in zip(shape, excess, strict=True))
        wide = self._node("ConvTranspose", [narrow, self.weight], full, output_padding=extra)
        for axis, size in enumerate(shape):
            wide = self.g.slice(wide, axis, 0, size)
        return wide

    def weight_gradient(self, wide: Value, narrow: Value) -> Value:
        return self._node("ConvWeightGrad", [wide, narrow], self.weight.shape)

    @property
    def _steps(self) -> Shape:
        return per_axis(self.strides, self.weight.rank - 2)

    @property
    def _spans(self) -> list[int]:
        """How much of the unpadded map one window needs."""
        kernel = self.weight.shape[2:]
        dilations, padding = (per_axis(v, len(kernel)) for v in (self.dilations, self.padding))
        return [(k - 1) * d + 1 - 2 * p for k, d, p in zip(kernel, dilations, padding, strict=True)]

    def _counts(self, wide: Shape) -> list[int]:
        axes = zip(wide[2:], self._spans, self._steps, strict=True)
        return [(size - span) // step + 1 for size, span, step in axes]


class _Cropped:
    """A convolution of only those windows and taps that touch the wide map."""

    def __init__(self, layer: _Convolution, windows: Windows) -> None:
        kept, outer, inner = windows.on_the_map()
        ends = zip(kept.padding, kept.extents, kept.sizes, strict=True)
        margins = [(before, extent - size - before) for before, extent, size in ends]
        self._g, whole = layer.g, [(0, 0), (0, 0)]
        self._margins, self._outer, self._inner = (whole + x for x in (margins, outer, inner))
        self._kept = kept
        # A step that is never taken may be far larger than a library expects.
        strides, dilations = (
            [1 if n == 1 else step for n, step in zip(*each, strict=True)]
            for each in ((kept.counts, kept.strides), (kept.kernel, kept.dilations))
        )
        weight = layer.g.pad(layer.weight, negated(self._inner))
        self._layer = _Convolution(layer.g, weight, strides, [0], dilations, layer.groups)

    def narrow(self, wide: Value, shape: Shape) -> Value:
        g, shape = self._g, (*shape[:2], *self._kept.counts)
        return g.pad(self._layer.narrow(g.pad(wide, self._margins), shape), self._outer)

    def widen(self, narrow: Value, shape: Shape) -> Value:
        g, shape = self._g, (*shape[:2], *self._kept.extents)
        wide = self._layer.widen(g.pad(narrow, negated(self._outer)), shape)
        return g.pad(wide, negated(self._margins))

    def weight_gradient(self, wide: Value, narrow: Value) -> Value:
        maps = self._g.pad(wide, self._margins), self._g.pad(narrow, negated(self._outer))
        return self._g.pad(self._layer.weight_gradient(*maps), self._inner)


def _cheapest(layer: _Convolution, wide: Shape, narrow: Shape) -> _Convolution | _Cropped:
    kernel = layer.weight.shape[2:]
    geometry = (per_axis(v, len(kernel)) for v in (layer.strides, layer.padding, layer.dilations))
    windows = Windows(wide[2:], narrow[2:], kernel, *geometry)
    if 0 in (*wide, *narrow) or windows.on_the_map()[0] == windows:
        return layer
    return _Cropped(layer, windows)


@lowers(aten.convolution.default, aten._convolution.default)
def convolution(
    g: Lowering,
    x: Value,
    weight: Value,
    bias: Value | None,
    strides: list[int],
    padding: list[int],
    dilations: list[int],
    transposed: bool,
    _output_padding: list[int],
    groups: int,
    *_: object,
) -> Value:
    maps = (g.out.shape, x.shape) if transposed else (x.shape, g.out.shape)
    layer = _cheapest(_Convolution(g, weight, strides, padding, dilations, groups), *maps)
    y = (layer.widen if transposed else layer.narrow)(x, g.out.shape)
    if bias is None:
        return y
    y = unrounded(g, y)
    return y + g.reshape(g.cast(bias, y.dtype), [-1] + [1] * (x.rank - 2))


@lowers(aten.convolution_backward.default)
def convolution_backward(
    g: Lowering,
    grad: Value,
    x: Value,
    weight: Value,
    _bias_sizes: list[int] | None,
    strides: list[int],
    padding: list[int],
    dilations: list[int],
    transposed: bool,
    _output_padding: list[int],
    groups: int,
    _wanted: list[bool],
) -> list[Value]:
    maps = (grad.shape, x.shape) if transposed else (x.shape, grad.shape)
    layer = _cheapest(_Convolution(g, weight, strides, padding, dilations, groups), *maps)
    of_bias = g.sum(g.cast(grad, compute_type(grad.dtype)), [0, *range(2, grad.rank)])
    if transposed:
        return [layer.narrow(grad, x.shape), layer.weight_gradient(grad, x), of_bias]
    return [layer.widen(grad, x.shape), layer.weight_gradient(x, grad), of_bias]


@decomposes(aten.conv_tbc.default)
def conv_tbc(x: Tensor, weight: Tensor, bias: Tensor, pad: int) -> Tensor:
    y = functional.conv1d(x.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=pad)
    return y.permute(2, 0, 1)


def _patches(sizes: Shape, *geometry: list[int]) -> Windows:
    kernel, dilations, padding, strides = (per_axis(v, 2) for v in geometry)
    axes = zip(sizes, kernel, dilations, padding, strides, strict=True)
    counts = tuple((size + 2 * p - d * (k - 1) - 1) // s + 1 for size, k, d, p, s in axes)
    return Windows(sizes, counts, kernel, strides, padding, dilations)


@lowers(aten.im2col.default)
def im2col(g: Lowering, x: Value, *geometry: list[int]) -> Value:
    windows, outer, inner = _patches(x.shape[-2:], *geometry).on_the_map()
    taps = windows.unfold(g, g.reshape(x, (-1, *windows.sizes, 1)))
    return g.pad(g.transpose(taps, (0, 3, 4, 1, 2, 5)), [(0, 0), *inner, *outer, (0, 0)])


@lowers(aten.col2im.default)
def col2im(g: Lowering, x: Value, _sizes: list[int], *geometry: list[int]) -> Value:
    whole = _patches(g.out.shape[-2:], *geometry)
    windows, outer, inner = whole.on_the_map()
    taps = g.reshape(g.cast(x, compute_type(x.dtype)), (-1, *whole.kernel, *whole.counts, 1))
    taps = g.pad(taps, negated([(0, 0), *inner, *outer, (0, 0)]))
    return windows.fold(g, g.transpose(taps, (0, 3, 4, 1, 2, 5)))
