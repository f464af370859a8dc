"""The private names of torch and of ONNX Runtime live in one module each."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest

from poptorch_like import _onnxruntime, _torch

ROOT = Path(__file__).parents[1]
FOLDERS = ("options", "ops", "compiler", "runtime", "poptorch_like")
SOURCES = {
    path: ast.parse(path.read_text())
    for folder in FOLDERS
    for path in {found.resolve() for found in (ROOT / folder).rglob("*.py")}
}
HOMES = {Path(module.__file__).resolve() for module in (_torch, _onnxruntime)}
OF_PYTHON = {"_asdict", "_bootstrap", "_field_defaults", "_fields", "_find_and_load", "_getframe"}
OF_PYTHON |= {"_make", "_replace", "_fields_", "_type_", "_Unpickler"}
OF_TRANSFORMERS = {"_attn_implementation"}
SET_BY_NAME = {"_frozen"}


def is_private(name):
    return re.match("_[A-Za-z]", name)


def defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.id if isinstance(node, ast.Name) else node.attr


def used(tree):
    """The names of ATen's operators are those of its schemas, whatever they start with."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "aten":
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and not node.module.startswith("poptorch_like"):
            yield from (*node.module.split("."), *(alias.name for alias in node.names))


def test_no_other_module_uses_one():
    others = {path: tree for path, tree in SOURCES.items() if path not in HOMES}
    known = {name for tree in others.values() for name in defined(tree)}
    known |= OF_PYTHON | OF_TRANSFORMERS | SET_BY_NAME
    found = {(path.name, name) for path, tree in others.items() for name in used(tree)}
    assert {(file, name) for file, name in found if is_private(name) and name not in known} == set()


def test_those_in_torchs_extension_are_looked_up_on_import():
    tree = SOURCES[Path(_torch.__file__).resolve()]
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    text = " ".join(map(ast.unparse, functions))
    assert set(re.findall(r"\btorch\.(_C(?:\.\w+)+)", text)) <= set(_torch.USED_LATER.split())


def test_a_torch_that_lacks_one_names_the_versions_that_work():
    program = "import torch; del torch._C._current_autograd_node; import poptorch_like"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert re.search("ImportError: torch .*_current_autograd_node.* 2.11 to 2.14", done.stderr)


def test_an_onnxruntime_that_lacks_one_names_the_versions_that_work():
    with pytest.raises(ImportError, match=r"onnxruntime .*_iobinding.* known to work: 1\.32"):
        _onnxruntime.native(object.__new__(onnxruntime.IOBinding))
