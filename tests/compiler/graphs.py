"""Small hand-made graphs for the tests of passes, and a way to compute them."""

from collections import Counter

import onnxruntime as ort
import torch
from torch.testing import assert_close

from poptorch_like.compiler.passes import in_place, legalize
from poptorch_like.ops.aten.foreign import results_of
from poptorch_like.ops.ir.onnx import to_onnx
from poptorch_like.ops.ir.verify import verify
from poptorch_like.ops.registry import Lowering


def graph_of(build, dtype=torch.float32, **shapes):
    """The graph of `build(g, **inputs)`, which returns one value or a dict of them."""
    g = Lowering()
    results = build(g, **{name: g.input(name, dtype, shape) for name, shape in shapes.items()})
    return g.finish(results if isinstance(results, dict) else {"result": results})


def ops(graph):
    """How often each operator occurs, apart from those that cost nothing."""
    return Counter(node.op for node in graph.nodes if node.op not in ("Constant", "Reshape"))


def random_inputs(graph):
    return {name: torch.randn(x.shape).to(x.dtype) for name, x in graph.inputs.items()}


def evaluate(graph, inputs):
    """The graph's outputs by port, as ONNX Runtime computes them on the CPU."""
    legal = in_place.own_outputs(legalize.legalize(graph, legalize.CPU))
    model = to_onnx(legal).SerializeToString()
    session = ort.InferenceSession(model, providers=["CPUExecutionProvider"])
    results = results_of(session, {name: inputs[name].numpy() for name in legal.inputs})
    pairs = zip(graph.outputs.items(), results, strict=True)
    return {port: result.reshape(value.shape) for (port, value), result in pairs}


def applied(run_pass, graph):
    """The result of a pass, which must be valid and compute what `graph` does."""
    result, inputs = run_pass(graph), random_inputs(graph)
    verify(result)
    assert_close(evaluate(result, inputs), evaluate(graph, inputs))
    return result
