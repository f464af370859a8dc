import dataclasses
import enum
import typing

import pytest
import torch

import poptorch_like as poptorch
from poptorch_like.compiler.executable import Executable
from poptorch_like.compiler.formats import schema
from poptorch_like.compiler.lower.update import OptimizerPlan
from poptorch_like.compiler.records import FormatError, defaults_of, is_record
from poptorch_like.ops.ir import Graph, Origin
from poptorch_like.options.settings import Settings
from tests import models


def stored_names(kind):
    if issubclass(kind, enum.Enum):
        return set(kind.__members__)
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    unstored = {field.name for field in fields if not field.compare}
    return set(defaults_of(kind)) - unstored - schema.DERIVED.get(kind, set())


def stored_classes():
    """Graphs are stored as ONNX, and the members of public enums keep their names."""
    found, waiting = set(), [Executable, Origin, Settings, OptimizerPlan]
    while waiting:
        kind = waiting.pop()
        waiting += typing.get_args(kind)
        if isinstance(kind, enum.EnumMeta) and getattr(poptorch, kind.__name__, None) is not kind:
            found.add(kind)
        elif is_record(kind) and kind is not Graph and kind not in found:
            found.add(kind)
            derived = schema.DERIVED.get(kind, ())
            waiting += [hint for k, hint in typing.get_type_hints(kind).items() if k not in derived]
    return found


def test_each_field_that_a_file_can_hold_has_a_key_of_its_own():
    keyed = {kind: set(row) for kind, row in schema.STORED_KEYS.items()}
    assert keyed == {kind: stored_names(kind) for kind in stored_classes()}
    assert all(len(set(row.values())) == len(row) for row in schema.STORED_KEYS.values())


def test_a_file_holds_the_keys_and_not_the_names(monkeypatch):
    class Colour(enum.Enum):
        RED = 1

    class Dot(typing.NamedTuple):
        colour: Colour
        radius: int = 1

    monkeypatch.setitem(schema.STORED_KEYS, Colour, {"RED": "r"})
    monkeypatch.setitem(schema.STORED_KEYS, Dot, {"colour": "c", "radius": "size"})
    assert schema.encode(Dot(Colour.RED, 2)) == {"c": "r", "size": 2}
    assert schema.decode(Dot, {"c": "r", "size": 2}) == Dot(Colour.RED, 2)
    with pytest.raises(FormatError, match="uses radius, which this release does not know"):
        schema.decode(Dot, {"c": "r", "radius": 2})


def test_the_kinds_of_slots_and_tasks_are_found_again_from_their_names():
    model = models.normed()
    poptorch.BeginBlock(model.net[3], ipu_id=1)
    options = poptorch.Options().replicationFactor(2).useDevices([f"cpu:{i}" for i in range(4)])
    options.Training.gradientAccumulation(3)
    trainer = poptorch.trainingModel(model, options, torch.optim.Adam(model.parameters()))
    trainer.compile(*models.batch(12))
    for executable in (trainer._latest.portable, trainer._latest.executable):
        restored = schema.restore(*schema.store(executable, "programs"))
        assert (restored.slots, restored.schedule) == (executable.slots, executable.schedule)
