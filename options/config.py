"""Options written as text, in a config file or as JSON. The text is parsed, never executed."""

import ast
import codecs
import contextlib
import difflib
import enum
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from poptorch_like.options import enums, policy, strategies
from poptorch_like.options.errors import ConfigFileError
from poptorch_like.options.group import OptionGroup
from poptorch_like.options.hints import TensorLocationSettings

_MAX_BYTES = 1 << 20
_MAX_DEPTH = 50
_TOO_DEEP = f"This is nested over {_MAX_DEPTH} deep. Flatten it."
_NOT_SETTERS = {"clone", "exists", "from_json", "loadFromFile", "toDict"}
# UTF-32's little-endian mark starts with UTF-16's.
_ENCODINGS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}


def _classes_of(module: Any) -> dict[str, type]:
    return {
        name: cls
        for name, cls in vars(module).items()
        if isinstance(cls, type) and cls.__module__ == module.__name__ and name[0] != "_"
    }


_ENUMS = _classes_of(enums)
_MODULES = {
    "poptorch": SimpleNamespace(
        **_ENUMS,
        **_classes_of(strategies),
        TensorLocationSettings=TensorLocationSettings,
        enums=SimpleNamespace(**_ENUMS),
        autocasting=SimpleNamespace(default=policy.default),
    ),
    "torch": SimpleNamespace(**{k: v for k, v in vars(torch).items() if type(v) is torch.dtype}),
}
_MODULES["poptorch_like"] = _MODULES["poptorch"]


def load_file(options: OptionGroup, path: str | os.PathLike[str]) -> None:
    """Apply each line of the file. After a mistake, `options` is as it was."""
    lines = re.split(r"\r\n|\r|\n", _read(path))
    with _undone_on_error(options):
        for number, line in enumerate(lines, start=1):
            try:
                _apply(options, line.replace("\ufeff", "").strip())
            except Exception as error:
                reason = error.msg if isinstance(error, SyntaxError) else error
                raise ConfigFileError(
                    f"{type(error).__name__} at line {number} of {os.fspath(path)}: {reason}\n"
                    f"> {line.strip()[:200]}"
                ) from None


def load_json(options: OptionGroup, settings: Mapping[str, Any]) -> None:
    """Call each dotted setter with its value. A list is spread over the arguments."""
    with _undone_on_error(options):
        for path, value in settings.items():
            setter: Any = options
            for name in path.split("."):
                setter = _member(setter, name)
            setter(*map(_enum_or_value, value if isinstance(value, list) else [value]))


def _enum_or_value(value: Any) -> Any:
    owner_name, _, member = str(value).removeprefix("poptorch.").partition(".")
    owner = _ENUMS.get(owner_name) or (_MODULES["torch"] if owner_name == "torch" else None)
    return _member(owner, member) if isinstance(value, str) and owner and member else value


@contextlib.contextmanager
def _undone_on_error(options: OptionGroup) -> Iterator[None]:
    before = [(group, dict(group._values), set(group._hints)) for group in options._tree()]
    try:
        yield
    except BaseException:
        for group, values, hints in before:
            vars(group).update(_values=values, _hints=hints)
        raise


def _read(path: str | os.PathLike[str]) -> str:
    with open(path, "rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ConfigFileError(f"{os.fspath(path)} is over 1 MB.", fix="Is it the config file?")
    encoding = next((name for marks, name in _ENCODINGS.items() if data.startswith(marks)), "utf-8")
    # A comment may be in any encoding. A string with a replaced byte is refused when it is read.
    return data.decode(encoding, errors="replace")


def _apply(options: OptionGroup, line: str) -> None:
    try:
        statements = ast.parse(line).body
    except (RecursionError, MemoryError):
        raise ValueError(_TOO_DEEP) from None
    for statement in statements:
        match statement:
            case ast.Expr(ast.Call() as call) if _root(call) not in _MODULES:
                _evaluate(options, call)
            case ast.Assign([ast.Name() | ast.Attribute() as target], value):
                _assign(options, target, _evaluate(options, value))
            case _:
                raise SyntaxError("Write one call on each line, as in deviceIterations(4).")


def _root(node: ast.expr) -> str | None:
    while isinstance(node, ast.Call | ast.Attribute):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def _assign(options: OptionGroup, target: ast.Name | ast.Attribute, value: Any) -> None:
    if isinstance(target, ast.Name):
        group, name = options, target.id
    else:
        group, name = _evaluate(options, target.value), target.attr
    known = group._values if isinstance(group, OptionGroup) else ()
    if name not in known:
        raise _unknown(name, known)
    setattr(group, name, value)


def _evaluate(options: OptionGroup, node: ast.expr | None, depth: int = 0) -> Any:
    def inner(part: ast.expr | None) -> Any:
        return _evaluate(options, part, depth + 1)

    if depth > _MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    match node:
        case ast.Constant(str(text)) if "\ufffd" in text:
            raise ValueError("This string is not UTF-8. Save the file as UTF-8.")
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub() | ast.UAdd(), ast.Constant(int() | float())):
            return ast.literal_eval(node)
        case ast.List(items):
            return list(map(inner, items))
        case ast.Tuple(items):
            return tuple(map(inner, items))
        case ast.Dict(keys, values):
            return dict(zip(map(inner, keys), map(inner, values), strict=True))
        case ast.Name(name):
            scope = {**_MODULES, "options": options}
            return scope[name] if name in scope else _member(options, name, "True", "False", *scope)
        case ast.Attribute(owner, name):
            return _member(_evaluate(options, owner, depth), name)
        case ast.Call(function, args, keywords) if all(each.arg for each in keywords):
            named = {str(each.arg): inner(each.value) for each in keywords}
            return _evaluate(options, function, depth)(*map(inner, args), **named)
    raise SyntaxError("Only literals, options, poptorch's names and torch's dtypes may stand here.")


def _member(owner: Any, name: str, *also_valid: str) -> Any:
    """An attribute of one of our own objects. Nothing else can be reached from a file."""
    names: Iterable[str] = ()
    if isinstance(owner, SimpleNamespace):
        names = vars(owner)
    elif isinstance(owner, enum.EnumType):
        names = owner.__members__
    elif isinstance(owner, OptionGroup):
        public = {each for each in dir(owner) if each[0] != "_"} - _NOT_SETTERS
        names = public | owner._groups().keys()
    elif type(owner).__module__ == strategies.__name__:
        names = [each for each in dir(owner) if each[0] != "_"]
    if name not in names:
        raise _unknown(name, [*names, *also_valid, *_grouped_names(owner)])
    return getattr(owner, name)


def _grouped_names(owner: Any) -> Iterator[str]:
    """A common mistake is to leave the group out."""
    for prefix, group in (owner._groups() if isinstance(owner, OptionGroup) else {}).items():
        yield from (f"{prefix}.{name}" for name in vars(type(group)) if name[0] != "_")


def _unknown(name: str, valid: Iterable[str]) -> AttributeError:
    spellings = {each.rpartition(".")[2].lower(): each for each in sorted(valid)}
    nearest = difflib.get_close_matches(name[:100].lower(), spellings, n=1, cutoff=0)
    advice = f" The nearest valid name is {spellings[nearest[0]]}." if nearest else ""
    return AttributeError(f"Unknown name {name[:100]!r}.{advice}")
