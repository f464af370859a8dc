"""Monitors which Python code runs during a trace, through the interpreter's profiling hook."""

import contextlib
import datetime
import functools
import importlib._bootstrap
import io
import multiprocessing.synchronize
import os
import queue
import random
import re
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, ParamSpec, Protocol, TypeVar

import numpy as np
import torch

from poptorch_like.compiler.capture.python import bytecode
from poptorch_like.compiler.capture.tracer.subclasses import EagerType
from poptorch_like.ops.ir import size
from poptorch_like.options.log import OWN_FOLDERS

P = ParamSpec("P")
R = TypeVar("R")

_TORCH = os.path.dirname(torch.__file__) + os.sep
_PYTHON = (sysconfig.get_path("stdlib") + os.sep, "<frozen")
_PACKAGES = (f"site-packages{os.sep}", f"dist-packages{os.sep}")
_TRACER = ("compiler", "runtime", "executor", "_torch.py")
_MACHINERY = (
    *(folder + part for folder in OWN_FOLDERS for part in _TRACER),
    *(folder for folder in OWN_FOLDERS if os.path.basename(folder[:-1]) in _TRACER),
    *(_TORCH + part for part in ("_", "fx", "overrides.py", os.path.join("utils", "_"))),
    *(os.path.join(os.path.dirname(_TORCH[:-1]), name, "") for name in ("sympy", "mpmath")),
    os.path.dirname(size.__file__),
    *(_PYTHON[0] + part for part in ("logging", "warnings.py", "contextlib.py", "inspect.py")),
)
"""The files whose code runs in any trace, and reads nothing on the model's behalf."""
_NEW_MODULE = torch.nn.Module.__init__.__code__
_IMPORT = importlib._bootstrap._find_and_load.__code__  # type: ignore[attr-defined]
_ENVIRONMENT = type(os.environ).__getitem__.__code__
_SEED = random.Random.seed.__code__
_EVENT = multiprocessing.synchronize.Event.is_set.__code__
_LOCK = type(threading.Lock())
_FORMATTED_ATTRIBUTE = re.compile(r"\.(\w+)(?=[^{}]*\})")
"""Finds the `k` of `"{0.k}"`, which `str.format` reads although no bytecode names it."""
_NAME_TAKERS = frozenset(map(id, (getattr, hasattr, setattr, delattr)))

_ENTROPY, _FILE = "an unseeded random generator", "a file"
_CLOCKS = (
    *("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime"),
    *("localtime", "gmtime", "now", "utcnow", "today"),
)
_OUTSIDE_READERS = frozenset(
    {*_CLOCKS, *(f"{name}_ns" for name in _CLOCKS), "get", "get_nowait"}
    | {"open", "read", "readline", "readlines", "getvalue", "stat", "listdir"}
    | {"locked", "format", "format_map"}
)
"""The names of the built-in functions that may read what no bytecode shows."""
_FILE_READERS = (os.path.dirname(np.__file__) + os.sep, f"{_TORCH}serialization.py")
"""With Python's own, the code through which a model reads a file."""


class Listener(Protocol):
    def on_code(self, frame: FrameType) -> None:
        """The code of `frame` is about to run for the first time."""

    def on_computed_names(self, frame: FrameType) -> None:
        """`frame` may reach any attribute of the objects that it has at hand."""

    def on_attribute(self, name: str) -> None:
        """An attribute of this name may be about to be read or written."""

    def on_environment(self, name: str) -> None:
        """An environment variable is about to be read."""

    def on_new_module(self, module: torch.nn.Module) -> None:
        """A module is being made."""

    def on_outside_read(self, name: str) -> None:
        """Something is being read that no guard can compare, such as the clock."""


def is_standard(code: CodeType) -> bool:
    """Whether `code` is Python's, torch's or this library's."""
    return is_stdlib_file(code.co_filename) or code.co_filename.startswith((_TORCH, *OWN_FOLDERS))


def is_stdlib_file(file: str) -> bool:
    return file.startswith(_PYTHON) and not any(part in file for part in _PACKAGES)


def is_installed(code: CodeType) -> bool:
    return any(part in code.co_filename for part in _PACKAGES)


def is_layer(code: CodeType) -> bool:
    """Whether `code` is part of `torch.nn`."""
    return code.co_filename.startswith(f"{_TORCH}nn{os.sep}")


class Monitor:
    """Tells a listener what the code that runs on this thread may read."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._handlers: dict[int, Callable[[FrameType, str], None] | None] = {
            id(_IMPORT): self._on_import,
            id(_ENVIRONMENT): self._on_environment,
            id(_SEED): self._on_seed,
            id(_EVENT): self._on_shared_event,
            id(_NEW_MODULE): self._on_new_module,
        }
        """By the id of each code that has run, what to do at each of its events."""
        self._codes: list[CodeType] = []  # Holds them, so that no id is used twice.
        self._frames_with_eager_type: set[int] = set()
        self.on_identity_test: Callable[[FrameType], None] | None = None
        """If it is set, it gets each frame that may test the identity of what it has at hand."""
        self._outer: Monitor | None = None
        """The monitor that was running before this one, which goes on seeing every event."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        profiler = sys.getprofile()
        owner = getattr(profiler, "__self__", None)
        self._outer = owner if isinstance(owner, Monitor) and owner is not self else None
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(profiler if callable(profiler) else None)
            if hasattr(profiler, "enable"):  # cProfile's object is no function.
                profiler.enable()  # type: ignore[union-attr]

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if self._outer:
            self._outer._on_event(frame, event, function)
        try:
            handler = self._handlers[id(frame.f_code)]
        except KeyError:
            handler = self._on_new_code(frame)
        if handler:
            handler(frame, event)
        if event == "c_call":
            if id(function) in _NAME_TAKERS and not frame.f_code.co_filename.startswith(_MACHINERY):
                for value in frame.f_locals.values():
                    if type(value) is str:
                        self._listener.on_attribute(value)
            elif function is os.urandom:
                self._listener.on_outside_read(_ENTROPY)
            elif function.__name__ in _OUTSIDE_READERS and type(function.__self__) is not dict:
                if type(function.__self__) is str:
                    self._on_format(frame, function.__self__)
                name = _outside_source(function)
                if name and _is_for_model(frame, is_file=name == _FILE):
                    self._listener.on_outside_read(name)

    def _on_format(self, frame: FrameType, template: str) -> None:
        if not frame.f_code.co_filename.startswith(_MACHINERY):
            for attribute in _FORMATTED_ATTRIBUTE.findall(template):
                self._listener.on_attribute(attribute)

    def _on_new_code(self, frame: FrameType) -> Callable[[FrameType, str], None] | None:
        code, handler = frame.f_code, None
        self._codes.append(code)
        if not code.co_filename.startswith(_MACHINERY):
            self._listener.on_code(frame)
            # `nn.Module` and this library look only for their own bookkeeping in that way.
            is_trusted = code.co_filename.startswith((_NEW_MODULE.co_filename, *OWN_FOLDERS))
            names = bytecode.names_in(code)
            if names.are_computed and not is_trusted:
                handler = self._on_computed_names
            may_ask = not (is_installed(code) and {"Tensor", "Parameter"}.isdisjoint(code.co_names))
            if "type" in names.globals and may_ask and not is_standard(code):
                handler = functools.partial(self._with_eager_type, handler)
            if self.on_identity_test and not is_standard(code) and bytecode.tests_identity(code):
                handler = functools.partial(self._with_identity_tests, handler)
        self._handlers[id(code)] = handler
        return handler

    def _on_computed_names(self, frame: FrameType, _event: str) -> None:
        self._listener.on_computed_names(frame)

    def _with_identity_tests(
        self, handler: Callable[[FrameType, str], None] | None, frame: FrameType, event: str
    ) -> None:
        if handler:
            handler(frame, event)
        if event == "call" and self.on_identity_test:
            self.on_identity_test(frame)

    def _with_eager_type(
        self, handler: Callable[[FrameType, str], None] | None, frame: FrameType, event: str
    ) -> None:
        """For `type(x) is Tensor`, which no tensor can answer: a global hides the built-in."""
        if handler:
            handler(frame, event)
        if event == "call" and "type" not in frame.f_globals:
            frame.f_globals["type"] = EagerType
            self._frames_with_eager_type.add(id(frame))
        elif event == "return" and id(frame) in self._frames_with_eager_type:
            self._frames_with_eager_type.remove(id(frame))
            del frame.f_globals["type"]

    def _on_environment(self, frame: FrameType, event: str) -> None:
        if event == "call" and isinstance(name := frame.f_locals["key"], str):
            self._listener.on_environment(name)

    def _on_seed(self, frame: FrameType, event: str) -> None:
        if event == "call" and frame.f_locals["a"] is None:
            self._listener.on_outside_read(_ENTROPY)

    def _on_shared_event(self, frame: FrameType, event: str) -> None:
        if event == "call" and frame.f_back and _is_for_model(frame.f_back, is_file=False):
            self._listener.on_outside_read("a multiprocessing.Event")

    def _on_new_module(self, frame: FrameType, event: str) -> None:
        if event == "call":
            self._listener.on_new_module(frame.f_locals["self"])

    def _on_import(self, importing: FrameType, event: str) -> None:
        """A module is imported once, so what it does on the way is no part of `forward`."""

        def wait(frame: FrameType, event: str, _function: Any) -> None:
            if frame is importing and event == "return":
                sys.setprofile(self._on_event)

        if event == "call":
            sys.setprofile(wait)


def _outside_source(function: Any) -> str | None:
    """What one of the `_OUTSIDE_READERS` reads, if that is indeed outside Python's state."""
    owner = function.__self__
    if owner is time or owner is datetime.datetime or owner is datetime.date:
        return "the clock"
    if type(owner) is queue.SimpleQueue:
        return "a queue"
    if type(owner) is _LOCK:
        return "a lock"
    is_file = function in (open, os.stat, os.listdir) or issubclass(type(owner), io.IOBase)
    return _FILE if is_file else None


def _is_for_model(frame: FrameType, *, is_file: bool) -> bool:
    """A library reads the clock and files for its logs and caches, which change no result."""
    while is_file and frame.f_back:
        file = frame.f_code.co_filename
        if file.startswith(_MACHINERY) or not (
            is_stdlib_file(file) or file.startswith(_FILE_READERS)
        ):
            break
        frame = frame.f_back
    return not (is_standard(frame.f_code) or is_installed(frame.f_code))


def unmonitored(function: Callable[P, R]) -> Callable[P, R]:
    """Hide the calls that `function` makes from a `Monitor`, which also spares their slowdown."""

    @functools.wraps(function)
    def hidden(*args: P.args, **kwargs: P.kwargs) -> R:
        profiler = sys.getprofile()
        if not isinstance(getattr(profiler, "__self__", None), Monitor):
            return function(*args, **kwargs)
        sys.setprofile(None)
        try:
            return function(*args, **kwargs)
        finally:
            sys.setprofile(profiler)

    return hidden
