"""cuDNN's backend API through ctypes: the library, its enums and its descriptors.

The tables spell each name as `cudnn_graph.h` does, less its prefix. A slow test compares them with
that header, and another has the real library accept the type of each attribute.
"""

import contextlib
import ctypes
import functools
import sys
import weakref
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

_LIBRARY = "libcudnn.so.9"
_SIGNATURES: dict[str, list[Any]] = {
    "cudnnCreate": [c_void_p],
    "cudnnSetStream": [c_void_p, c_void_p],
    "cudnnGetLastErrorString": [c_char_p, c_size_t],
    "cudnnBackendCreateDescriptor": [c_int, c_void_p],
    "cudnnBackendDestroyDescriptor": [c_void_p],
    "cudnnBackendSetAttribute": [c_void_p, c_int, c_int, c_int64, c_void_p],
    "cudnnBackendGetAttribute": [c_void_p, c_int, c_int, c_int64, c_void_p, c_void_p],
    "cudnnBackendFinalize": [c_void_p],
    "cudnnBackendExecute": [c_void_p, c_void_p, c_void_p],
}

DESCRIPTORS = {
    "POINTWISE": 0,
    "CONVOLUTION": 1,
    "ENGINE": 2,
    "ENGINECFG": 3,
    "ENGINEHEUR": 4,
    "EXECUTION_PLAN": 5,
    "OPERATION_CONVOLUTION_FORWARD": 10,
    "OPERATION_CONVOLUTION_BACKWARD_FILTER": 11,
    "OPERATION_CONVOLUTION_BACKWARD_DATA": 12,
    "OPERATION_POINTWISE": 13,
    "OPERATIONGRAPH": 15,
    "VARIANT_PACK": 16,
    "TENSOR": 17,
    "MATMUL": 18,
    "OPERATION_MATMUL": 19,
    "REDUCTION": 21,
    "OPERATION_REDUCTION": 22,
    "OPERATION_RESHAPE": 31,
    "RNG": 32,
    "OPERATION_RNG": 33,
}
TYPES: dict[str, tuple[int, Any]] = {
    "HANDLE": (0, c_void_p),
    "DATA_TYPE": (1, c_int),
    "BOOLEAN": (2, ctypes.c_bool),
    "INT64": (3, c_int64),
    "FLOAT": (4, ctypes.c_float),
    "DOUBLE": (5, ctypes.c_double),
    "VOID_PTR": (6, c_void_p),
    "CONVOLUTION_MODE": (7, c_int),
    "HEUR_MODE": (8, c_int),
    "NUMERICAL_NOTE": (11, c_int),
    "POINTWISE_MODE": (14, c_int),
    "BACKEND_DESCRIPTOR": (15, c_void_p),
    "REDUCTION_OPERATOR_TYPE": (18, c_int),
    "BEHAVIOR_NOTE": (19, c_int),
    "RNG_DISTRIBUTION": (29, c_int),
}
"""The number of each type of attribute, and the C type of its elements."""
ENUMS = {
    "DATA_FLOAT": 0,
    "DATA_HALF": 2,
    "DATA_INT32": 4,
    "DATA_BFLOAT16": 9,
    "DATA_INT64": 10,
    "DATA_BOOLEAN": 11,
    "CROSS_CORRELATION": 1,
    "HEUR_MODE_B": 1,
    "HEUR_MODE_FALLBACK": 2,
    "HEUR_MODE_A": 3,
    "NUMERICAL_NOTE_TENSOR_CORE": 0,
    "NUMERICAL_NOTE_DOWN_CONVERT_INPUTS": 1,
    "NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION": 2,
    "NUMERICAL_NOTE_NONDETERMINISTIC": 4,
    "BEHAVIOR_NOTE_CUBLASLT_DEPENDENCY": 4,
    "POINTWISE_ADD": 0,
    "POINTWISE_MUL": 1,
    "POINTWISE_DIV": 6,
    "POINTWISE_SUB": 9,
    "POINTWISE_EXP": 13,
    "POINTWISE_LOG": 15,
    "POINTWISE_IDENTITY": 21,
    "POINTWISE_CMP_GE": 303,
    "POINTWISE_CMP_LT": 304,
    "POINTWISE_LOGICAL_AND": 400,
    "POINTWISE_GEN_INDEX": 501,
    "POINTWISE_BINARY_SELECT": 601,
    "REDUCE_TENSOR_ADD": 0,
    "REDUCE_TENSOR_MAX": 3,
    "RNG_DISTRIBUTION_BERNOULLI": 0,
}


def _numbered(prefix: str, first: int, names: str) -> dict[str, tuple[int, str]]:
    """Attributes with consecutive numbers, each `NAME:TYPE`, or `NAME` if it is a descriptor."""
    pairs = (name.partition(":") for name in names.split())
    return {
        f"{prefix}_{name}": (first + i, type_name or "BACKEND_DESCRIPTOR")
        for i, (name, _, type_name) in enumerate(pairs)
    }


_SCALED = "ALPHA:FLOAT BETA:FLOAT CONV_DESC"
ATTRIBUTES = {
    **_numbered("POINTWISE", 0, "MODE:POINTWISE_MODE MATH_PREC:DATA_TYPE"),
    **_numbered("POINTWISE", 9, "AXIS:INT64"),
    **_numbered("CONVOLUTION", 100, "COMP_TYPE:DATA_TYPE CONV_MODE:CONVOLUTION_MODE"),
    **_numbered("CONVOLUTION", 102, "DILATIONS:INT64 FILTER_STRIDES:INT64"),
    **_numbered("CONVOLUTION", 104, "POST_PADDINGS:INT64 PRE_PADDINGS:INT64 SPATIAL_DIMS:INT64"),
    **_numbered("ENGINEHEUR", 200, "MODE:HEUR_MODE OPERATION_GRAPH RESULTS"),
    **_numbered("ENGINECFG", 300, "ENGINE"),
    **_numbered("EXECUTION_PLAN", 400, "HANDLE:HANDLE ENGINE_CONFIG WORKSPACE_SIZE:INT64"),
    **_numbered("OPERATION_CONVOLUTION_FORWARD", 700, f"{_SCALED} W X Y"),
    **_numbered("OPERATION_CONVOLUTION_BWD_DATA", 706, f"{_SCALED} W DX DY"),
    **_numbered("OPERATION_CONVOLUTION_BWD_FILTER", 712, f"{_SCALED} DW X DY"),
    **_numbered("OPERATION_POINTWISE", 750, "PW_DESCRIPTOR XDESC BDESC YDESC"),
    **_numbered("OPERATION_POINTWISE", 758, "TDESC"),
    **_numbered("OPERATIONGRAPH", 800, "HANDLE:HANDLE OPS"),
    **_numbered("TENSOR", 900, "BYTE_ALIGNMENT:INT64 DATA_TYPE:DATA_TYPE"),
    **_numbered("TENSOR", 902, "DIMENSIONS:INT64 STRIDES:INT64"),
    **_numbered("TENSOR", 906, "UNIQUE_ID:INT64 IS_VIRTUAL:BOOLEAN IS_BY_VALUE:BOOLEAN"),
    **_numbered("VARIANT_PACK", 1000, "UNIQUE_IDS:INT64 DATA_POINTERS:VOID_PTR"),
    **_numbered("VARIANT_PACK", 1003, "WORKSPACE:VOID_PTR"),
    **_numbered("ENGINE", 1303, "NUMERICAL_NOTE:NUMERICAL_NOTE"),
    **_numbered("ENGINE", 1305, "BEHAVIOR_NOTE:BEHAVIOR_NOTE"),
    **_numbered("MATMUL", 1500, "COMP_TYPE:DATA_TYPE"),
    **_numbered("OPERATION_MATMUL", 1520, "ADESC BDESC CDESC DESC"),
    **_numbered("OPERATION_MATMUL_GEMM", 1525, "M_OVERRIDE_DESC N_OVERRIDE_DESC K_OVERRIDE_DESC"),
    **_numbered("REDUCTION", 1600, "OPERATOR:REDUCTION_OPERATOR_TYPE COMP_TYPE:DATA_TYPE"),
    **_numbered("OPERATION_REDUCTION", 1610, "XDESC YDESC DESC"),
    **_numbered("OPERATION_RESHAPE", 2200, "XDESC YDESC"),
    **_numbered("RNG", 2300, "DISTRIBUTION:RNG_DISTRIBUTION"),
    **_numbered("RNG", 2305, "BERNOULLI_DIST_PROBABILITY:DOUBLE"),
    **_numbered("OPERATION_RNG", 2310, "YDESC SEED DESC OFFSET_DESC"),
}
"""The number and the type of each attribute."""


class CudnnError(Exception):
    """cuDNN is missing, or a call of it failed."""


@functools.cache
def library() -> ctypes.CDLL:
    """The copy that torch has loaded, or else the system's, or else that of NVIDIA's wheel."""
    in_wheels = (Path(root, "nvidia/cudnn/lib", _LIBRARY).absolute() for root in sys.path)
    for path in (_LIBRARY, *map(str, in_wheels)):
        with contextlib.suppress(OSError):
            return declared(ctypes.CDLL(path))
    raise CudnnError("cuDNN 9 was not found")


def declared(loaded: ctypes.CDLL) -> ctypes.CDLL:
    """The library, with the C types of the functions that we call."""
    for name, argument_types in _SIGNATURES.items():
        getattr(loaded, name).argtypes = argument_types
    loaded.cudnnGetVersion.restype = c_size_t
    return loaded


def call(function: str, *arguments: Any) -> None:
    """Call a function that returns a status, and raise `CudnnError` unless that is success."""
    if status := getattr(library(), function)(*arguments):
        reason = ctypes.create_string_buffer(1000)
        library().cudnnGetLastErrorString(reason, len(reason))
        raise CudnnError(
            f"{function} gave status {status}: {reason.value.decode(errors='replace')}"
        )


class Descriptor:
    """A backend descriptor. With attributes it is finalized; without, it is there to be filled.

    An attribute's value is a number, the name of an enum, a descriptor, or a list or tuple of them.
    """

    def __init__(self, kind: str, **attributes: Any) -> None:
        address = c_void_p()
        call("cudnnBackendCreateDescriptor", DESCRIPTORS[kind], ctypes.byref(address))
        self.address = address.value
        # At exit the driver may be gone already.
        weakref.finalize(self, library().cudnnBackendDestroyDescriptor, address).atexit = False
        self._prefix = kind.replace("BACKWARD", "BWD")
        self._kept: object = attributes  # cuDNN may refer to the descriptors that it came from.
        for name, value in attributes.items():
            items = value if isinstance(value, list | tuple) else [value]
            call(
                "cudnnBackendSetAttribute", *self._arguments(name, len(items)), self._c(name, items)
            )
        if attributes:
            call("cudnnBackendFinalize", self.address)

    def numbers(self, name: str, most: int) -> list[int]:
        """The value of an attribute that holds up to `most` integers or enums."""
        array = self._c(name, [0] * most)
        return array[: self._read(name, array)]

    def descriptors(self, name: str, kind: str, most: int) -> list["Descriptor"]:
        """The value of an attribute that holds up to `most` descriptors of this kind."""
        blanks = [Descriptor(kind) for _ in range(most)]
        for blank in blanks:
            blank._kept = self
        return blanks[: self._read(name, self._c(name, blanks))]

    def _read(self, name: str, array: Any) -> int:
        count = c_int64()
        arguments = self._arguments(name, len(array))
        call("cudnnBackendGetAttribute", *arguments, ctypes.byref(count), array)
        return count.value

    def _arguments(self, name: str, count: int) -> tuple[Any, ...]:
        number, type_name = ATTRIBUTES[f"{self._prefix}_{name}"]
        return self.address, number, TYPES[type_name][0], count

    def _c(self, name: str, items: Any) -> Any:
        element = TYPES[ATTRIBUTES[f"{self._prefix}_{name}"][1]][1]
        plain = [ENUMS[x] if isinstance(x, str) else getattr(x, "address", x) for x in items]
        return (element * len(plain))(*plain)
