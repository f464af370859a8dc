"""Runs the forward and the backward program of a region on torch's own tensors."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from poptorch_like import _torch
from poptorch_like.compiler import names
from poptorch_like.compiler.capture.region.interface import Interface, TensorSpec
from poptorch_like.compiler.executable import BACKWARD, FORWARD
from poptorch_like.ops.ir.size import ceiling_divide
from poptorch_like.ops.registry import Check
from poptorch_like.runtime import failures
from poptorch_like.runtime.devices.engine import Engine
from poptorch_like.runtime.region import ActivationPool, RegionProgram, SizedProgram

_CACHE_LINE = 64


class CompiledRegion(NamedTuple):
    """What the calls of one compilation share, whatever their sizes."""

    interface: Interface
    programs: Mapping[str, RegionProgram]
    checks: Sequence[Check]
    engine: Engine
    pool: ActivationPool
    zeros: dict[torch.dtype, Tensor]
    """They stand in for the gradients that outputs do not get."""


class _Pass:
    """One of the two programs, for the calls in which the variables have these `values`."""

    def __init__(self, name: str, compiled: CompiledRegion, values: Sequence[int]) -> None:
        self._compiled, self._values, self._memory = compiled, values, compiled.engine.memory
        self._specs = {slot: spec.at(values) for slot, spec in compiled.interface.specs.items()}
        self._empty, self._alignment = _allocator(self._memory), compiled.engine.alignment
        programs = compiled.programs
        self._program = SizedProgram(programs[name], values) if name in programs else None
        self._slots = programs[name].types if name in programs else {}
        self._arguments = _arguments_of(programs.get(name))
        """The positions of the arguments that the program reads or writes."""
        self._seed = [names.RANDOM] * any(names.RANDOM in x.types for x in programs.values())
        self._offsets: dict[str, int] = {}
        """Where each activation lies in the block that forward saves."""
        self._block_bytes = 0
        for slot, tensor_type in programs[BACKWARD].types.items() if BACKWARD in programs else ():
            if slot.startswith(names.ACTIVATION):
                self._offsets[slot] = self._block_bytes
                lines = ceiling_divide(tensor_type.at(values).nbytes, _CACHE_LINE)
                self._block_bytes += lines * _CACHE_LINE

    def _expect(self, slots: Sequence[str], fault: str) -> None:
        """`_run` will get the addresses of these slots, in this order."""
        self._has_checks = fault in self._slots
        order = *slots, *self._offsets, fault
        places = {slot: i for i, slot in enumerate(order)}
        self._places = [places[slot] for slot in self._program.slots] if self._program else []

    def _run(self, addresses: list[int], block: Tensor | None) -> None:
        if self._program is None:
            return
        if block is not None:
            start = _torch.address(block)
            addresses += [start + offset for offset in self._offsets.values()]
        if self._has_checks:
            fault = self._empty((), (), torch.int32)
            addresses.append(fault.data_ptr())
        self._program.run([addresses[i] for i in self._places])
        if self._has_checks and (number := int(fault)):
            raise failures.of_check(self._compiled.checks[number - 1], self._values)

    def _aligned(self, tensor: Tensor, spec: TensorSpec) -> Tensor:
        return self._copy(tensor, spec) if _torch.address(tensor) % self._alignment else tensor

    def _copy(self, tensor: Tensor, spec: TensorSpec) -> Tensor:
        copy = self._empty(spec.shape, spec.strides, spec.dtype)
        once = tuple([slice(None if stride else 1) for stride in spec.strides])  # If expanded.
        copy[once] = tensor.detach().to_dense()[once]
        return copy


class ForwardPass(_Pass):
    def __init__(self, compiled: CompiledRegion, values: Sequence[int]) -> None:
        super().__init__(FORWARD, compiled, values)
        interface = compiled.interface
        self._written = {write.argument for write in interface.writes}
        self._in_place = [write.argument for write in interface.writes if write.output is None]
        self._read = [i for i in self._arguments if i not in self._in_place]
        self._saved = _arguments_of(compiled.programs.get(BACKWARD))
        outputs = [names.output(i) for i in range(interface.outputs)]
        self._outputs = [self._specs[slot] for slot in outputs]
        inputs = map(names.input_, (*self._read, *self._in_place))
        self._expect([*inputs, *outputs, *self._seed], names.FAULT)

    def __call__(self, args: Sequence[Any]) -> tuple[tuple[Tensor, ...], list[Any]]:
        """The outputs, and what backward needs: arguments, the seed, and a block of activations."""
        empty, given = self._empty, args
        saved = [
            self._copy(args[i], self._specs[names.input_(i)]) if i in self._written else args[i]
            for i in self._saved
        ]
        if self._alignment > 1:
            args = list(args)
            for i in self._arguments:
                args[i] = self._aligned(args[i], self._specs[names.input_(i)])
        outputs = tuple([empty(x.shape, x.strides, x.dtype) for x in self._outputs])
        addresses = [_torch.address(args[i]) for i in self._read]
        addresses += [args[i].data_ptr() for i in self._in_place]
        addresses += [x.data_ptr() for x in outputs]
        if self._seed:
            saved.append(empty((2,), (1,), torch.int64).random_())
            addresses.append(saved[-1].data_ptr())
        block = self._compiled.pool.take(self._block_bytes, self._memory) if self._offsets else None
        self._run(addresses, block)
        for i in self._in_place if args is not given else ():
            if args[i] is not given[i]:
                given[i].data.copy_(args[i])
        return outputs, [*saved, block]


class BackwardPass(_Pass):
    def __init__(self, compiled: CompiledRegion, values: Sequence[int]) -> None:
        super().__init__(BACKWARD, compiled, values)
        interface, specs = compiled.interface, self._specs
        inputs = [names.input_(i) for i in self._arguments]
        self._saved = [specs[slot] for slot in inputs]
        given = {i: names.output_gradient(i) for i in range(interface.outputs)}
        given = {i: slot for i, slot in given.items() if slot in self._slots}
        self._given = {i: specs[slot] for i, slot in given.items()}
        gradients = [names.gradient(names.input_(i)) for i in interface.gradients]
        self._gradients = [specs[slot] for slot in gradients]
        self._flags: dict[tuple[bool, ...], tuple[Tensor, list[bool]]] = {}
        slots = [*inputs, *self._seed, *given.values(), names.HAS_GRADIENTS, *gradients]
        self._expect(slots, names.gradient(names.FAULT))

    def __call__(self, saved: Sequence[Any], given: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradients of the differentiable arguments, from those `given` for the outputs."""
        # Saved-tensor hooks may return a tensor in another layout.
        tensors = [*map(self._conformed, saved, self._saved), *saved[len(self._saved) : -1]]
        tensors += [self._or_zeros(given[i], spec) for i, spec in self._given.items()]
        flags, are_reached = self._flags_for(tuple([x is not None for x in given]))
        gradients = [self._empty(x.shape, x.strides, x.dtype) for x in self._gradients]
        self._run(list(map(_torch.address, (*tensors, flags, *gradients))), saved[-1])
        return [x if reached else None for x, reached in zip(gradients, are_reached, strict=True)]

    def _flags_for(self, has_gradient: tuple[bool, ...]) -> tuple[Tensor, list[bool]]:
        """The program's flags, and whether each differentiable argument gets a gradient."""
        if has_gradient not in self._flags:
            interface = self._compiled.interface
            flags, are_reached = (
                [any(has_gradient[i] for i in outputs) for outputs in sets]
                for sets in (interface.flags, interface.gradients.values())
            )
            self._flags[has_gradient] = torch.tensor(flags, device=self._memory), are_reached
        return self._flags[has_gradient]

    def _or_zeros(self, gradient: Tensor | None, spec: TensorSpec) -> Tensor:
        if gradient is not None:
            return self._conformed(gradient, spec)
        zeros = self._compiled.zeros.get(spec.dtype)
        if zeros is None or len(zeros) < spec.extent:
            zeros = torch.zeros(spec.extent, dtype=spec.dtype, device=self._memory)
            self._compiled.zeros[spec.dtype] = zeros
        return zeros

    def _conformed(self, tensor: Tensor, spec: TensorSpec) -> Tensor:
        """The tensor as the program reads it. Only one of another layout is copied."""
        is_alike = _torch.is_plain(tensor) and (tensor.dtype, tensor.shape) == spec[:2]
        if is_alike and (tensor.stride() == spec.strides or _has_equal_steps(tensor, spec)):
            return self._aligned(tensor, spec) if self._alignment > 1 else tensor
        return self._copy(tensor, spec)


def _allocator(memory: torch.device) -> Callable[[Any, Any, torch.dtype], Tensor]:
    if memory.type == "cpu":
        return _torch.empty_on_cpu
    empty = functools.partial(torch.empty_strided, device=memory)
    return lambda shape, strides, dtype: empty(shape, strides, dtype=dtype)


def _arguments_of(program: RegionProgram | None) -> list[int]:
    slots = (slot for slot in (program.types if program else ()) if slot.startswith(names.INPUT))
    return [int(slot.removeprefix(names.INPUT)) for slot in slots]


def _has_equal_steps(tensor: Tensor, spec: TensorSpec) -> bool:
    steps = zip(spec.shape, tensor.stride(), spec.strides, strict=True)
    return all(size == 1 or own == wanted for size, own, wanted in steps)
