"""`custom_op`: an operator given by its ONNX name, and the ways to supply one."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
import torch
from onnx import helper, version_converter
from torch import Tensor

from poptorch_like.ops import context
from poptorch_like.ops.aten.foreign import ONNX_MODEL, session_of
from poptorch_like.ops.ir.onnx import OPSET
from poptorch_like.ops.poptorch.arguments import listed, misuse, require_alike, require_tensors
from poptorch_like.ops.registry import F
from poptorch_like.options.errors import Error
from poptorch_like.options.libraries import LIBRARIES

_IMPLEMENTATIONS: dict[tuple[str, str], Callable[..., Any]] = {}


def register_custom_op(domain: str, name: str) -> Callable[[F], F]:
    """Decorate `function(*inputs, **attributes)`, which computes this `custom_op` in torch.

    It is compiled like the rest of the model, and gives the gradient too.
    """

    def register(function: F) -> F:
        _IMPLEMENTATIONS[_plain(domain), name] = function
        return function

    return register


def register_custom_op_library(path: str | os.PathLike[str]) -> None:
    """Let `custom_op` use the operators in this ONNX Runtime custom-op library."""
    library = os.path.abspath(path)
    try:
        ort.SessionOptions().register_custom_ops_library(library)
    except Exception as error:
        raise Error(
            f"Cannot load {library}: {error}",
            fix="It must export RegisterCustomOps. For an op that was written for PopART, give a "
            "torch function to poptorch.register_custom_op instead.",
        ) from None
    if library not in LIBRARIES:
        LIBRARIES.append(library)


def custom_op(
    inputs: Sequence[Tensor],
    name: str,
    domain: str,
    domain_version: int,
    example_outputs: Sequence[Tensor],
    attributes: Mapping[str, Any] | None = None,
) -> list[Tensor]:
    """The results of the operator `domain::name`, shaped and typed like `example_outputs`.

    An eager call of an operator that nothing supplies returns zeros, as in PopTorch.
    """
    label, inputs, examples = f"{domain}::{name}", listed(inputs), listed(example_outputs)
    require_tensors("custom_op", *inputs, *examples)
    if not isinstance(attributes, Mapping | None):
        raise ValueError(f"custom_op's attributes must be a dictionary, got {attributes!r}")
    given = {key: _attribute(key, value) for key, value in (attributes or {}).items()}
    if function := _IMPLEMENTATIONS.get((_plain(domain), name)):
        results = listed(function(*inputs, **given))
    else:
        node = helper.make_node(
            name, _names("x", inputs), _names("y", examples), domain=_plain(domain)
        )
        node.attribute.extend(helper.make_attribute(*item) for item in given.items())
        try:
            model = _model_of(node, domain_version, inputs, examples)
            session_of(model)
        except Exception as error:
            if context.isRunningOnIpu() or onnx.defs.has(name, node.domain):
                raise _refusal(domain, name, error) from None
            return [torch.zeros_like(example) for example in examples]
        results = list(_WithoutGradient.apply(label, model.SerializeToString().hex(), *inputs))
    require_tensors(f"The result of {label}", *results)
    require_alike(f"The results of {label} must be like its example_outputs", results, examples)
    return results


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, label: str, model: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.label = label
        return tuple(ONNX_MODEL(inputs, model))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise misuse(
            f"The custom op {ctx.label} has no gradient, but one must pass through it.",
            "detach() its inputs, or register a torch function with poptorch.register_custom_op. "
            "An autograd.Function that calls custom_op can give a gradient too.",
        )


def _refusal(domain: str, name: str, error: Exception) -> Error:
    return misuse(
        f"Cannot compile the custom op {domain}::{name}: {str(error).strip()}",
        "It must be a standard ONNX op that fits these inputs and example_outputs, come from a "
        "library given to poptorch.register_custom_op_library, or have a torch function under "
        f"@poptorch.register_custom_op({domain!r}, {name!r}). PopART's libraries cannot be used.",
    )


def _plain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def _names(prefix: str, tensors: Sequence[Tensor]) -> list[str]:
    return [f"{prefix}{i}" for i in range(len(tensors))]


def _ports(prefix: str, tensors: Sequence[Tensor]) -> list[onnx.ValueInfoProto]:
    dtypes = (np.dtype(str(x.dtype).removeprefix("torch.")) for x in tensors)
    element_types = map(helper.np_dtype_to_tensor_dtype, dtypes)
    shapes = (list(x.shape) for x in tensors)
    return list(map(helper.make_tensor_value_info, _names(prefix, tensors), element_types, shapes))


def _model_of(
    node: onnx.NodeProto, version: int, inputs: Sequence[Tensor], examples: Sequence[Tensor]
) -> onnx.ModelProto:
    """A model of this one node, converted from the opset `version` to ours."""
    graph = helper.make_graph([node], "op", _ports("x", inputs), _ports("y", examples))
    # Scripts often pass 1 for any op. An op that did not exist then is read as in our opset.
    has_version = not node.domain and onnx.defs.has(node.op_type, version)
    opsets = {node.domain: 1} | {"": version if has_version else OPSET}
    imports = [helper.make_opsetid(*item) for item in opsets.items()]
    model = helper.make_model(graph, opset_imports=imports, ir_version=10)
    if has_version:
        model = version_converter.convert_version(model, OPSET)
    return onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)


def _attribute(key: object, value: Any) -> Any:
    """The value as ONNX stores it."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    if not (isinstance(key, str) and key.isascii()):
        raise ValueError(f"custom_op's attribute names must be ASCII strings, got {key!r}")
    cls = next((k for k in (int, float, str) if all(isinstance(x, k) for x in items)), None)
    if not items or cls is None or (cls is str and not "".join(items).isascii()):
        raise ValueError(
            f"The attribute {key} must be a float, an int, an ASCII string, or a list or tuple of "
            f"just one of those types, got {value!r}"
        )
    if cls is int and not all(-(2**63) <= item < 2**63 for item in items):
        raise ValueError(f"The attribute {key} does not fit an int64: {value!r}")
    stored = [float(np.float32(item)) if cls is float else cls(item) for item in items]
    return stored if isinstance(value, list | tuple) else stored[0]
