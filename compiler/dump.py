"""Writes each step of a compilation into the folder that `POPTORCH_DUMP_DIR` names."""

import itertools
import linecache
import os
import re
from collections import Counter
from pathlib import Path
from typing import Self

import torch
from torch import fx

from poptorch_like.ops.ir import Graph, TensorType
from poptorch_like.ops.ir.onnx import Writer
from poptorch_like.ops.ir.symints import shape_to_torch
from poptorch_like.options.errors import Error

_FX_IMPORTS = "from math import inf, nan\n\nimport torch\nfrom torch import device\n\n"


def dump_folder() -> str:
    """The folder that the user has asked for. It is empty if there is none."""
    return os.environ.get("POPTORCH_DUMP_DIR", "")


class Dump:
    """The files of one compilation. Their names all start with `name` and a dot."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name
        self._steps: Counter[str] = Counter()

    @classmethod
    def if_wanted(cls, model_name: str) -> Self | None:
        """A dump under the model's name, with a number if an earlier dump has that name."""
        if not dump_folder():
            return None
        folder, stem = Path(dump_folder()).expanduser(), _plain(model_name)
        numbered = itertools.chain([stem], (f"{stem}-{i}" for i in itertools.count(2)))
        return cls(folder, next(name for name in numbered if not any(folder.glob(f"{name}.*"))))

    def captured(self, module: fx.GraphModule) -> None:
        """Write the FX graph as Python, with each value's type and the user's line."""
        for node in module.graph.nodes:
            if isinstance(result := node.meta.get("type"), TensorType):
                shape = shape_to_torch(result.shape)
                node.meta["val"] = torch.empty(shape, dtype=result.dtype, device="meta")
            if (origin := node.meta.get("origin")) and origin.source:
                source = origin.source
                location = f'File "{source.file}", line {source.line}, in {source.function}'
                node.stack_trace = (
                    f"{location}\n{linecache.getline(source.file, source.line).strip()}\n"
                )
        self.text("fx.py", _FX_IMPORTS + module.print_readable(print_output=False))

    def after_pass(self, program: str, step: str, graph: Graph) -> None:
        """Write a program as text. The files of one program sort in the order of its passes."""
        self.text(f"{_plain(program)}.{self._steps[program]:02}-{step}.txt", f"{graph}\n")
        self._steps[program] += 1

    def final(self, program: str, graph: Graph) -> None:
        """Write a program as it will run, with the type of every value."""
        writer = Writer(graph, program)
        described = writer.model.graph
        known = {x.name for x in (*described.input, *described.output, *described.value_info)}
        values = (value for value in graph.values() if writer.names[value] not in known)
        described.value_info.extend(map(writer.info, values))
        self._write(f"{_plain(program)}.final.onnx", writer.model.SerializeToString())

    def text(self, suffix: str, text: str) -> None:
        self._write(suffix, text.encode())

    def _write(self, suffix: str, content: bytes) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / f"{self._name}.{suffix}").write_bytes(content)
        except OSError as error:
            fix = "Set POPTORCH_DUMP_DIR to a folder that you can write, or unset it."
            raise Error(f"Cannot write the dump to {self._folder}: {error}.", fix=fix) from error


def _plain(name: str) -> str:
    """`name` as a part of a file's name."""
    return re.sub(r"[^\w+]+", "-", name)
