import pytest
import torch

from poptorch_like.ops.ir import Builder, Graph
from poptorch_like.ops.ir.verify import InvalidGraphError, verify

FAULTS = {
    "lacks the attribute perm": lambda g, x: g.op("Transpose", [x], (3, 2)),
    r"Transpose.* shape \[2, 3\]": lambda g, x: g.op("Transpose", [x], (2, 3), perm=(1, 0)),
    r"Reshape.* shape \[5\]": lambda g, x: g.op("Reshape", [x], (5,)),
    "Slice.* shape": lambda g, x: g.op("Slice", [x], (2, 2), axis=1, start=2, count=2, step=1),
    "Strided.* shape": lambda g, x: g.op("Strided", [x], (4,), strides=(2,), offset=0),
    "MatMul.* shape": lambda g, x: g.op("MatMul", [x, x], (2, 3)),
    "Add.* shape": lambda g, x: g.op("Add", [x, g.transpose(x, (1, 0))], (2, 3)),
    "ReduceSum.* shape": lambda g, x: g.op("ReduceSum", [x], (2,), axes=(1,)),
    "different dtypes": lambda g, x: g.op("Add", [x, g.cast(x, torch.float64)], x.shape),
    "cannot give the dtype": lambda g, x: g.op("Less", [x, x], x.shape),
    "before anything": lambda g, x: g.op("Exp", [Builder().input("z", x.dtype, (1,))], (1,)),
    "unlike its input": lambda g, x: g.sum(x, [0]),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_node_is_reported(message):
    g = Builder()
    result = FAULTS[message](g, g.input("x", torch.float32, (2, 3)))
    with pytest.raises(InvalidGraphError, match=message):
        verify(g.finish({"next/x": result}))


def test_an_output_needs_a_node():
    g = Builder()
    graph = g.finish({"y": -g.input("x", torch.float32, (2,))})
    verify(graph)
    with pytest.raises(InvalidGraphError, match="no node computes the output y"):
        verify(Graph(graph.inputs, [], graph.outputs))
