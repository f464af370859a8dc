"""`enableProfiling`: the files that it writes, and the time per op and module that they show."""

import dataclasses
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from urllib.parse import quote

import onnx

from poptorch_like.compiler.executable import OptimizedProgram
from poptorch_like.options.errors import Error

_SHOWN = 12


class Profile:
    """The profile of one executable. Its times add up over all the sessions that have been read."""

    def __init__(self, directory: str, model_name: str) -> None:
        self.folder = Path(directory, _file_name(model_name)).absolute()
        self.is_recording = False
        self._kinds: dict[tuple[str, str], str] = {}
        """What each fused kernel mostly does, by its program's path and its events' name."""
        self._by_op: Counter[str] = Counter()
        self._by_module: Counter[str] = Counter()

    def started(self, programs: Mapping[str, OptimizedProgram]) -> dict[str, OptimizedProgram]:
        """Write the programs, and return them set to write their profiles beside."""
        stems = {name: self.folder / _file_name(name.replace("/", "-")) for name in programs}
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            for name, program in programs.items():
                Path(f"{stems[name]}.onnx").write_bytes(program.model)
        except OSError as error:
            raise Error(
                f"Cannot write the profile to {self.folder}: {error}.",
                fix="Give enableProfiling another folder.",
            ) from error
        self._kinds = {
            (str(stems[name]), f"{node.name}_kernel_time"): f"fused {attribute.s.decode()}"
            for name, program in programs.items()
            for node in onnx.load_model_from_string(program.model).graph.node
            for attribute in node.attribute
            if node.op_type == "Kernel" and attribute.name == "work"
        }
        self.is_recording = True
        return {k: dataclasses.replace(v, profile=str(stems[k])) for k, v in programs.items()}

    def read(self, files: Iterable[str]) -> None:
        self.is_recording = False
        for file in filter(None, files):
            stem = re.sub(r"(_[\d-]+)+\.json$", "", file)  # Without the time of its start.
            for event in json.loads(Path(file).read_bytes()):
                if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
                    module = event["name"].rpartition("/")[0].replace("/", ".")
                    kind = self._kinds.get((stem, event["name"]), event["args"]["op_name"])
                    self._by_op[kind] += event["dur"]
                    self._by_module[module or "(top level)"] += event["dur"]

    def lines(self) -> list[str]:
        if not (total := self._by_op.total()):
            return [f"Profile: nothing has run yet; its files go to {self.folder}"]
        return [
            f"Profile: {total / 1e3:.3g} ms in ops; files in {self.folder}",
            *_table("op kind", self._by_op),
            *_table("module", self._by_module),
        ]


def _file_name(name: str) -> str:
    """A name that stays in its folder."""
    return quote(name, safe=" +") if name.strip(".") else "model" + name


def _table(title: str, times: Counter[str]) -> list[str]:
    rows = times.most_common(_SHOWN)
    if len(times) > _SHOWN:
        rows.append((f"{len(times) - _SHOWN} others", times.total() - sum(t for _, t in rows)))
    shares = (f"  {t / times.total():6.1%} {t / 1e3:10.3f} ms  {name}" for name, t in rows)
    return [f"Time per {title}:", *shares]
