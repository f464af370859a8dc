"""Turns the changes that a trace has made to Python's state into writes."""

import functools
import itertools
import operator
import types
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, fx, nn

from poptorch_like import _torch
from poptorch_like.compiler.capture.python import pytree, writes
from poptorch_like.compiler.capture.python.bytecode import Use
from poptorch_like.compiler.capture.python.numbers import Symbol
from poptorch_like.compiler.capture.python.sources import (
    MISSING,
    Contents,
    Source,
    holds,
    is_same,
    items_of,
)
from poptorch_like.compiler.capture.python.state import PythonState, Record
from poptorch_like.compiler.capture.tracer.recorder import Recorder
from poptorch_like.ops.ir.symints import SYMBOLIC, from_torch
from poptorch_like.options.errors import Error


class WriteMaker:
    """Makes the writes inside a trace, while the sources still hold what `forward` left there."""

    def __init__(
        self,
        recorder: Recorder,
        state: PythonState,
        to_fake: Callable[[Tensor], Tensor],
        real_by_fake: Callable[[], Mapping[int, Tensor]],
    ) -> None:
        self._recorder, self._state = recorder, state
        self._to_fake, self._real_by_fake = to_fake, real_by_fake
        self.computed: dict[fx.Node, int] = {}
        """The tensors that the programs must compute for the writes, each with its index."""
        self.constants: list[tuple[Source, Tensor]] = []
        """The stored tensors that only constants lead to. Each call stores the same objects."""
        self.real_attributes: list[tuple[dict[str, Any], str, Tensor]] = []
        """What the modules that forward has made are to get for their fake tensors."""

    def write_for(self, record: Record) -> writes.Write | None:
        """None if the change need not be made again."""
        source, before, now = record.source, record.before, record.source.read()
        head = source, record.path
        if not isinstance(source, Contents):
            if record.use is Use.UPDATED and type(before) is type(now) is int:
                return writes.Increment(*head, now - before)
            is_remade = self._is_remade(now, before)
            return None if is_remade else writes.Assign(*head, self._stored(record, now))
        if record.has_only_grown():
            items = self._stored(record, now[len(before) :])
            return writes.Append(*head, items) if items.tensors or record.path else None
        old, new = items_of(before), items_of(now)
        if holds(list(new), _torch.FakeTensor):
            raise self._refusal(source, "a tensor as a key")
        # The order of a set may differ in the next call.
        moved = {} if isinstance(source.owner, set) else {id(x): key for key, x in old.items()}

        def item_for(key: Any, item: Any) -> Any:
            if key in old and moved and (old[key] is item or self._is_remade(item, old[key])):
                return key
            return moved[id(item)] if id(item) in moved else self._stored(record, item)

        refill = {key: item_for(key, item) for key, item in new.items()}
        is_idle = len(new) == len(old) and all(map(operator.eq, refill.values(), old))
        return None if is_idle and list(new) == list(old) else writes.Refill(*head, refill)

    def _is_remade(self, new: Any, old: Any) -> bool:
        """Whether forward has made a module or a function again that is just like the old one."""
        if type(new) is not type(old) or self._state.has_found(new):
            return False
        if isinstance(new, types.FunctionType):
            return is_same(_function_parts(new), _function_parts(old))
        if not isinstance(new, nn.Module):
            return False
        tensors: list[Tensor] = []
        specs = [pytree.flatten(vars(each) | {"training": None}, tensors) for each in (new, old)]
        return not tensors and specs[0] == specs[1]

    def _stored(self, record: Record, value: Any) -> writes.Stored | writes.Evaluated:
        if type(value) is Symbol:
            return writes.Evaluated(value.evaluate)
        tensors: list[Tensor] = []
        try:
            # A size that is stored in the model's own state is fixed.
            spec = pytree.flatten(value, tensors).map_integers(from_torch if record.path else int)
        except Error:
            raise self._refusal(record.source, "an iterator, or tensors in a set") from None
        for constant in spec.constants():
            if not self._state.has_found(constant):
                self._make_real(record.source, constant)
        fakes = list(map(self._to_fake, tensors))
        reals = self._real_by_fake() if fakes else {}
        parts = [reals[id(x)] if id(x) in reals else self._computed(record, x) for x in fakes]
        return writes.Stored(spec, parts)

    def _computed(self, record: Record, fake: Tensor) -> Tensor | int:
        if isinstance(fake, nn.Parameter):
            raise self._refusal(record.source, "a new parameter")
        node = self._recorder.node(fake)
        if node.meta["varies"] or record.path:
            return self.computed.setdefault(node, len(self.computed))
        return self._constant(record.source, node)

    def _constant(self, source: Source, node: fx.Node) -> Tensor:
        with _torch.real_tensors():
            value: Tensor = self._recorder.constant_value(node).clone()
        self.constants.append((source, value))
        return value

    def _make_real(self, source: Source, value: Any) -> None:
        """A module or a function that forward has made is stored as it is, without fake tensors."""
        is_function = isinstance(value, types.FunctionType | functools.partial)
        if is_function and holds(value, (_torch.FakeTensor, *SYMBOLIC)):
            raise self._refusal(source, "a function that holds computed tensors")
        modules = value.modules() if isinstance(value, nn.Module) else ()
        for module in itertools.filterfalse(self._state.has_found, modules):
            if list(module.parameters(recurse=False)):
                raise self._refusal(source, "a new layer with parameters")
            for table in (vars(module), *_torch.weight_registries(module)):
                fakes = {k: x for k, x in table.items() if isinstance(x, _torch.FakeTensor)}
                for key, node in zip(fakes, map(self._recorder.node, fakes.values()), strict=True):
                    if node.meta["varies"]:
                        raise self._refusal(source, "a new layer with computed tensors")
                    self.real_attributes.append((table, key, self._constant(source, node)))

    def _refusal(self, source: Source, what: str) -> Error:
        return Error(
            f"forward stores {what} in {source.name}, which a compiled call cannot do again.",
            self._state.line_of(source),
            "Make layers and parameters in __init__, and store tensors in lists, tuples or dicts.",
        )


def _function_parts(function: types.FunctionType) -> tuple[Any, ...]:
    cells = (cell for cell in function.__closure__ or () if cell != types.CellType())
    contents = tuple(cell.cell_contents for cell in cells)
    return function.__code__, function.__defaults__, function.__kwdefaults__ or MISSING, contents
