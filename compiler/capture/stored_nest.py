"""The structure of arguments and results as JSON. Reading it imports nothing."""

import enum
import sys
from typing import Any

import torch

from poptorch_like.compiler import schema
from poptorch_like.compiler.capture.nest import Aside, Nest, flatten
from poptorch_like.compiler.records import FormatError


def write_nest(nest: Nest) -> Any:
    if nest.form == "tensor":
        return {"form": "tensor"}
    if nest.form == "constant":
        assert nest.aside is not None
        if isinstance(nest.keys, tuple) and nest.keys and isinstance(nest.keys[0], Nest):
            return write_nest(Nest("object", nest.kind, None, nest.keys))
        return _write_constant(nest.aside.value)
    if nest.form == "custom":
        raise FormatError(f"a {nest.kind.__name__} needs a custom parser, which a file cannot hold")
    record = {
        "form": nest.form,
        "type": _name(nest.kind),
        "items": [*map(write_nest, nest.children)],
    }
    if nest.form == "mapping" and nest.aside:
        order, factory = nest.aside.value
        record["keys"] = [write_nest(flatten(key, [])) for key in nest.keys]
        record["order"] = [nest.keys.index(key) for key in order]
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


def read_nest(record: Any) -> Nest:
    return flatten(_value(record), [])


def _value(record: Any) -> Any:
    if not isinstance(record, dict):
        return record
    form = record["form"]
    if form == "tensor":
        return torch.empty(0)
    if form == "dtype":
        return schema.decode(torch.dtype, record["name"])
    if form == "device":
        return torch.device(record["name"])
    kind = _find(record["type"])
    if form == "type":
        return kind
    if form == "enum":
        return schema.decode(kind, record["name"])
    bases: Any = {"sequence": (tuple, list), "mapping": dict, "object": object}.get(form, ())
    # A finalizer would act on attributes that the file chose.
    if not issubclass(kind, bases) or hasattr(kind, "__del__"):
        raise FormatError(f"{record['type']} is no {form} that a file can hold")
    keys = [_value(key) for key in record.get("keys", ())]
    aside = Aside(([keys[i] for i in record.get("order", ())], _value(record.get("factory"))))
    items = [Nest("constant", object, aside=Aside(_value(item))) for item in record["items"]]
    return Nest(form, kind, keys, tuple(items), aside).build(iter(()))


def _name(kind: type) -> str:
    name = f"{kind.__module__}:{kind.__qualname__}"
    if _look_up(name) is not kind:
        raise FormatError(f"the class {kind.__qualname__} is not defined at the top of a module")
    return name


def _find(name: str) -> type:
    kind = _look_up(name)
    if not isinstance(kind, type):
        raise FormatError(f"it needs the class {name:.200}, whose module must be imported first")
    return kind


def _look_up(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found
