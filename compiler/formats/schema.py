"""Format 1 of saved executables: our records as JSON, and programs as ONNX. The cache uses it too.

A field at its default is left out, so what was written before the field existed still reads.
"""

import dataclasses
import enum
import functools
import re
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from poptorch_like.compiler import names
from poptorch_like.compiler.executable import (
    Anchored,
    Executable,
    HostStep,
    PlacedStage,
    Print,
    PrintFormat,
    Processes,
    Result,
    Role,
    Slot,
    SlotKind,
    SlotRef,
    Task,
    TaskKind,
)
from poptorch_like.compiler.formats.stored_graph import read_graph, write_graph
from poptorch_like.compiler.formats.stored_sizes import parse_sizes, read_variables, write_variables
from poptorch_like.compiler.lower.update import OptimizerPlan
from poptorch_like.compiler.records import FormatError, defaults_of, fields_of, is_record
from poptorch_like.ops.ir import Graph, Origin, TensorType
from poptorch_like.ops.ir.graph import StageAssignment
from poptorch_like.ops.ir.size import Size
from poptorch_like.ops.ir.variables import Variables
from poptorch_like.ops.optim.scaling import ScaleRule
from poptorch_like.ops.optim.updates import Moment, Update
from poptorch_like.ops.registry import Check
from poptorch_like.options.errors import SourceLine
from poptorch_like.options.parallel import ParallelSettings
from poptorch_like.options.policy import Casting
from poptorch_like.options.precision import PrecisionSettings
from poptorch_like.options.settings import Anchor, Settings
from poptorch_like.options.strategies import ListedStage, Mode, Strategy

Visit = Callable[[Any], Any]
_DTYPES = {str(v).removeprefix("torch."): v for v in vars(torch).values() if type(v) is torch.dtype}


def _row(**keys: str) -> dict[str, str]:
    return keys


# fmt: off
STORED_KEYS: dict[type, dict[str, str]] = {
    Executable: _row(
        programs="programs", slots="slots", schedule="schedule", inputs="inputs", results="results",
        written_inputs="written_inputs", checks="checks", stages="stages", host_steps="host_steps",
        processes="processes", tensor_names="tensor_names", anchors="anchors", prints="prints",
    ),
    Slot: _row(role="role", type="type", rows="rows", copy_of="copy_of", device="device"),
    TensorType: _row(dtype="dtype", shape="shape"),
    Task: _row(
        program="program", device="device", slot_refs="places", after="after", commit="commit",
    ),
    SlotRef: _row(slot="slot", row="row"),
    Result: _row(slot="slot", micro_batches="pieces", summed="summed"),
    Check: _row(message="message", fix="fix", source="source", is_index="is_index"),
    SourceLine: _row(file="file", line="line", function="function"),
    PlacedStage: _row(name="name", blocks="blocks", ipus="ipus", programs="programs"),
    HostStep: _row(inputs="inputs", outputs="outputs"),
    Processes: _row(size="size", timeout="timeout", averages="averages", signature="signature"),
    Anchored: _row(result="result", updates="updates"),
    Print: _row(slot="slot", title="title", layout="layout", conditions="conditions"),
    PrintFormat: _row(
        summarise_threshold="summarise_threshold", edge_items="edge_items",
        max_line_width="max_line_width", digits="digits", float_format="float_format",
        separator="separator", open_bracket="open_bracket", close_bracket="close_bracket",
    ),
    Origin: _row(
        source="source", module="module", backward="backward", assignment="site",
        recomputed="recomputed", scope="scope", kept="kept",
    ),
    StageAssignment: _row(
        block_index="visit", block="block", stage="stage", ipu="ipu", phase="phase",
    ),
    Settings: _row(
        training="training", device_iterations="device_iterations",
        gradient_accumulation="gradient_accumulation", replication_factor="replication_factor",
        output_mode="output_mode", output_period="output_period", reduction="reduction",
        mean_strategy="mean_strategy", devices="devices", precision="precision",
        parallel="parallel", anchors="anchors", synthetic_data="synthetic_data",
        module_namescope="module_namescope", records_gradient_norm="records_gradient_norm",
        sharded_from="sharded_from",
    ),
    PrecisionSettings: _row(
        autocast="autocast", casting="casting", mixing="mixing",
        float_statistics="float_statistics", stochastic_rounding="stochastic_rounding",
        exceptions="exceptions", automatic_loss_scaling="automatic_loss_scaling",
    ),
    Casting: _row(dtypes="dtypes", if_mixed="if_mixed", low="low", refused="refused"),
    ParallelSettings: _row(
        strategy="strategy", input_group_size="input_group_size",
        input_group_type="input_group_type", processes="processes", strict="strict",
        timeout="timeout", replica_groups="replica_groups",
    ),
    Strategy: _row(mode="mode", auto_stage="auto_stage", stages="stages", liveness="liveness"),
    ListedStage: _row(blocks="blocks", ipu="ipu", phase="phase"),
    Anchor: _row(
        short_name="short_name", long_name="long_name", output_mode="output_mode",
        output_period="output_period",
    ),
    OptimizerPlan: _row(
        groups="groups", clips="clips", scales_loss="scales_loss", scaler="scaler",
        clipping="clipping", half_accumulators="half_accumulators", masters="masters",
        averaged="averaged", own_step="own_step", hooked="hooked",
    ),
    Update: _row(
        rule="rule", state="state", flags="flags", hyperparameters="numbers", shared="shared",
        before="before", sparse="sparse",
    ),
    Moment: _row(initial="initial", dtype="dtype", scalar="scalar", shape="shape"),
    ScaleRule: _row(
        dynamic="dynamic", growth="growth", backoff="backoff", interval="interval",
        min_scale="min_scale", max_scale="max_scale",
    ),
    Role: _row(
        WEIGHT="WEIGHT", MOMENT="MOMENT", HYPER="HYPER", PRIVATE="PRIVATE", PREPACKED="PREPARED",
        INPUT="INPUT", OUTPUT="OUTPUT", SCRATCH="SCRATCH",
    ),
    Mode: _row(
        PIPELINED="PIPELINED", SHARDED="SHARDED", SERIAL_PHASES="SERIAL_PHASES",
        PARALLEL_PHASES="PARALLEL_PHASES",
    ),
}
"""For each field or enum member, its key in a file. Users' files hold the strings: change none."""
# fmt: on
DERIVED: dict[type, set[str]] = {
    Slot: {"kind", "weight"},
    Task: {"kind"},
    Executable: {"variables"},
}
"""The fields without a key. `restore` finds them again, from names or in a record apart."""


@functools.cache
def keys_of(kind: Any) -> Mapping[str, str]:
    """Public enums, users' classes and records that only the cache holds go by their own names."""
    own = defaults_of(kind) if is_record(kind) else kind.__members__
    return STORED_KEYS.get(kind) or {name: name for name in own}


@functools.cache
def _names_of(kind: Any) -> Mapping[str, str]:
    return {key: name for name, key in keys_of(kind).items()}


def stored_fields(record: Any) -> dict[str, Any]:
    """All the fields of a record, by their stored keys."""
    keys = keys_of(record.__class__)
    return {keys[name]: value for name, value in fields_of(record).items()}


class _SizeText(str):
    """Text where an int belongs. A `visit` that knows the variables makes it a symbolic size."""

    __slots__ = ()


def reading_sizes(variables: Variables | None, visit: Visit) -> Visit:
    """`visit`, extended to read the symbolic sizes of these variables."""
    if variables is None:
        return visit
    return lambda x: parse_sizes(x, variables) if isinstance(x, _SizeText) else visit(x)


def unchanged(value: Any) -> Any:
    return value


def encode(value: Any, visit: Visit = unchanged) -> Any:
    """`visit` may replace each value first."""
    value = visit(value)
    if isinstance(value, enum.Enum):
        return STORED_KEYS[type(value)][value.name] if type(value) in STORED_KEYS else value.name
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Size):
        return str(value)
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if is_record(type(value)):
        keys, fields = keys_of(value.__class__), defaults_of(value.__class__).items()
        chosen = {k: item for k, default in fields if (item := getattr(value, k)) != default}
        derived = DERIVED.get(type(value), ())
        return encode({keys[k]: item for k, item in chosen.items() if k not in derived}, visit)
    if isinstance(value, Mapping):
        return {str(encode(key, visit)): encode(item, visit) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [encode(item, visit) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((encode(item, visit) for item in value), key=repr)
    raise FormatError(f"a {type(value).__name__} has no stored form")


def decode(kind: Any, data: Any, visit: Visit = unchanged) -> Any:
    """The value of the annotation `kind` that `data` encodes. `visit` may replace each record."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        if data is None and types.NoneType in arguments:
            return None
        *first, last = (option for option in arguments if option is not types.NoneType)
        for option in first:
            try:
                return decode(option, data, visit)
            except FormatError:
                continue
        return decode(last, data, visit)
    if origin is typing.Literal:
        if data in arguments:
            return data
    elif origin is not None:
        return _collection(origin, arguments, data, visit)
    elif is_record(kind) and isinstance(data, dict):
        return visit(kind(**decode_fields(kind, data, visit)))
    elif type(data) is kind or (kind is float and type(data) is int):
        return data
    elif kind is int and type(data) is str and isinstance(size := visit(_SizeText(data)), Size):
        return size
    elif kind is torch.dtype and isinstance(data, str) and data in _DTYPES:
        return _DTYPES[data]
    elif isinstance(kind, enum.EnumMeta) and isinstance(data, str) and data in _names_of(kind):
        return kind[_names_of(kind)[data]]
    raise FormatError(f"{data!r:.80} is not a known {getattr(kind, '__name__', kind)}")


def decode_fields(kind: Any, data: Mapping[str, Any], visit: Visit = unchanged) -> dict[str, Any]:
    hints, fields = _hints(kind), _names_of(kind)
    if unknown := sorted(data.keys() - fields.keys()):
        raise FormatError(f"it uses {', '.join(unknown):.200}, which this release does not know")
    return {fields[key]: decode(hints[fields[key]], item, visit) for key, item in data.items()}


@functools.cache
def _hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _collection(origin: Any, arguments: tuple[Any, ...], data: Any, visit: Visit) -> Any:
    if issubclass(origin, Mapping) and isinstance(data, dict):
        key, item = arguments
        return {
            decode(key, int(k) if key is int else k): decode(item, v, visit)
            for k, v in data.items()
        }
    if issubclass(origin, Mapping) or not isinstance(data, list):
        raise FormatError(f"{data!r:.80} is not a {origin.__name__}")
    is_fixed = origin is tuple and arguments[-1] is not Ellipsis
    annotations = arguments if is_fixed else arguments[:1] * len(data)
    items = [decode(kind, item, visit) for kind, item in zip(annotations, data, strict=True)]
    return origin(items) if origin in (tuple, set, frozenset) else items


def store(
    executable: Executable, folder: str, visit: Visit = unchanged
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The executable's record, and the files under `folder` that the record names."""
    origins: dict[Origin, int] = {}
    paths = {name: f"{folder}/{i}.onnx" for i, name in enumerate(executable.programs)}
    files = {
        paths[name]: write_graph(graph, name, lambda at: origins.setdefault(at, len(origins)))
        for name, graph in executable.programs.items()
    }
    record = encode(executable, lambda x: paths if x is executable.programs else visit(x))
    if executable.variables:
        record["variables"] = write_variables(executable.variables)
    return record | {"origins": encode(list(origins), visit)}, files


def restore(
    record: Mapping[str, Any], files: Mapping[str, bytes], visit: Visit = unchanged
) -> Executable:
    """The inverse of `store`. A program is read when it is first asked for."""
    fields = dict(record)
    paths, stored_origins = fields.pop("programs"), fields.pop("origins")
    variables = read_variables(fields.pop("variables")) if "variables" in fields else None
    visit = reading_sizes(variables, visit)
    origins = functools.cache(lambda: decode(list[Origin], stored_origins, visit))
    contents = {name: files[path] for name, path in paths.items()}
    programs = _Programs(contents, lambda data: read_graph(data, origins(), variables))
    stored = Executable(programs=programs, **decode_fields(Executable, fields, visit))
    slots = {name: _typed_slot(name, slot) for name, slot in stored.slots.items()}
    schedule = [task._replace(kind=_task_kind(task.program, stored)) for task in stored.schedule]
    return dataclasses.replace(stored, slots=slots, schedule=schedule, variables=variables)


def _typed_slot(name: str, slot: Slot) -> Slot:
    """`slot` with the kind and the weight that its name in a file stands for."""
    prefix, _, rest = re.sub(r"^group\d+/", "", name).partition("/")
    if prefix == "optimizer" and not rest.startswith(("<scaler>/", "<group ")):
        weight, _, key = rest.rpartition("/")
        return slot._replace(
            kind=SlotKind.MASTER if key == names.MASTER else slot.kind, weight=weight
        )
    if prefix == "sparse_rows":
        return slot._replace(kind=SlotKind.SPARSE_GRADIENT, weight=rest)
    if prefix in ("weight", "gradient"):
        return slot._replace(
            kind=SlotKind.GRADIENT if prefix == "gradient" else slot.kind, weight=rest
        )
    return slot._replace(kind=SlotKind.ACTIVATION) if prefix == "activation" else slot


def _task_kind(program: str, executable: Executable) -> TaskKind:
    """The update's programs are `update`, or `stage0/update-check`, say."""
    if program in executable.host_steps:
        return TaskKind.HOST_STEP
    return TaskKind.UPDATE if program.rpartition("/")[2].startswith("update") else TaskKind.COMPUTE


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
