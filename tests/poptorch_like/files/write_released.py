"""Wrote `released/`, once. A later release adds a folder of its own, and leaves this one alone.

It ran as `python write_released.py released`, with commit 8e36e8f's package and
`tests/stored_models.py` on PYTHONPATH.
"""

import importlib
import inspect
import json
import sys
import tempfile
import zipfile
from pathlib import Path

import torch

import poptorch_like as poptorch
from poptorch_like.apex import amp
from tests import stored_models
from tests.test_public_api import MODULES


def write_training(name, folder):
    """Saves everything after one step, along with what the next two steps give."""
    torch.manual_seed(0)
    first, *batches = [(torch.randn(8, 1, 4, 4), torch.randint(3, (8,))) for _ in range(3)]
    model, options, optimizer = stored_models.SETUPS[name]()
    trainer = poptorch.trainingModel(model, options, optimizer)
    trainer(*first)
    trainer.save(folder / f"{name}.poptorch")
    torch.save((model, options, optimizer), folder / f"{name}.objects.pt")
    states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    states |= {"amp": amp.state_dict()} if name.startswith("amp") else {}
    torch.save(states, folder / f"{name}.states.pt")
    outputs = [[x.as_subclass(torch.Tensor).clone() for x in trainer(*batch)] for batch in batches]
    expected = {"batches": batches, "outputs": outputs, "model": model.state_dict()}
    expected |= {"amp": amp.state_dict()} if name.startswith("amp") else {}
    torch.save(expected, folder / f"{name}.next.pt")


def optimizer_record(kind, folder):
    """What a saved executable says about an optimizer of this class."""
    model = stored_models.dense()
    trainer = poptorch.trainingModel(model, optimizer=kind(model.parameters(), lr=0.1))
    file = Path(folder, "model.poptorch")
    trainer.compileAndExport(file, torch.ones(1, 16), torch.tensor([0]), export_model=False)
    with zipfile.ZipFile(file) as members:
        return json.loads(members.read("manifest.json"))["compiled_for"]["optimizer"]


def public_objects():
    """By its public name, the module and name under which pickle stores each class or function."""
    found = {}
    for module in (importlib.import_module(f"poptorch_like{suffix}") for suffix in MODULES):
        for name in module.__all__:
            item = getattr(module, name)
            if inspect.isclass(item) or inspect.isfunction(item):
                found[f"{module.__name__}:{name}"] = f"{item.__module__}:{item.__qualname__}"
    return found


def main(folder):
    folder.mkdir()
    for name in stored_models.SETUPS:
        write_training(name, folder)
    torch.save(poptorch.inferenceModel(torch.tanh).model, folder / "function.pt")
    with tempfile.TemporaryDirectory() as scratch:
        records = {k: optimizer_record(v, scratch) for k, v in stored_models.OPTIMIZERS.items()}
    for name, table in (("optimizers", records), ("public_objects", public_objects())):
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
