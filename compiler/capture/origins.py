"""Finds the user's line and the module that an operation comes from."""

import os
import sys
import traceback
from collections.abc import Mapping
from types import FrameType

import torch
from torch.utils import checkpoint

from poptorch_like.compiler.capture import internals
from poptorch_like.compiler.capture.sites import Sites
from poptorch_like.ops.ir import Origin
from poptorch_like.options.errors import SourceLine
from poptorch_like.options.log import OWN_FOLDERS
from poptorch_like.options.settings import Settings

_LIBRARIES = (
    *OWN_FOLDERS,
    os.path.dirname(torch.__file__) + os.sep,
    os.__file__[: -len("os.py")] + "contextlib.py",
)


class Origins:
    """A backward operation has the origin of the forward one that it differentiates."""

    def __init__(self, paths: Mapping[int, str], settings: Settings) -> None:
        self._paths = paths
        self._excludes = settings.source_excludes
        self._sites = Sites(settings.parallel)
        self._forward: dict[int, Origin] = {}
        self._names_modules = settings.module_namescope
        self._scopes: list[tuple[str, str]] = []
        """Each open `NameScope`, after the module that opened it."""

    def open_scope(self, name: str) -> None:
        self._scopes.append((self._from_stack()[1] or "", name))

    def close_scope(self) -> None:
        self._scopes.pop()

    def here(self) -> Origin:
        number = internals.backward_number()
        if number is None:
            source, module = self._from_stack()
            site = self._sites.here(source, module is not None)
            origin = Origin(source, module or "", site=site, scope=self._scope(module or ""))
        else:
            origin = self._forward.get(number, Origin())._replace(backward=True, recomputed=False)
            if not _is_recomputing():
                return origin
            source, module = self._from_stack()
            module = module or origin.module
            origin = Origin(source, module, True, origin.site, True, self._scope(module))
        self._forward.setdefault(internals.forward_number(), origin)
        return origin

    def _scope(self, module: str) -> str | None:
        """The module's path, with each open scope after the part that opened it."""
        if self._names_modules and not self._scopes:
            return None
        parts = module.split(".") if module and self._names_modules else []
        for opener, name in reversed(self._scopes):
            is_inside = self._names_modules and f"{module}.".startswith(f"{opener}.")
            parts.insert(opener.count(".") + 1 if opener and is_inside else 0, name)
        return "/".join(parts)

    def _from_stack(self) -> tuple[SourceLine | None, str | None]:
        source = module = None
        frame: FrameType | None = sys._getframe()
        while frame and (source is None or module is None):
            code = frame.f_code
            if code is internals.MODULE_CALL:
                module = self._paths.get(id(frame.f_locals["self"])) if module is None else module
            elif source is None and self._is_users(code.co_filename):
                source = SourceLine(code.co_filename, frame.f_lineno, code.co_qualname)
            frame = frame.f_back
        return source, module

    def line_of(self, error: BaseException) -> SourceLine | None:
        """The user's line at which `error` was raised."""
        for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
            if self._is_users(frame.f_code.co_filename):
                return SourceLine(frame.f_code.co_filename, line, frame.f_code.co_qualname)
        return None

    def _is_users(self, file: str) -> bool:
        return not file.startswith(_LIBRARIES) and not any(part in file for part in self._excludes)


def _is_recomputing() -> bool:
    """Whether `torch.utils.checkpoint` is running a forward pass inside the innermost backward."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename != torch.autograd.graph.__file__:
        if frame.f_code.co_filename == checkpoint.__file__:
            return True
        frame = frame.f_back
    return False
