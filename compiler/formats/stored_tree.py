"""The structure of arguments and results as JSON. Reading it imports nothing."""

import enum
import sys
from collections.abc import Iterable
from typing import Any

import torch

from poptorch_like.compiler.capture.python.pytree import Context, Traits, TreeSpec, flatten
from poptorch_like.compiler.formats import schema
from poptorch_like.compiler.records import FormatError

_LINKS = ("shared", "weak")
_BASES: dict[Any, Any] = {"sequence": (tuple, list), "mapping": dict, "object": object}


def write_spec(spec: TreeSpec) -> Any:
    if spec.form == "tensor":
        record = {"form": "tensor"} | ({"strides": list(spec.keys)} if spec.keys else {})
        if spec.kind is not torch.Tensor:
            record["type"] = _name(spec.kind)
        return record | ({"items": [*map(write_spec, spec.children)]} if spec.children else {})
    if spec.form == "constant":
        assert spec.context is not None
        if spec.is_constant_object:
            return write_spec(TreeSpec("object", spec.kind, None, spec.keys))
        return _write_constant(spec.context.value)
    if spec.form in _LINKS:
        return {"form": spec.form, "path": list(spec.keys)}
    if spec.form == "custom":
        raise FormatError(f"a {spec.kind.__name__} needs a custom parser, which a file cannot hold")
    record = {
        "form": spec.form,
        "type": _name(spec.kind),
        "items": [*map(write_spec, spec.children)],
    }
    if spec.form == "sequence" and spec.keys is not None:
        record["keys"] = list(spec.keys)
    if spec.form == "mapping" and spec.context:
        order, factory = spec.context.value
        record["keys"] = [write_spec(flatten(key, [])) for key in spec.keys]
        record["order"] = [spec.keys.index(key) for key in order]
        record["factory"] = _write_constant(factory)
    return record


def _write_constant(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, enum.Enum):
        return {"form": "enum", "type": _name(type(value)), "name": value.name}
    if isinstance(value, torch.dtype | torch.device):
        return {"form": type(value).__name__, "name": str(value).removeprefix("torch.")}
    if isinstance(value, type):
        return {"form": "type", "type": _name(value)}
    raise FormatError(f"an argument or result holds a {type(value).__name__}")


def read_spec(record: Any) -> TreeSpec:
    return flatten(_value(record), [], lambda tensor: vars(tensor).get("traits"))


def read_specs(records: Iterable[Any]) -> tuple[TreeSpec, ...]:
    """Those of a call's arguments, which may refer to each other."""
    return read_spec({"form": "sequence", "type": _name(tuple), "items": list(records)}).children


def _value(record: Any) -> Any:
    return _spec(record).build(iter(()))


def _spec(record: Any) -> TreeSpec:
    """It builds the stored value, with an empty tensor for each stored one."""
    form = record["form"] if isinstance(record, dict) else ""
    if form in _LINKS:
        return TreeSpec(form, object, schema.decode(tuple[int, ...], record["path"]))
    if form not in _BASES:
        return TreeSpec("constant", object, context=Context(_leaf(record) if form else record))
    cls = _find(record["type"])
    # A finalizer would act on attributes that the file chose.
    if not issubclass(cls, _BASES[form]) or hasattr(cls, "__del__"):
        raise FormatError(f"{record['type']} is no {form} that a file can hold")
    keys = [_value(key) for key in record.get("keys", ())]
    context = Context(([keys[i] for i in record.get("order", ())], _value(record.get("factory"))))
    children = tuple(map(_spec, record["items"]))
    return TreeSpec(form, cls, keys if "keys" in record else None, children, context)


def _leaf(record: Any) -> Any:
    form = record["form"]
    if form == "tensor":
        return _tensor(record)
    if form == "dtype":
        return schema.decode(torch.dtype, record["name"])
    if form == "device":
        return torch.device(record["name"])
    cls = _find(record["type"])
    if form == "type":
        return cls
    if form == "enum":
        return schema.decode(cls, record["name"])
    raise FormatError(f"{record['type']} is no {form} that a file can hold")


def _tensor(record: Any) -> torch.Tensor:
    """An empty tensor that carries the traits of the stored one."""
    tensor = torch.empty(0, device="cpu")
    strides = schema.decode(tuple[int, ...], record.get("strides", []))
    cls = _find(record["type"]) if "type" in record else None
    if cls and (not issubclass(cls, torch.Tensor) or hasattr(cls, "__del__")):
        raise FormatError(f"{record['type']} is no tensor that a file can hold")
    attributes = dict(*map(_value, record.get("items", ())))
    if cls or strides or attributes:
        vars(tensor)["traits"] = Traits(cls, strides or None, attributes)
    return tensor


def _name(cls: type) -> str:
    name = f"{cls.__module__}:{cls.__qualname__}"
    if _look_up(name) is not cls:
        raise FormatError(f"the class {cls.__qualname__} is not defined at the top of a module")
    return name


def _find(name: str) -> type:
    cls = _look_up(name)
    if not isinstance(cls, type):
        raise FormatError(f"it needs the class {name:.200}, whose module must be imported first")
    return cls


def _look_up(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found
