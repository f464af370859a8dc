"""The public names and signatures. `python -m tests.test_public_api` writes the snapshot again."""

import enum
import importlib
import inspect
from pathlib import Path

import poptorch_like as poptorch

SNAPSHOT = Path(__file__).with_name("public_api.txt")
MODULES = (
    *("", ".optim", ".functional", ".torch_core", ".apex.amp", ".apex.fp16_utils"),
    *(".apex.normalization", ".apex.optimizers", ".apex.parallel"),
)


def _is_ours(item):
    return getattr(item, "__module__", "").startswith("poptorch_like")


def _parameters(function):
    def spelled(parameter):
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        if parameter.default is parameter.empty:
            return stars + parameter.name
        is_plain = isinstance(parameter.default, bool | int | float | str | None)
        return f"{parameter.name}={parameter.default if is_plain else '...'}"

    return f"({', '.join(map(spelled, inspect.signature(function).parameters.values()))})"


def _lines(name, item, members=True):
    if inspect.isfunction(item) and _is_ours(item):
        yield name + _parameters(item)
    elif isinstance(item, enum.EnumType):
        yield from (f"{name}.{member.name} = {member.value}" for member in item)
    else:
        yield name
    if members and inspect.isclass(item) and not isinstance(item, enum.EnumType):
        keys = {key for base in item.__mro__ if _is_ours(base) for key in vars(base)}
        for key in sorted(key for key in keys if key[0] != "_" or key == "__init__"):
            yield from _lines(f"{name}.{key}", getattr(item, key), members=False)


def public_api():
    options = poptorch.Options()
    for group in ("Training", "Precision", "Distributed", "Jit", "TensorLocations"):
        yield from _lines(f"Options.{group}", type(getattr(options, group)))
    for suffix in MODULES:
        module = importlib.import_module(f"poptorch_like{suffix}")
        for name in sorted(module.__all__):
            yield from _lines(f"{suffix}.{name}"[1:], getattr(module, name))


def test_the_public_api_is_the_snapshot():
    assert list(public_api()) == SNAPSHOT.read_text().splitlines()


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in public_api()))
