"""Finds the user's line, the module and the pipeline stage that an operation comes from."""

import contextlib
import os
import sys
import traceback
from collections.abc import Mapping
from types import FrameType

import torch
from torch.utils import checkpoint

from poptorch_like import _torch
from poptorch_like.ops import context
from poptorch_like.ops.ir import Origin, StageAssignment
from poptorch_like.options.enums import AutoStage
from poptorch_like.options.errors import Error, SourceLine
from poptorch_like.options.group import require
from poptorch_like.options.log import OWN_FOLDERS
from poptorch_like.options.parallel import ParallelSettings
from poptorch_like.options.settings import Settings
from poptorch_like.options.strategies import Mode

_LIBRARIES = (*OWN_FOLDERS, os.path.dirname(torch.__file__) + os.sep, contextlib.__file__)


class Origins:
    """Finds each operation's origin. A backward one has that of the one it differentiates."""

    def __init__(self, paths: Mapping[int, str], settings: Settings) -> None:
        self._paths = paths
        self._excludes = settings.source_excludes
        self._assigner = StageAssigner(settings.parallel)
        self._forward: dict[int, Origin] = {}
        self._names_modules = settings.module_namescope
        self._scopes: list[tuple[str, str]] = []
        """Each open `NameScope`, after the module that opened it."""

    def open_scope(self, name: str) -> None:
        self._scopes.append((self._from_stack()[1] or "", name))

    def close_scope(self) -> None:
        del self._scopes[-1:]

    def here(self) -> Origin:
        number = _torch.backward_number()
        if number is None:
            source, module = self._from_stack()
            assignment = self._assigner.here(source, module is not None)
            origin = Origin(
                source, module or "", assignment=assignment, scope=self._scope(module or "")
            )
        else:
            origin = self._forward.get(number, Origin())._replace(backward=True, recomputed=False)
            if not _is_recomputing():
                return origin
            source, module = self._from_stack()
            module = module or origin.module
            origin = Origin(source, module, True, origin.assignment, True, self._scope(module))
        self._forward.setdefault(_torch.forward_number(), origin)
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
            if code is _torch.MODULE_CALL:
                module = self._paths.get(id(frame.f_locals["self"])) if module is None else module
            elif source is None and self._is_user_file(code.co_filename):
                source = SourceLine(code.co_filename, frame.f_lineno, code.co_qualname)
            frame = frame.f_back
        return source, module

    def line_of(self, error: BaseException) -> SourceLine | None:
        """The user's line at which `error` was raised."""
        for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
            if self._is_user_file(frame.f_code.co_filename):
                return SourceLine(frame.f_code.co_filename, line, frame.f_code.co_qualname)
        return None

    def _is_user_file(self, file: str) -> bool:
        return not file.startswith(_LIBRARIES) and not any(part in file for part in self._excludes)


def _is_recomputing() -> bool:
    """Whether `torch.utils.checkpoint` is running a forward pass inside the innermost backward."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename != torch.autograd.graph.__file__:
        if frame.f_code.co_filename == checkpoint.__file__:
            return True
        frame = frame.f_back
    return False


class StageAssigner:
    """Gives the blocks that a trace opens their stage, IPU and phase."""

    def __init__(self, settings: ParallelSettings) -> None:
        self._settings, self._strategy = settings, settings.strategy
        self._assignment = StageAssignment()
        self._known: dict[str, StageAssignment] = {}
        self._noted = False

    def here(self, source: SourceLine | None, in_model: bool) -> StageAssignment:
        """The stage assignment of an operation of the forward pass."""
        blocks = context.blocks() or context.Blocks()
        for block, ipu in blocks.opened[self._assignment.block_index :]:
            assignment = self._known[block] = self._resolve(block, ipu, source)
            self._assignment = assignment._replace(block_index=self._assignment.block_index + 1)
        if blocks.is_closed and in_model and not self._noted:
            self._noted = True
            self._settings.note_portability(
                "No active Block: an operation follows the end of block "
                f"{self._assignment.block!r}.",
                "Move it into a block.",
                source,
            )
        return self._assignment

    def _resolve(self, block: str, ipu: int | None, source: SourceLine | None) -> StageAssignment:
        earlier = self._known.get(block)
        if ipu is None and earlier is not None:
            return earlier
        if self._strategy.stages:
            return self._listed(block, ipu, source)
        if self._strategy.auto_stage == AutoStage.AutoIncrement:
            stage = earlier.stage if earlier else len(self._known) + 1
            return StageAssignment(0, block, stage, stage if ipu is None else ipu)
        require(
            ipu is not None,
            f"Block {block!r} has no ipu_id, which AutoStage.SameAsIpu needs. Give it one, or use "
            "setExecutionStrategy(PipelinedExecution(AutoStage.AutoIncrement)).",
        )
        return StageAssignment(0, block, ipu or 0, ipu or 0)

    def _listed(self, block: str, ipu: int | None, source: SourceLine | None) -> StageAssignment:
        stage_of = {
            name: i for i, stage in enumerate(self._strategy.stages) for name in stage.blocks
        }
        require(block in stage_of, f"Unknown Block {block!r}; the strategy lists {list(stage_of)}")
        stage = self._strategy.stages[stage_of[block]]
        ipu = next(choice for choice in (stage.ipu, ipu, stage_of[block]) if choice is not None)
        if self._strategy.mode == Mode.PARALLEL_PHASES and (ipu - stage.phase) % 2:
            raise Error(
                f"Block {block!r} of phase {stage.phase} is on IPU {ipu}, but even phases must run "
                "on even IPUs, and odd phases on odd ones.",
                source,
                f"Choose its IPU with strategy.phase({stage.phase}).ipus(...).",
            )
        return StageAssignment(0, block, stage_of[block], ipu, stage.phase)
