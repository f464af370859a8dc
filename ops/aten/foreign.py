"""A small ONNX model as one operator of a trace: what `custom_op` inserts."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnxruntime as ort
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from poptorch_like.ops.ir import TensorType, Value
from poptorch_like.ops.registry import Lowering, Unsupported, lowers
from poptorch_like.options.libraries import LIBRARIES

_library = torch.library.Library("poptorch_like", "FRAGMENT")
_library.define("onnx_model(Tensor[] inputs, str model) -> Tensor[]")
ONNX_MODEL = torch.ops.poptorch_like.onnx_model.default
"""The model is in hexadecimal, and has the static type of every value."""


def session_of(model: onnx.ModelProto) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    for library in LIBRARIES:
        options.register_custom_ops_library(library)
    has_cuda = (
        torch.cuda.is_available() and "CUDAExecutionProvider" in ort.get_available_providers()
    )
    providers = ["CUDAExecutionProvider"] * has_cuda + ["CPUExecutionProvider"]
    return ort.InferenceSession(model.SerializeToString(), options, providers)


def results_of(session: ort.InferenceSession, feed: Mapping[str, Any]) -> list[Tensor]:
    # ONNX Runtime gives uint64 as NumPy's `ulonglong`, which torch refuses under that name.
    return [torch.tensor(x.view(x.dtype.str), device="cpu") for x in session.run(None, feed)]


def _parsed(model: str) -> onnx.ModelProto:
    return onnx.load_model_from_string(bytes.fromhex(model))


def _type(info: onnx.ValueInfoProto) -> TensorType:
    tensor = info.type.tensor_type
    dtype = getattr(torch, helper.tensor_dtype_to_np_dtype(tensor.elem_type).name)
    return TensorType(dtype, tuple(dim.dim_value for dim in tensor.shape.dim))


@torch.library.impl("poptorch_like::onnx_model", "CompositeExplicitAutograd", lib=_library)
def _run(inputs: Sequence[Tensor], model: str) -> list[Tensor]:
    proto = _parsed(model)
    feed = {
        x.name: value.numpy(force=True) for x, value in zip(proto.graph.input, inputs, strict=True)
    }
    return results_of(session_of(proto), feed)


@torch.library.register_fake(ONNX_MODEL, lib=_library)
def _shapes(inputs: Sequence[Tensor], model: str) -> list[Tensor]:
    tensor_types = map(_type, _parsed(model).graph.output)
    return [torch.empty(tensor_type.shape, dtype=tensor_type.dtype) for tensor_type in tensor_types]


class _Float(float):
    """Nodes with equal attributes merge, but to ONNX 1.0 and 1 are not the same."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, float) and repr(self) == repr(other)

    __hash__ = float.__hash__


def _hashable(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    if not isinstance(value, int | float | bytes):
        raise Unsupported("one of its attributes is not made of numbers or strings")
    return _Float(value) if isinstance(value, float) else value


@lowers(ONNX_MODEL)
def onnx_model(g: Lowering, inputs: Sequence[Value], model: str) -> list[Value]:
    """Even a standard node is named `domain::Op`, so that no pass takes it for one of ours."""
    graph = _parsed(model).graph
    tensor_types = {x.name: _type(x) for x in (*graph.value_info, *graph.output)}
    values = {x.name: value for x, value in zip(graph.input, inputs, strict=True)}

    def constant(tensor: onnx.TensorProto) -> Value:
        return g.constant(torch.tensor(numpy_helper.to_array(tensor)))

    values |= {tensor.name: constant(tensor) for tensor in graph.initializer}
    for node in graph.node:
        attrs = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if node.op_type == "Constant" and "value" in attrs:
            values[node.output[0]] = constant(attrs["value"])
            continue
        if "" in node.input:
            raise Unsupported("it leaves an optional input out before one that it gives")
        results = g.emit(
            f"{node.domain}::{node.op_type}",
            [values[name] for name in node.input],
            [tensor_types[name] for name in node.output],
            **{name: _hashable(value) for name, value in attrs.items()},
        )
        values.update(zip(node.output, results, strict=True))
    return [values[x.name] for x in graph.output]
