"""Runs passes by name, and lets the graph be verified and dumped after each one.

A pass is a pure function from a graph to a graph. Its docstring says what holds afterwards.
"""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Container, Iterator, Mapping, Sequence

from poptorch_like.compiler.dump import Dump
from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.scan import with_bodies
from poptorch_like.ops.ir.verify import InvalidGraphError, verify

Pass = Callable[[Graph], Graph]
Passes = Mapping[str, Pass]
"""Passes by name, in running order."""
Rule = Callable[[Builder, Node, list[Value]], Value | Sequence[Value] | None]


def named(*passes: Pass) -> dict[str, Pass]:
    """The passes under the names of their functions."""
    functions = (each.func if isinstance(each, functools.partial) else each for each in passes)
    table = {f.__name__.lstrip("_"): each for f, each in zip(functions, passes, strict=True)}
    assert len(table) == len(passes), "A pass that runs twice needs a second name."
    return table


class PassManager:
    """With `POPTORCH_VERIFY=1`, as in the tests, it verifies the graph after each pass."""

    def __init__(self, dump: Dump | None = None) -> None:
        self.dump = dump
        self.verifies = os.environ.get("POPTORCH_VERIFY") == "1"
        self._builders: list[Builder] = []
        """Those of the graphs that passes have made."""

    @contextlib.contextmanager
    def freeing_graphs(self) -> Iterator[None]:
        """On leaving, free what the passes have made inside, which is quicker than collecting."""
        self._builders = []
        yield
        while self._builders:
            self._builders.pop().discard()

    def run(self, program: str, graph: Graph, passes: Passes) -> Graph:
        """Apply each pass to the result of the one before, and free the graphs between.

        Each body, such as a loop's, first goes through all the passes as a graph of its own.
        """
        first, names = graph, (f"{program}.body{number}" for number in itertools.count())
        graph = with_bodies(graph, lambda body: self.run(next(names), body, passes))
        for name, each in passes.items():
            before, graph = graph, self.apply(program, name, each, graph)
            if before is not first and before is not graph:
                for builder in _builders_of(before, but_not=(first, graph)):
                    builder.discard()
        return graph

    def apply(self, program: str, name: str, one_pass: Pass, graph: Graph) -> Graph:
        """Apply a pass to this graph alone, and not to its bodies."""
        with _blaming(program, name):
            result = one_pass(graph)
        if result is not graph:
            self._builders += _builders_of(result, but_not=[graph])
        self.record(program, name, result, is_new=result is not graph)
        return result

    def record(self, program: str, step: str, graph: Graph, *, is_new: bool = True) -> None:
        """Verify and dump what a step has made, also one that works on several programs at once."""
        if self.verifies and is_new:
            try:
                verify(graph)
            except InvalidGraphError as error:
                raise InvalidGraphError(f"The pass {step} broke {program}: {error}.") from None
        if self.dump:
            self.dump.after_pass(program, step, graph)


def _builders_of(graph: Graph, but_not: Sequence[Graph]) -> set[Builder]:
    """A pass may return nodes of the graph that it was given, so graphs can share builders."""
    own, *others = ({node.outputs[0].g for node in x.nodes} for x in (graph, *but_not))
    return own.difference(*others)


@contextlib.contextmanager
def _blaming(program: str, step: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This happened in the pass {step}, on the program {program}.")
        raise


def rewritten(
    graph: Graph, ops: Container[str], rule: Rule, builder: type[Builder] = Builder
) -> Graph:
    """The graph with `rule` applied to its nodes of these ops. Without any, it is not copied."""
    if not any(node.op in ops for node in graph.nodes):
        return graph
    changed: set[Value] = set()

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Value | Sequence[Value]:
        results = rule(g, node, inputs) if node.op in ops else None
        if results is None:
            # Only a new operand can allow a simplification that the old graph did not have.
            if inputs and changed.isdisjoint(node.inputs):
                return g.repeat(node, inputs)
            results = g.copy(node, inputs)
            if (same := results[0].made_by(node.op)) and same.inputs == tuple(inputs):
                return results
        changed.update(node.outputs)
        return results

    return builder().rebuild(graph, rewrite)


def as_pass(rule: Rule) -> Pass:
    """The pass, under the rule's name, that offers each node to `rule`."""

    def apply(graph: Graph) -> Graph:
        return Builder().rebuild(graph, rule)

    apply.__name__ = rule.__name__
    return apply


def sole_users(graph: Graph) -> dict[Value, Node]:
    """The one reader of each value that has just one, and is no output."""
    outputs = set(graph.outputs.values())
    users = graph.users().items()
    return {value: nodes[0] for value, nodes in users if len(nodes) == 1 and value not in outputs}
