"""The plain tensors of a trace: those that `forward` finds, but for weights and arguments."""

import functools
import sys
import traceback
from collections.abc import Callable, Collection, Hashable, Iterator
from types import FrameType

from torch import Tensor, nn

from poptorch_like import _torch
from poptorch_like.compiler import names
from poptorch_like.compiler.capture.python import bytecode
from poptorch_like.compiler.capture.python.monitor import is_standard
from poptorch_like.compiler.capture.python.sources import ArrayData, instances_in, tensors_under
from poptorch_like.compiler.capture.python.state import ARRAYS, PythonState
from poptorch_like.compiler.capture.tracer.array_views import Array
from poptorch_like.compiler.capture.tracer.recorder import Recorder
from poptorch_like.ops.ir import TensorType
from poptorch_like.options.errors import Error


class PlainTensors:
    """Each is a constant of the graph, or an input if its source is known to change."""

    def __init__(
        self,
        recorder: Recorder,
        state: PythonState,
        input_types: list[TensorType],
        changing: Collection[Hashable],
    ) -> None:
        """`changing` has identities of sources. The type of each new input joins `input_types`."""
        self._recorder, self._state = recorder, state
        self._input_types, self._changing = input_types, changing
        self.inputs: list[Tensor] = []
        self._used: dict[int, Tensor] = {}
        callers = len(_user_frames())
        recorder.array_views.local_arrays = functools.partial(_local_arrays, state, callers)

    def note_use(self, real: Tensor) -> None:
        """Called before any real tensor gets its fake one."""
        self._used[id(real)] = real
        if self._changing and not self._recorder.knows(real) and self._is_changing(real):
            self.add_input(real)

    def add_input(self, real: Tensor) -> int:
        """Returns its index in `inputs`."""
        self._recorder.require_dense(real)
        slot = names.input_(len(self._input_types))
        with _torch.real_tensors():
            self._input_types.append(TensorType.of(real))
            self._recorder.placeholder(slot, self._input_types[-1], real)
        self.inputs.append(real)
        return len(self.inputs) - 1

    def index_of(self, real: Tensor) -> int | None:
        """Where a tensor is in `inputs`, if it is an input."""
        return next((i for i, tensor in enumerate(self.inputs) if tensor is real), None)

    def is_used(self, real: Tensor) -> bool:
        return id(real) in self._used or self._recorder.knows(real)

    def real_by_fake(self, weights: Collection[Tensor]) -> dict[int, Tensor]:
        """By the id of its fake tensor, each real one that stays the same from call to call."""
        known = filter(self._recorder.knows, (*weights, *self._used.values()))
        return {id(self._recorder.to_fake(x)): x for x in known if self.index_of(x) is None}

    def constants(self, is_weight: Callable[[Tensor], bool]) -> list[Tensor]:
        """Those that the walk has found, and that are constants of the graph."""
        known = (real for real, _ in self._state.tensors.values() if self._recorder.knows(real))
        fixed = (real for real in known if self.index_of(real) is None)
        return [real for real in fixed if not is_weight(self._recorder.to_fake(real))]

    def written(self, is_weight: Callable[[Tensor], bool]) -> list[Tensor]:
        """Those that forward has written to in place, and that outlast the call."""
        self._refuse_writes_to_arrays()
        recorder, found = self._recorder, self._state.tensors
        lasting = (x for x in list(self._used.values()) if id(x) in found and recorder.knows(x))
        fakes = ((real, recorder.to_fake(real)) for real in lasting)
        return [real for real, x in fakes if not is_weight(x) and recorder.memory.version(x)]

    def _is_changing(self, real: Tensor) -> bool:
        with _torch.no_function_modes():
            if isinstance(real, nn.Parameter) or (real.requires_grad and real.is_leaf):
                return False
        records = self._state.records_of(self._changing)
        return any(real is x for record in records for x in tensors_under(record.before))

    def _refuse_writes_to_arrays(self) -> None:
        views = self._recorder.array_views
        for record in self._state.records.values():
            if not isinstance(source := record.source, ArrayData):
                continue
            array, line = source.as_array(), functools.partial(self._state.line_of, source)
            views.require_unwritten(source.name, array, line)
            # A call changes the array before its programs run, so they could read it too late.
            if views.is_read_through(array, self._state.tensors) and source.read() != record.before:
                raise Error(
                    f"forward changes the array {source.name}, and reads a tensor in its memory.",
                    line(),
                    "Keep only the tensor, with register_buffer, and write to that.",
                )
        views.require_separate()


def _user_frames() -> list[FrameType]:
    """Outermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [frame for frame in frames if not is_standard(frame.f_code)][::-1]


def _local_arrays(state: PythonState, callers: int) -> Iterator[tuple[str, Array]]:
    """The arrays that the model's running functions may use again. `callers` frames lie outside."""
    for frame in _user_frames()[callers:]:
        for name, value in list(frame.f_locals.items()):
            if bytecode.may_be_used_again(frame, name):
                yield from ((name, ArrayData(name, x).as_array()) for x in _arrays_in(value, state))


def _arrays_in(value: object, state: PythonState) -> Iterator[object]:
    """It skips the modules that `state` has found, since that knows which arrays they use."""
    pending, seen = [value], set()
    while pending:
        for found in instances_in(pending.pop(), (*ARRAYS, nn.Module)):
            if not isinstance(found, nn.Module):
                yield found
            elif id(found) not in seen and not state.has_found(found):
                seen.add(id(found))
                pending.append(vars(found))
