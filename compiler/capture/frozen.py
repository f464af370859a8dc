"""Warns when Python state that a trace has frozen does not stay as it was."""

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from poptorch_like.compiler.capture import bytecode, internals
from poptorch_like.compiler.capture.borrow import module_hooks
from poptorch_like.compiler.capture.reads import MOST_ITEMS, Place, Reads
from poptorch_like.compiler.capture.recorder import Recorder, tensors_in
from poptorch_like.compiler.capture.trace import TRACING
from poptorch_like.options.log import warn

_PLAIN = (bool, int, float, str, np.generic)
_MOST_NAMES = 3
_gradient_hooks = operator.attrgetter("_backward_hooks")


class Frozen:
    """What a trace relied on: the objects in `places`, and the `contents` of those that change."""

    def __init__(
        self, places: Sequence[tuple[Place, Any]] = (), contents: Sequence[tuple[Place, Any]] = ()
    ) -> None:
        self._watch(places, contents)

    def _watch(
        self, places: Sequence[tuple[Place, Any]], contents: Sequence[tuple[Place, Any]]
    ) -> None:
        self._places, self._contents = places, contents
        # Laid out so that `check`, which runs on every call, loops in C.
        self._readers, self._objects = [p.read for p, _ in places], [x for _, x in places]
        self._describers, self._described = [p.read for p, _ in contents], [x for _, x in contents]

    def check(self) -> None:
        """Warn, once for each, of the values that have changed."""
        if all(map(operator.is_, map(operator.call, self._readers), self._objects)) and (
            not self._describers or [*map(operator.call, self._describers)] == self._described
        ):
            return
        with TRACING:  # Another thread's trace may have the model on loan.
            changed = {p.name for p, old in self._places if not _is_same(p.read(), old)}
            changed |= {p.name for p, old in self._contents if p.read() != old}
            self._watch(
                *(
                    [(place, place.read()) for place, _ in each if place.name not in changed]
                    for each in (self._places, self._contents)
                )
            )
        if changed:
            warn(
                f"The compiled model does not follow the change of {_some(changed)}: "
                "Python runs only while a model is traced. Wrap the model again, or keep a value "
                "that changes in a buffer and set it with fill_() or copy_()."
            )


class Snapshot:
    """The Python state that `forward` can read, as a trace is about to find it."""

    def __init__(
        self,
        root: nn.Module,
        attributes: Mapping[nn.Module, Mapping[str, Any]],
        trained: Iterable[Tensor],
    ) -> None:
        reads = Reads(root)
        self._codes = reads.codes
        self._modules = [(p, m, {**vars(m), **attributes.get(m, {})}) for p, m in reads.modules]
        wrapped = {(id(vars(root)), key): value for key, value in attributes.get(root, {}).items()}
        self._places = [(p, wrapped.get(key, p.read())) for key, p in reads.places.items()]
        self._contents = [_content(value) for _, value in self._places]
        tables = [table for _, module in reads.modules for table in module_hooks(module)]
        hooks = Place("its hooks", _hook_reader(tables, list(trained)))
        self._hooks = (hooks, hooks.read())

    def frozen_by(self, recorder: Recorder) -> Frozen:
        """What the finished trace relied on. The model must still be as `forward` left it."""
        if lost := list(self._lost_state(recorder)):
            warn(
                f"forward reads and then assigns the attribute {_some(lost)}, but Python runs only "
                "while a model is traced, so each call starts from its present value again. Keep "
                "it with register_buffer, or pass it in and return it."
            )
        places = [
            (place, value)
            for (place, value), content in zip(self._places, self._contents, strict=True)
            # What `forward` changes itself is its scratch, and no setting.
            if place.read() is value and _content(value) == content
            if not isinstance(value, Tensor) or recorder.knows(value)
        ]
        contents = [
            (Place(place.name, functools.partial(_content, value)), content)
            for place, value in places
            if not (isinstance(value, Tensor) and recorder.node(value).meta["varies"])
            if (content := _content(value)) is not None
        ]
        (contents if isinstance(self._hooks[1], list) else places).append(self._hooks)
        return Frozen(places, contents)

    def _lost_state(self, recorder: Recorder) -> Iterator[str]:
        """The attributes in which `forward` has left something for its next call."""
        for prefix, module, before in self._modules:
            for key, value in vars(module).items():
                if _is_same(value, before.get(key)):
                    continue
                is_count = all(isinstance(x, int | float) for x in (value, before.get(key)))
                varies = is_count or any(_varies(x, recorder) for x in tensors_in(value))
                if varies and any(bytecode.carries_over(code, key) for code in self._codes):
                    yield prefix + key


def _some(names: Collection[str]) -> str:
    rest = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(sorted(names)[:_MOST_NAMES]) + rest


def _varies(tensor: Tensor, recorder: Recorder) -> bool:
    is_traced = isinstance(tensor, internals.FakeTensor)
    return is_traced and recorder.node(tensor).meta["varies"]


def _is_same(new: Any, old: Any) -> bool:
    if type(new) in (list, tuple) and type(old) is type(new):
        return len(new) == len(old) and all(map(_is_same, new, old))
    return new is old or (isinstance(new, _PLAIN) and isinstance(old, _PLAIN) and new == old)


def _content(value: Any) -> Any:
    """What shows a write in place to `value`, or None if nothing cheap does."""
    if isinstance(value, Tensor):
        with internals.no_function_modes():
            return None if value.is_inference() else value._version
    if isinstance(value, np.ndarray) and value.size <= MOST_ITEMS:
        return value.tobytes()
    if type(value) is list and 0 < len(value) <= MOST_ITEMS:
        return [item if isinstance(item, _PLAIN) else id(item) for item in value]
    return None


def _hook_reader(tables: list[dict[int, Any]], weights: list[Tensor]) -> Callable[[], object]:
    if weights or any(tables):
        return functools.partial(_hook_numbers, tables, weights)
    return functools.partial(any, tables)  # The usual case in inference, and much quicker.


def _hook_numbers(tables: list[dict[int, Any]], weights: list[Tensor]) -> list[int]:
    with internals.no_function_modes():
        filled = filter(None, itertools.chain(tables, map(_gradient_hooks, weights)))
        return [*itertools.chain.from_iterable(filled)]
