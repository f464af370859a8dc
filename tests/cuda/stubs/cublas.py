"""The matmuls of cuBLAS that ONNX Runtime calls, computed by torch."""

import ctypes
from ctypes import c_int, c_int64, c_void_p

import torch

from tests.cuda.stubs.memory import tensor_at

_DTYPES = {0: torch.float32, 1: torch.float64, 2: torch.float16, 14: torch.bfloat16}
_COMPUTE_DTYPES = {64: torch.float16, 65: torch.float16, 70: torch.float64, 71: torch.float64}
"""The dtype of alpha and beta for each compute type, if it is not float32."""

# Each function's parameters after `handle ta tb m n k alpha`, and its dtype if it has no choice.
_PLAIN = "a lda b ldb beta c ldc"
_STRIDED = "a lda stride_a b ldb stride_b beta c ldc stride_c batch"
_SIGNATURES = {
    "cublasSgemm_v2": (_PLAIN, torch.float32),
    "cublasDgemm_v2": (_PLAIN, torch.float64),
    "cublasSgemmStridedBatched": (_STRIDED, torch.float32),
    "cublasDgemmStridedBatched": (_STRIDED, torch.float64),
    "cublasGemmEx": ("a type_a lda b type_b ldb beta c type_c ldc compute", None),
    "cublasGemmStridedBatchedEx": (
        "a type_a lda stride_a b type_b ldb stride_b beta c type_c ldc stride_c batch compute",
        None,
    ),
}


def _ctype(parameter):
    if parameter in ("handle", "alpha", "beta", "a", "b", "c"):
        return c_void_p
    return c_int64 if parameter.startswith("stride") else c_int


def _gemm(call, dtype):
    """Checks the call and reads its scalars now. Returns the work: c = alpha a b + beta c."""

    def matrix(name, rows, columns, transposed):
        leading = call[f"ld{name}"]
        assert leading >= max(columns if transposed else rows, 1), f"ld{name} is too small: {call}"
        strides = (call.get(f"stride_{name}", 0), *((leading, 1) if transposed else (1, leading)))
        shape = (call.get("batch", 1), rows, columns)
        return tensor_at(call[name], dtype or _DTYPES[call[f"type_{name}"]], shape, strides)

    m, n, k = call["m"], call["n"], call["k"]
    a, b, c = matrix("a", m, k, call["ta"]), matrix("b", k, n, call["tb"]), matrix("c", m, n, False)
    scalars = dtype or _COMPUTE_DTYPES.get(call["compute"], torch.float32)
    alpha, beta = (tensor_at(call[name], scalars, ()).item() for name in ("alpha", "beta"))
    return lambda: c.copy_(
        torch.baddbmm(c.double(), a.double(), b.double(), beta=beta, alpha=alpha)
    )


def functions(stubs):
    """The ctypes callbacks, by name."""

    def callback(parameters, dtype):
        names = f"handle ta tb m n k alpha {parameters}".split()

        @stubs.reporting
        def gemm(*arguments):
            call = dict(zip(names, arguments, strict=True))
            return stubs.submit(c_void_p.from_address(call["handle"]).value, _gemm(call, dtype))

        return ctypes.CFUNCTYPE(c_int, *map(_ctype, names))(gemm)

    return {name: callback(*signature) for name, signature in _SIGNATURES.items()}
