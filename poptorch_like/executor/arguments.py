"""Binds a call's arguments to `forward`, splits them into micro-batches, and explains changes."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from poptorch_like._torch import FakeTensor, storage_address
from poptorch_like.compiler import names
from poptorch_like.compiler.capture.argument_gradients import Sources
from poptorch_like.compiler.capture.python.pytree import (
    TreeSpec,
    argument_traits,
    flatten,
    tuple_of,
)
from poptorch_like.compiler.capture.tracer.aliasing import Alias, find_aliases, overlap
from poptorch_like.compiler.executable import Executable
from poptorch_like.ops.ir import TensorType
from poptorch_like.ops.poptorch.arguments import misuse
from poptorch_like.options.errors import Error
from poptorch_like.options.settings import Settings

_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class CallShape(NamedTuple):
    """All about a call's arguments but their tensors' values. Equal ones share an executable."""

    names: tuple[str, ...]
    specs: tuple[TreeSpec, ...]
    tensors: tuple[tuple[torch.dtype, torch.Size], ...]
    aliases: tuple[Alias, ...] = ()
    """If the call writes to memory that an argument shares: all the aliases, weights included."""
    sources: Sources = ()
    """Its tensors that require gradients."""
    originals: tuple[int, ...] = ()
    """If forward can tell that a tensor is passed twice: for each, the index of its first place."""
    module: nn.Module | None = None
    """Set if `generate` makes the call: the model, or the part of it, that it calls."""

    @property
    def trains_through_arguments(self) -> bool:
        return any(source.weights for source in self.sources)

    def strides(self) -> list[tuple[int, ...] | None]:
        return [each.keys for spec in self.specs for each in spec.tensor_specs()]

    def paths(self) -> list[str]:
        named = zip(self.names, self.specs, strict=True)
        return [path for name, spec in named for path in spec.paths(name)]


class Binder:
    def __init__(self, forward: Callable[..., Any], module: nn.Module | None = None) -> None:
        self._module = module
        self._others: dict[nn.Module, Binder] = {}
        try:
            self._signature = inspect.signature(forward)
        except (TypeError, ValueError):  # A builtin.
            self._signature = inspect.signature(lambda *args, **kwargs: None)
        parameters = self._signature.parameters.values()
        self._tensor_defaults = {p.name: p.default for p in parameters if _has_tensors(p.default)}
        # The names for each count of positional arguments that needs no full binding.
        self._names_by_count: dict[int, tuple[str, ...]] = {}
        names = tuple(p.name for p in parameters if p.kind in _BY_POSITION)
        needed = {p.name for p in parameters if _is_mandatory(p)} | self._tensor_defaults.keys()
        for count in range(len(names) + 1):
            if needed.issubset(names[:count]):
                self._names_by_count[count] = names[:count]

    def of(self, module: nn.Module | None) -> "Binder":
        """The binder for the calls that have this `CallShape.module`."""
        if module is None:
            return self
        if module not in self._others:
            self._others[module] = Binder(module.forward, module)
        return self._others[module]

    def bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[CallShape, list[Tensor]]:
        given = self.by_name(args, kwargs)
        tensors: list[Tensor] = []
        specs = flatten(tuple(given.values()), tensors, argument_traits).children
        for tensor in tensors:
            _require_data(tensor)
        types = tuple([(tensor.dtype, tensor.shape) for tensor in tensors])
        return CallShape(tuple(given), specs, types, module=self._module), tensors

    def by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The caller's own objects, by the name of their parameter and in the signature's order."""
        names = self._names_by_count.get(len(args))
        if names is not None and not kwargs:
            return dict(zip(names, args, strict=True))
        given = self._tensor_defaults | self._bound(args, kwargs)
        return {name: given[name] for name in self._signature.parameters if name in given}

    def rebuild(self, shape: CallShape, tensors: Sequence[Tensor]) -> inspect.BoundArguments:
        values = tuple_of(shape.specs).build(iter([tensors[i] for i in shape.originals] or tensors))
        return inspect.BoundArguments(self._signature, dict(zip(shape.names, values, strict=True)))

    def _bound(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            given = dict(self._signature.bind_partial(*args, **kwargs).arguments)
        except TypeError as error:
            problem = str(error).replace(
                "too many positional arguments", "Too many arguments provided"
            )
            raise AssertionError(
                f"{problem}: the model's forward takes {self._signature}"
            ) from None
        for name, parameter in self._signature.parameters.items():
            if name not in given and _is_mandatory(parameter):
                raise Error(f"Mandatory parameter {name} missing: forward takes {self._signature}.")
        return given


def _require_data(tensor: Tensor) -> None:
    if isinstance(tensor, FakeTensor):
        raise misuse(
            "An executor is called inside a model that is being compiled.",
            "Call its .model instead.",
        )
    if tensor.is_meta:
        raise Error("An argument is on the meta device, so it has no data.", fix="Pass real data.")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Error(
            "An argument is a sparse, nested or quantized tensor, which is not supported.",
            fix="Pass it through to_dense(), to_padded_tensor() or dequantize().",
        )


def _is_mandatory(parameter: inspect.Parameter) -> bool:
    variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not variadic


def _has_tensors(value: Any) -> bool:
    tensors: list[Tensor] = []
    flatten(value, tensors)
    return bool(tensors)


def divides(shape: CallShape, micro_batches: int) -> bool:
    """Whether every argument splits evenly into this many micro-batches. A 0-d one is not split."""
    return micro_batches == 1 or all(
        size[0] % micro_batches == 0 for _, size in shape.tensors if size
    )


def micro_batch_count(settings: Settings) -> int:
    """Into how many parts the first dimension of each argument is split."""
    groups = len(set(settings.parallel.input_groups(settings.replication_factor)))
    return settings.micro_batches_per_call // settings.replication_factor * groups


def micro_batch(shape: CallShape, settings: Settings) -> list[TensorType]:
    """The types of one micro-batch's tensors."""
    count = micro_batch_count(settings)
    groups = count * settings.replication_factor // settings.micro_batches_per_call
    tensor_types = []
    replicas = "replicationFactor" if groups == settings.replication_factor else "input groups"
    for path, (dtype, size) in zip(shape.paths(), shape.tensors, strict=True):
        if count > 1 and (size[0] % count if size else settings.parallel.strict):
            raise AssertionError(
                f"Invalid batch dimension: argument {path} has shape {list(size)}, but dimension 0 "
                f"must be a multiple of deviceIterations({settings.device_iterations}) * "
                f"gradientAccumulation({settings.gradient_accumulation}) * "
                f"{replicas}({groups}) = {count}. Load batches with "
                "poptorch.DataLoader(options, ...), which sizes them and drops a short last one."
            )
        tensor_types.append(TensorType(dtype, (size[0] // count, *size[1:]) if size else ()))
    return tensor_types


def with_repeated_scalars(
    shape: CallShape, tensors: Sequence[Tensor], executable: Executable
) -> list[Tensor]:
    """The inputs of a call, in which each 0-d argument has a row for every micro-batch."""
    rows = [executable.slots[slot].rows for slot in executable.inputs]
    for i in executable.written_inputs:
        if rows[i] > 1 and not tensors[i].ndim:
            raise Error(
                f"forward writes to {shape.paths()[i]}, a 0-d tensor that all micro-batches share.",
                fix="Write to a clone() of it, or keep it in the model with register_buffer.",
            )
    return [x if x.ndim or n == 1 else x.expand(n) for x, n in zip(tensors, rows, strict=True)]


def refuse_shared_memory(
    shape: CallShape, tensors: Sequence[Tensor], written: Sequence[int]
) -> None:
    """Compiled inputs are separate, so a write to one shows in another only if they are aliases."""
    group_of = {alias.slot: alias.group for alias in shape.aliases}
    groups = [group_of.get(names.input_(i), -1 - i) for i in range(len(tensors))]
    for i in written:
        for j, other in enumerate(tensors):
            if groups[i] != groups[j] and overlap(tensors[i], other):
                paths = shape.paths()
                raise Error(
                    f"The model writes to {paths[i]}, which shares memory with {paths[j]}.",
                    fix="Pass a clone() of one of them.",
                )


def shares_memory(tensors: Sequence[Tensor], storages: Set[int]) -> bool:
    """Whether two of these lie in one storage, or one in any of `storages`, given by address."""
    addresses = {*map(storage_address, tensors)}
    return len(addresses) < len(tensors) or not addresses.isdisjoint(storages)


def originals_of(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """See `CallShape.originals`. It is empty if no tensor is passed twice."""
    first: dict[int, int] = {}
    found = tuple(first.setdefault(id(tensor), i) for i, tensor in enumerate(tensors))
    return found if len(first) < len(found) else ()


def written_aliases(
    tensors: Sequence[Tensor], weights: Mapping[str, Tensor], executable: Executable
) -> tuple[Alias, ...]:
    """The aliases among arguments and weights, if forward writes to memory of an argument's."""
    inputs = {names.input_(i): tensor for i, tensor in enumerate(tensors)}
    written = {names.input_(i) for i in executable.written_inputs}
    written |= {names.weight(name) for name in weights if names.working(name) in executable.slots}
    if not written:
        return ()
    found = find_aliases(inputs | {names.weight(name): weight for name, weight in weights.items()})
    groups = {alias.group for alias in found if alias.slot in inputs}
    return found if any(x.group in groups and x.slot in written for x in found) else ()


def differences(old: CallShape, new: CallShape) -> Iterator[str]:
    """How a call differs from one that was compiled, in what strict mode holds it to."""
    if old.names != new.names:
        yield from _key_differences("the call", old.names, new.names)
    elif found := structure_differences(old, new):
        yield from found
    elif len(old.tensors) == len(new.tensors):
        for path, was, now in zip(old.paths(), old.tensors, new.tensors, strict=True):
            if was[0] != now[0]:
                yield f"Data type mismatch for {path}: expected {was[0]} but got {now[0]}"
            if was[1] != now[1]:
                pairs = enumerate(zip(was[1], now[1], strict=False))
                dims = ", ".join(str(dim) for dim, (a, b) in pairs if a != b)
                where = f" (dimension {dims})" if len(was[1]) == len(now[1]) else ""
                yield f"Shape mismatch for {path}: expected {was[1]} but got {now[1]}{where}"


def structure_differences(old: CallShape, new: CallShape) -> list[str]:
    """How the containers and the constants of two calls with the same parameters differ."""
    specs = zip(old.names, old.specs, new.specs, strict=True)
    return [line for each in specs for line in _tree_differences(*each)]


def _key_differences(path: str, old: Sequence[Any], new: Sequence[Any]) -> Iterator[str]:
    if missing := [key for key in old if key not in new]:
        yield f"Missing arguments in {path}: {missing}"
    if unexpected := [key for key in new if key not in old]:
        yield f"Unexpected arguments in {path}: {unexpected}"


def _tree_differences(path: str, old: TreeSpec, new: TreeSpec) -> Iterator[str]:
    if old == new or old.form == new.form == "tensor" or "unread" in (old.form, new.form):
        return
    if (old.form, old.kind) != (new.form, new.kind):
        yield f"Type mismatch for {path}: expected {old.kind} but got {new.kind}"
    elif old.form == "constant" and old.context and new.context:
        expected, got = old.context.value, new.context.value
        yield f"Value mismatch for {path}: expected {expected!r} but got {got!r}"
    elif old.form == "custom" and old.keys != new.keys:
        was, now = dict(old.keys), dict(new.keys)
        for key in was | now:
            if was.get(key) != now.get(key):
                before, after = (f"{each.get(key, 'nothing')!s:.80}" for each in (was, now))
                yield f"Value mismatch for {path}{key}: expected {before} but got {after}"
    elif old.keys != new.keys:
        yield from _key_differences(path, old.keys or (), new.keys or ())
    elif len(old.children) != len(new.children):
        counts = len(old.children), len(new.children)
        yield f"Length mismatch for {path}: expected {counts[0]} elements but got {counts[1]}"
    else:
        for i, children in enumerate(zip(old.children, new.children, strict=True)):
            key = old.keys[i] if old.form == "mapping" and i < len(old.keys) else i
            yield from _tree_differences(f"{path}[{key!r}]", *children)
