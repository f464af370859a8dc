"""The hints that overlap transfers with the step, and PopTorch's rules for where they may stand."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from poptorch_like.compiler.capture.python import pytree
from poptorch_like.compiler.capture.tracer.recorder import Recorder
from poptorch_like.ops import context
from poptorch_like.ops.poptorch.arguments import note_portability, require_tensors
from poptorch_like.ops.registry import aten
from poptorch_like.options.enums import OutputMode, OverlapMode
from poptorch_like.options.errors import SourceLine
from poptorch_like.options.group import checked
from poptorch_like.options.settings import Settings
from poptorch_like.options.strategies import Mode

_INPUT, _OUTPUT = "set_overlap_for_input", "set_overlap_for_output"


class _Hinted(NamedTuple):
    hint: str
    given: Tensor
    returned: Tensor
    source: SourceLine | None


_hinted: weakref.WeakKeyDictionary[object, list[_Hinted]] = weakref.WeakKeyDictionary()


def set_overlap_for_input(
    input_tensors: Any = None, mode: OverlapMode | None = None, *, input_tensor: Any = None
) -> Any:
    """Return the inputs. On an IPU their transfer overlaps the step.

    `input_tensor` is PopTorch 2.3's name for the first argument.
    """
    return _overlapped(_INPUT, input_tensor if input_tensors is None else input_tensors, mode)


def set_overlap_for_output(output_tensors: Any, mode: OverlapMode) -> Any:
    """Return the outputs. On an IPU their transfer overlaps the step."""
    return _overlapped(_OUTPUT, output_tensors, mode)


def _overlapped(hint: str, value: Any, mode: OverlapMode | None) -> Any:
    if not isinstance(value, list | tuple | Mapping):
        require_tensors(hint, value)
    checked(f"{hint}'s mode", mode, OverlapMode)
    trace = context.current()
    if trace is None or mode == OverlapMode.NoOverlap:
        return value
    _note_options(trace.settings)
    given: list[Tensor] = []
    structure = pytree.flatten(value, given)
    # An alias tells the uses of the hint's result from those of its argument.
    hinted = [_Hinted(hint, x, aten.alias.default(x), trace.source()) for x in given]
    _hinted.setdefault(trace, []).extend(hinted)
    return structure.build(each.returned for each in hinted)


def _note_options(settings: Settings) -> None:
    if settings.parallel.strategy.mode == Mode.PIPELINED:
        note_portability(
            "Overlapped IO is not supported with poptorch.PipelinedExecution.",
            "Use setExecutionStrategy(poptorch.ShardedExecution()).",
        )
    elif "TensorLocations.numIOTiles" not in settings.hints:
        note_portability(
            "No IO tiles allocated for overlapped IO.", "Set TensorLocations.numIOTiles."
        )
    elif settings.output_mode not in (OutputMode.All, OutputMode.Sum):
        note_portability(
            "Unable to use overlapped IO with this output mode.", "Use OutputMode.All or Sum."
        )


def note_misplaced(
    recorder: Recorder, inputs: Sequence[fx.Node], results: Sequence[Tensor]
) -> None:
    """After the forward pass, note the first hint that PopTorch would reject."""
    trace = context.running()
    for hint, given, returned, source in _hinted.pop(trace, ()):
        if hint == _OUTPUT:
            problem = _output_problem(given, returned, results)
        elif trace.settings.synthetic_data:  # It has taken the place of the inputs.
            continue
        else:
            problem = _input_problem(recorder.node(given), inputs)
        if problem:
            fix = "Apply it once, to an argument or a result of forward, and use what it returns."
            trace.settings.parallel.note_portability(f"poptorch.{hint} {problem}.", fix, source)
            return


def _input_problem(node: fx.Node, inputs: Sequence[fx.Node]) -> str:
    if node not in inputs:
        return "is applied to something that is not a tensor input to the model"
    uses = sum(user.target is not aten.detach.default for user in node.users)
    return "must be the only op applied to an input" if uses > 1 else ""


def _output_problem(given: Tensor, returned: Tensor, results: Sequence[Tensor]) -> str:
    if not any(result is returned for result in results):
        return "is applied to something that is not a tensor output to the model"
    count = sum(result is returned or result is given for result in results)
    return "cannot be used with a tensor that is returned twice" if count > 1 else ""
