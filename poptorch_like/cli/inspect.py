"""`inspect FILE`: what a saved executable holds. Nothing in it is unpickled or run."""

import argparse
from collections import Counter
from collections.abc import Iterator
from typing import Any

from poptorch_like.compiler.executable import Role
from poptorch_like.files.saving import FORMAT, SavedFile
from poptorch_like.reports.summary import size

_STATE = (Role.WEIGHT, Role.MOMENT, Role.HYPER, Role.PRIVATE)


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("inspect", help="show what a saved executable holds")
    parser.add_argument("file", help="a file written by save() or compileAndExport()")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    for line in _lines(SavedFile(arguments.file)):
        # Names come from the file, and must not steer the terminal.
        print(line if line.isprintable() else ascii(line))


def _lines(saved: SavedFile) -> Iterator[str]:
    executable = saved.executable
    kind = "training" if saved.training else "inference"
    yield f"{saved.path}: {kind} executable, format {FORMAT}"
    yield f"Versions: {', '.join(f'{name} {number}' for name, number in saved.versions.items())}"
    yield f"Model: {'pickled' if saved.has_model else 'none'}"
    yield "Inputs:"
    yield from (f"  {name}: {each}" for name, each in saved.inputs.items())
    state = {name: slot.type for name, slot in executable.slots.items() if slot.role in _STATE}
    yield f"State: {len(state)} tensors, {size(sum(each.nbytes for each in state.values()))}"
    yield from (f"  {name}: {each}" for name, each in state.items())
    yield "Programs:"
    runs = Counter(task.program for task in executable.schedule)
    for name, graph in executable.programs.items():
        yield f"  {name}: {len(graph.nodes)} ops, run {runs[name]} times in a call"
    assignments = {
        node.origin.assignment for graph in executable.programs.values() for node in graph.nodes
    }
    stages = sorted({(a.stage, a.block, a.ipu) for a in assignments if a and a.block_index})
    yield "Stages:" if stages else "Stages: one"
    yield from (f"  {stage}: block {block!r} on IPU {ipu}" for stage, block, ipu in stages)
