"""ONNX graphs whose shapes are ints or symbolic sizes, and the builder that makes them."""

from poptorch_like.ops.ir import composites, groups  # noqa: F401  They give ops their bodies.
from poptorch_like.ops.ir.builder import Builder, Operand
from poptorch_like.ops.ir.graph import (
    Graph,
    Node,
    Origin,
    Shape,
    StageAssignment,
    TensorType,
    Value,
)

__all__ = [
    "Builder",
    "Graph",
    "Node",
    "Operand",
    "Origin",
    "Shape",
    "StageAssignment",
    "TensorType",
    "Value",
]
