"""A call's arguments in a saved file, which does without values such as a tokenizer's encodings.

A file cannot hold those, and need not if `forward` does not read them. It has the class of each
in its place, and a list of those places.
"""

from collections.abc import Mapping
from typing import Any

from poptorch_like.compiler.capture.python.pytree import (
    Context,
    IndexPath,
    TreeSpec,
    flatten,
    tuple_of,
)
from poptorch_like.compiler.formats.stored_tree import read_specs, write_spec
from poptorch_like.compiler.records import FormatError
from poptorch_like.executor.arguments import CallShape
from poptorch_like.executor.unread import leave_out, map_parts, unread_paths


def without_unstorable(shape: CallShape) -> CallShape:
    """Tracing the result raises `ValuesNeeded` if `forward` reads a value that is left out."""
    # The items of a dict are read one by one, so it is not left out as a whole.
    parts = ((path, spec) for path, spec in tuple_of(shape.specs).walk() if spec.form != "mapping")
    return leave_out(shape, {path for path, spec in parts if not _is_storable(spec)})


def _is_storable(spec: TreeSpec) -> bool:
    try:
        write_spec(spec)
    except FormatError:
        return False
    return True


def write(shape: CallShape) -> dict[str, Any]:
    """The manifest's entries for the containers and constants of these arguments."""
    stored = map_parts(shape, lambda x, _: flatten(x.kind, []) if x.form == "unread" else x)
    arguments = dict(zip(stored.names, map(write_spec, stored.specs), strict=True))
    paths = unread_paths(shape)
    return {"arguments": arguments, "unread": paths} if paths else {"arguments": arguments}


def read(manifest: Mapping[str, Any]) -> CallShape:
    """The shape that `write` was given, but without the types of its tensors."""
    arguments, paths = manifest["arguments"], set(map(tuple, manifest.get("unread", ())))

    def restored(spec: TreeSpec, path: IndexPath) -> TreeSpec:
        if path not in paths:
            return spec
        if not (spec.context and isinstance(spec.context.value, type)):
            raise FormatError("it gives no class for an argument that is left out")
        return TreeSpec("unread", spec.context.value, context=Context(None))

    return map_parts(CallShape(tuple(arguments), read_specs(arguments.values()), ()), restored)
