"""Matrix multiplications: `mm`, `bmm`, `addmm` and their like."""

from poptorch_like.ops.ir import Value
from poptorch_like.ops.registry import Lowering, aten, compute_type, lowers
from poptorch_like.options.errors import Error


def require_one_dtype(g: Lowering, a: Value, b: Value) -> None:
    """Eager PyTorch refuses this when it runs the op; tracing does not."""
    if a.dtype != b.dtype:
        raise Error(
            f"A matmul's operands must have the same dtype, but got {a.dtype} and {b.dtype}.",
            g.origin.source,
            "Convert the input to the weights' dtype, for example with x.float().",
        )


def unrounded(g: Lowering, product: Value) -> Value:
    """A matmul or a convolution in its compute type. torch adds the bias before it rounds."""
    dtype = compute_type(product.dtype)
    if dtype != product.dtype and any(map(product.made_by, ("MatMul", "Conv", "ConvTranspose"))):
        return g.op("Unrounded", [product], product.shape, dtype)
    return g.cast(product, dtype)


@lowers(aten.mm.default, aten.bmm.default, aten._int_mm.default)
def matmul(g: Lowering, a: Value, b: Value) -> Value:
    require_one_dtype(g, a, b)
    return g.matmul(g.cast(a, g.out.dtype), g.cast(b, g.out.dtype))


@lowers(aten.addmm.default, aten.baddbmm.default)
def addmm(g: Lowering, bias: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    require_one_dtype(g, a, b)
    dtype, shape = compute_type(g.out.dtype), (*a.shape[:-1], b.shape[-1])
    # As in BLAS, a term whose factor is 0 is ignored, even its NaNs.
    product = unrounded(g, g.matmul(a, b)) * alpha if alpha else g.full(shape, 0, dtype)
    return product + g.cast(bias, dtype) * beta if beta else product


@lowers(aten.addmv.default)
def addmv(g: Lowering, bias: Value, a: Value, x: Value, beta: float, alpha: float) -> Value:
    column = g.reshape(bias, (bias.numel, 1))
    return addmm(g, column, a, g.reshape(x, (x.numel, 1)), beta, alpha)


@lowers(aten.addbmm.default)
def addbmm(g: Lowering, bias: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    (batch, rows, inner), columns = a.shape, b.shape[2]
    left = g.reshape(g.move_axis(a, 0, 1), (rows, batch * inner))
    return addmm(g, bias, left, g.reshape(b, (batch * inner, columns)), beta, alpha)
