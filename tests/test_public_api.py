"""The public names and signatures. `python -m tests.test_public_api` writes the snapshot again."""

import enum
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import poptorch_like as poptorch
from poptorch_like import operations, parallel, precision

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


def test_the_package_lists_the_names_of_its_parts():
    parts = {*operations.__all__, *parallel.__all__, *precision.__all__}
    assert parts <= set(poptorch.__all__) <= set(dir(poptorch))


IMPORT = """
import sys, torch
before = set(sys.modules)
import poptorch_like as poptorch

assert torch.nn.Module.autocast and torch.nn.Parameter.replicaGrouping
poptorch.DataLoader(poptorch.Options(), range(4))
added = set(sys.modules) - before
light = {"poptorch_like", "onnxruntime", *sys.stdlib_module_names}
assert {name.split(".")[0] for name in added} <= light, added
heavy = "apex executor functional runtime torch_core ops.aten compiler.passes compiler.lower"
assert added.isdisjoint(f"poptorch_like.{name}" for name in heavy.split()), added

# The rest must not mind what is switched on when it loads.
with torch.inference_mode(), torch.device("meta"):
    poptorch.inferenceModel
quiet = poptorch.Options().showCompilationProgressBar(False)
assert poptorch.inferenceModel(lambda x: x + 1, quiet)(torch.ones(1)) == 2
"""


def test_importing_prints_nothing_and_leaves_the_compiler_for_later():
    done = subprocess.run([sys.executable, "-c", IMPORT], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in public_api()))
