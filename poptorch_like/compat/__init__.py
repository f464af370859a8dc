"""Makes `poptorch`, the rest of Graphcore's SDK and `apex` resolve to this library, on request."""

import importlib
import importlib.abc
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from poptorch_like.compat import private
from poptorch_like.options import log

_ALIASES = {
    "poptorch": "poptorch_like",
    "poptorch_core": "poptorch_like.poptorch_core",
    "popart": "poptorch_like.compat.popart",
    "popdist": "poptorch_like.compat.popdist",
    "horovod": "poptorch_like.compat.horovod",
    "libpvti": "poptorch_like.compat.libpvti",
    "apex": "poptorch_like.apex",
    "amp_C": "poptorch_like.apex.amp_C",
    **{f"poptorch.{name}": f"{private.__name__}.{name}" for name in private.MODULES},
}
_SHIMS = str(Path(__file__).with_name("shims"))


class _Release(importlib.metadata.Distribution):
    """The last release of PopTorch, for libraries that ask which one is installed."""

    def read_text(self, filename: str) -> str | None:
        return "Name: poptorch\nVersion: 3.4.0\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Path:
        return Path(_SHIMS, path)


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Answers an import with the very module that it stands for, so that none is loaded twice."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        top, dot, rest = name.partition(".")
        if top not in _ALIASES:
            return None
        if not rest and (real := self._installed(top)):
            return real
        if rest and sys.modules[top].__name__ != _ALIASES[top]:
            return None
        ours = _ALIASES.get(name, _ALIASES[top] + dot + rest)
        return ModuleSpec(name, self, loader_state=ours) if importlib.util.find_spec(ours) else None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        # A script may set the log's variables before its import, but after the runner's.
        log.follow_environment()
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)

    def find_distributions(self, context: Any = None) -> list[_Release]:
        """Only a question by name gets it, so that no list of installed packages has it."""
        is_asked = getattr(context, "name", None) == "poptorch"
        return [_Release()] if is_asked and not self._installed("poptorch") else []

    def _installed(self, name: str) -> ModuleSpec | None:
        """A mere folder of that name has no origin, and does not count."""
        path = [entry for entry in sys.path if entry != _SHIMS]
        for finder in sys.meta_path:
            spec = finder is not self and finder.find_spec(
                name, path if finder is PathFinder else None
            )
            if spec and spec.origin:
                return spec
        return None


_FINDER = _Aliases()


def install() -> None:
    """Alias the packages, here and in child processes. One that is installed is kept."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    # Children of `multiprocessing` inherit the first list, and all others the second.
    if _SHIMS not in sys.path:
        sys.path.append(_SHIMS)
    inherited = os.environ.get("PYTHONPATH", "")
    if _SHIMS not in inherited.split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (inherited, _SHIMS)))


def _take_over(name: str) -> None:
    """Replace the shim that a child process is importing."""
    install()
    del sys.modules[name]
    importlib.import_module(name)
