"""An `Executable` as JSON and ONNX files, for saved executables and cache entries alike."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from poptorch_like.compiler import records
from poptorch_like.compiler.executable import Executable
from poptorch_like.compiler.stored_graph import read_graph, write_graph
from poptorch_like.ops.ir import Graph, Origin


def store(
    executable: Executable, folder: str, visit: records.Visit = records.unchanged
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The executable's record, and the files under `folder` that the record names."""
    origins: dict[Origin, int] = {}
    paths = {name: f"{folder}/{i}.onnx" for i, name in enumerate(executable.programs)}
    files = {
        paths[name]: write_graph(graph, name, lambda at: origins.setdefault(at, len(origins)))
        for name, graph in executable.programs.items()
    }
    record = records.encode(executable, lambda x: paths if x is executable.programs else visit(x))
    return record | {"origins": records.encode(list(origins), visit)}, files


def restore(
    record: Mapping[str, Any], files: Mapping[str, bytes], visit: records.Visit = records.unchanged
) -> Executable:
    """The inverse of `store`. A program is read when it is first asked for."""
    fields = dict(record)
    paths, stored_origins = fields.pop("programs"), fields.pop("origins")
    origins = functools.cache(lambda: records.decode(list[Origin], stored_origins, visit))
    contents = {name: files[path] for name, path in paths.items()}
    programs = _Programs(contents, lambda data: read_graph(data, origins()))
    return Executable(programs=programs, **records.decode_fields(Executable, fields, visit))


class _Programs(Mapping[str, Graph]):
    def __init__(self, contents: dict[str, bytes], read: Callable[[bytes], Graph]) -> None:
        self._items: dict[str, bytes | Graph] = dict(contents)
        self._read = read

    def __getitem__(self, name: str) -> Graph:
        item = self._items[name]
        if isinstance(item, bytes):
            item = self._items[name] = self._read(item)
        return item

    def __contains__(self, name: object) -> bool:
        return name in self._items

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)
