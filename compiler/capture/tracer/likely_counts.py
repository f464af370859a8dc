"""Evaluates a trace's counts on the call that is being compiled, where a guess would not do.

They are hints for the next trace, and every run still checks its own counts.
"""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from poptorch_like import _torch
from poptorch_like.compiler.capture.tracer import schemas
from poptorch_like.compiler.capture.tracer.graph import ancestors, call_of, call_on_copies
from poptorch_like.compiler.capture.tracer.recorder import map_tensors
from poptorch_like.ops.aten.counts import COUNT
from poptorch_like.ops.ir.size import FORMULA_OPS, Formula, Size, hint
from poptorch_like.options.log import logger


def likely_counts(graph: fx.Graph, tensors: Mapping[str, Tensor]) -> list[int]:
    """The first of the graph's counts, as many as `tensors`, by slot, are enough for."""
    found: list[int] = []
    with _torch.real_tensors(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        try:
            found.extend(_Evaluation(tensors).counts(graph))  # A failure keeps the earlier ones.
        except Exception:
            logger.debug("A count cannot be evaluated while compiling", exc_info=True)
    return found


class _Evaluation:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._values: dict[fx.Node, Any] = {}
        self._counts: dict[int, int] = {}

    def counts(self, graph: fx.Graph) -> Iterator[int]:
        needed = ancestors(node for node in graph.nodes if node.target is COUNT)
        for node in sorted(needed):
            if node.target is COUNT:
                value, size, capacity, *_ = call_of(node)[1]
                count = int(self._values[value])
                if capacity is not None:
                    self._counts[size.symbols().pop()] = count
                yield count
            else:
                self._values[node] = self._computed(node)
            for source in node.all_input_nodes:
                if max(needed.intersection(source.users)) is node:
                    del self._values[source]

    def _computed(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            return node.meta["value"]
        if node.op == "placeholder":
            # This is the first micro-batch of an argument, and all of a weight.
            first = tuple(slice(hint(size)) for size in node.meta["type"].shape)
            return self._tensors[node.meta["slot"]].detach().cpu()[first]
        op, inputs = call_of(node)
        inputs = map_tensors(self._number, inputs, (Size, Formula))
        inputs = map_tensors(self._values.__getitem__, inputs, fx.Node)
        if op is operator.getitem:
            return inputs[0][inputs[1]]
        if schemas.written(op):
            return call_on_copies(op, *inputs)
        return schemas.call(op, schemas.by_name(op, inputs, {}))

    def _number(self, number: Any) -> Any:
        if isinstance(number, Formula):
            return FORMULA_OPS[number.op](*map(self._number, number.operands))
        if not isinstance(number, Size):
            return number
        variables = number.variables
        return number.at(variables.values(variables.symbol_hints, self._counts))
