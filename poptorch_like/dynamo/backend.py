"""The entry point that `torch.compile(model, backend="poptorch_like")` finds."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from poptorch_like import _torch
from poptorch_like.dynamo.region import Region
from poptorch_like.dynamo.rewriting import prepare
from poptorch_like.options.errors import Error
from poptorch_like.options.log import follow_environment, logger


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Region:
    """A callable that compiles the graph when it is first called.

    A `mode` only tunes Inductor for speed, so each has the same effect here.
    """
    if options:
        raise Error(
            f"The poptorch_like backend has no options, but was given {', '.join(options)}.",
            fix="Leave `options` out of torch.compile.",
        )
    follow_environment()
    if found := _torch.graph_break_after(module):
        reason, frame = found
        logger.info("Dynamo breaks the graph at %s:%s: %s", frame.filename, frame.lineno, reason)
    return Region(prepare(module))
