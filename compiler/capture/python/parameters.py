"""Swaps a model's parameters and buffers for fake tensors during a trace, and swaps them back.

The model itself is traced, not a copy, because its hooks and closures refer to the original.
"""

import gc
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor, fx, nn
from torch.autograd.graph import get_gradient_edge

from poptorch_like import _torch
from poptorch_like._torch import REGISTRIES, module_hooks
from poptorch_like.compiler import names
from poptorch_like.compiler.capture.python.sources import Attribute, Variable
from poptorch_like.compiler.capture.python.trace import PythonTrace
from poptorch_like.compiler.capture.tracer.aliasing import byte_range, overlap
from poptorch_like.compiler.capture.tracer.functionalize import Layout
from poptorch_like.compiler.capture.tracer.graph import ancestors
from poptorch_like.compiler.capture.tracer.recorder import Recorder
from poptorch_like.ops.ir import TensorType
from poptorch_like.ops.overrides.batch_norm import CumulativeMomentum
from poptorch_like.options.errors import Error

_KEEP_TYPE = "Register it with its final shape and dtype, and update it with copy_()."


class UnequalMicroBatches(Error):
    """Forward leaves something in Python for the next micro-batch, which no program can."""


class UnfrozenWeights(Error):
    """Forward has unfrozen weights that the loss reaches, so the call must be planned with them."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__(
            f"forward sets requires_grad on {next(iter(weights))}, which was frozen until then.",
            fix="Set it before the call.",
        )
        self.weights = list(weights.values())


class Weights:
    """Until `undo` closes, each module that forward uses holds traced tensors."""

    def __init__(
        self,
        recorder: Recorder,
        undo: ExitStack,
        root: nn.Module,
        known: Mapping[str, Tensor],
        modes: Mapping[nn.Module, bool],
        python: PythonTrace,
        trained: Collection[str],
    ) -> None:
        self.types: dict[str, TensorType] = {}
        self.external: dict[str, Tensor] = {}
        """The weights that forward reached outside the model: in a closure or a list, say."""
        self._recorder, self.undo = recorder, undo
        self._thread = threading.get_ident()
        self._python = python
        self._real: dict[str, Tensor] = {}
        self._fakes: dict[str, Tensor] = {}
        self._first: dict[str, fx.Node] = {}
        self._names: dict[int, str] = {}
        self._by_storage: dict[int, list[str]] = {}
        self._stray_gradients: dict[str, list[Tensor]] = {}
        self._modules: dict[int, nn.Module] = {}
        self._references: list[tuple[str, dict[str, Any], str, Tensor | None]] = []
        self._plain: set[int] = set()
        self._owners: dict[int, nn.Module] | None = None
        self.rebound: list[tuple[dict[str, Any], str]] = []
        """After `changed`: the dict and the key of each buffer that forward has assigned."""
        self._add_known(known, trained)
        for path, module in root.named_modules():
            self._swap_parameters(path, module, {"training": modes[module]})
        undo.enter_context(nn.modules.module.register_module_forward_pre_hook(self._on_call))

    def to_fake(self, tensor: Tensor) -> Tensor:
        """The traced tensor for `tensor`. A real one that is no weight is a constant."""
        if isinstance(tensor, _torch.FakeTensor):
            return self._recorder.to_fake(tensor)
        if _torch.is_wrapper(tensor):
            return tensor
        self._python.tensors.note_use(tensor)
        if self._recorder.knows(tensor):
            return self._recorder.to_fake(tensor)
        self._recorder.require_dense(tensor)
        with _torch.no_function_modes():
            if id(tensor) not in self._plain and (owner := self._owner_of(tensor)) is not None:
                self._add_external_module(owner)
            elif isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf):
                self.add_external(tensor)
            elif (view := self._view_of_weight(tensor)) is not None:
                return view
            return self._recorder.to_fake(tensor)

    def is_weight(self, fake: Tensor) -> bool:
        """Whether a traced tensor is a parameter or a buffer, or a view of one."""
        return id(fake) in self._names or id(_torch.base_of(fake)) in self._names

    def value_from_buffers(self, tensor: Tensor) -> Tensor | None:
        """The tensor's real value in this call, if only constants and buffers lead to it."""
        node = self._recorder.node(tensor)
        buffers = {
            self._first[name]: real
            for name, real in self._real.items()
            if not isinstance(real, nn.Parameter)
        }
        for step in ancestors([node]):
            if "rng_stream" in step.meta or (step.op == "placeholder" and step not in buffers):
                return None
        return self._recorder.constant_value(node, buffers)

    def fold_buffers(self) -> None:
        """Make each buffer a constant of the graph, with the value that it has now."""
        for name, real in self._real.items():
            node = self._first[name]
            if node.op == "placeholder" and not isinstance(real, nn.Parameter):
                node.op = "get_attr"
                node.meta.update(varies=False, value=real.detach().cpu().contiguous())

    def fake(self, name: str) -> Tensor:
        return self._fakes[name]

    def substitute(self, name: str, part: Tensor) -> None:
        """Let the modules that hold this parameter hold `part` in its place."""
        whole, self._names[id(part)] = self._fakes[name], name
        _torch.pass_for_parameter(part)
        for i, (path, holder, key, weight) in enumerate(self._references):
            if weight is whole:
                holder[key], self._references[i] = part, (path, holder, key, part)

    def gradient(self, name: str) -> Tensor | None:
        own = self._fakes[name].grad
        parts = self._stray_gradients.get(name, []) + ([] if own is None else [own])
        return sum(parts[1:], parts[0]) if parts else None

    def leave_to_python(self, *, may_replace: bool) -> None:
        """Have each call do what no program can: set `requires_grad`, and replace a buffer with
        None or with a tensor of another type. The next call then finds other weights.
        """
        for name, flag in self._new_flags().items():
            source = Attribute(f"{name}.requires_grad", self._real[name], "requires_grad")
            self._python.add_flag(source, flag)
        for reference in list(self._references) if may_replace else ():
            name, holder, key, old = reference
            new = holder.get(key)
            is_buffer = not any(isinstance(each, nn.Parameter) for each in (old, new))
            if is_buffer and new is not old and _type_of(new) != _type_of(old):
                self._references = [x for x in self._references if x is not reference]
                self._python.add_change(Variable(name, holder, key), old)

    def require_planned_gradients(self) -> None:
        """To be called after the backward pass."""
        unfrozen = [name for name, flag in self._new_flags().items() if flag]
        if reached := {k: self._real[k] for k in unfrozen if self.gradient(k) is not None}:
            raise UnfrozenWeights(reached)

    def _new_flags(self) -> dict[str, bool]:
        """The `requires_grad` of each parameter for which forward has changed it."""
        with _torch.no_function_modes():
            return {
                name: fake.requires_grad
                for name, fake in self._fakes.items()
                if isinstance(real := self._real[name], nn.Parameter) and fake.is_leaf
                if fake.requires_grad != real.requires_grad
            }

    def changed(self) -> dict[str, fx.Node]:
        """The new value of each weight that forward wrote to or replaced."""
        rebound = self._rebound_buffers()
        latest = self._fakes | rebound
        for name, fake in latest.items():
            if TensorType.of(fake) != self.types[name]:
                raise Error(f"{name} changes its shape or dtype in forward.", fix=_KEEP_TYPE)
        nodes = {name: self._recorder.node(fake) for name, fake in latest.items()}
        changed = {name: node for name, node in nodes.items() if node is not self._first[name]}
        self._refuse_untraced_overlap(changed.keys() - rebound.keys())
        self._refuse_new_aliases(rebound, changed)
        return changed

    def _refuse_new_aliases(
        self, rebound: Mapping[str, Tensor], changed: Mapping[str, fx.Node]
    ) -> None:
        """After `self.a = self.b` the two are stored apart, so `a` would miss the next write."""
        for name, new in rebound.items():
            for other in changed.keys() - rebound.keys():
                with _torch.no_function_modes():
                    is_alias = _torch.storage_id(new) == _torch.storage_id(self._fakes[other])
                if is_alias and any(user > changed[other] for user in self._first[name].users):
                    raise Error(
                        f"forward assigns {other} to the buffer {name}, and also writes to it.",
                        fix=f"Assign a clone(), or use {other} alone.",
                    )

    def _add_known(self, known: Mapping[str, Tensor], trained: Collection[str]) -> None:
        """An update changes only trained weights, so what overlaps one is read from its memory."""
        aliases, trained = self._recorder.aliases, set(trained)
        group_of = {k: aliases[names.weight(k)].group for k in known if names.weight(k) in aliases}
        for name in sorted(known, key=lambda name: name in group_of and name in trained):
            self._add(name, known[name])
        updated = {group for name, group in group_of.items() if name in trained}
        for name, group in group_of.items():
            if group in updated and name not in trained:
                self._recorder.memory.forget(self._fakes[name])
                self._first[name] = self._recorder.node(self._fakes[name])

    def _refuse_untraced_overlap(self, written: Collection[str]) -> None:
        """Weights of two dtypes, or outside the model, do not share their fake memory."""
        with _torch.no_function_modes():
            for name in written:
                real, memory = self._real[name], _torch.storage_id(self._fakes[name])
                for other in self._by_storage[_torch.storage_id(real)]:
                    is_apart = _torch.storage_id(self._fakes[other]) != memory
                    is_used = other in written or self._first[other].users
                    if is_apart and is_used and overlap(real, self._real[other]):
                        raise Error(
                            f"forward writes to {name}, which shares memory with {other}.",
                            fix="Take the view inside forward, or clone one of them.",
                        )

    def _add(self, name: str, real: Tensor) -> None:
        self._recorder.require_dense(real)
        self.types[name] = TensorType.of(real)
        fake = self._recorder.placeholder(names.weight(name), self.types[name], real)
        self._real[name], self._fakes[name], self._names[id(fake)] = real, fake, name
        self._first[name] = self._recorder.node(fake)
        vars(fake).update(vars(real) | vars(fake))
        if isinstance(real, nn.Parameter):
            _torch.pass_for_parameter(fake)
        with _torch.real_tensors():
            self._by_storage.setdefault(_torch.storage_id(real), []).append(name)
            if real.requires_grad:
                _torch.copy_gradient_hooks(real, fake.requires_grad_())
                self._divert_gradient(name, real)

    def _divert_gradient(self, name: str, real: Tensor) -> None:
        """No mode sees `Function.apply`, so a real weight passed to it ends up in the graph."""
        if real.is_inference():
            return
        accumulator = get_gradient_edge(real).node

        def divert(grads: tuple[Tensor | None, ...]) -> tuple[None] | None:
            if not isinstance(grads[0], _torch.FakeTensor):
                return None
            self._stray_gradients.setdefault(name, []).append(grads[0])
            return (None,)

        handle = accumulator.register_prehook(divert)
        # A weight holds its accumulator only weakly, and the hook must not die with it.
        self.undo.callback(lambda _accumulator: handle.remove(), accumulator)

    def add_external(self, real: Tensor) -> None:
        """Make `real` a weight, although it is none of the model's."""
        name = f"<reached>.{len(self.external)}"
        if nn.parameter.is_lazy(real):
            raise Error(
                "forward uses a lazy module that has no shapes yet.",
                self._recorder.origin().source,
                "Call the model once eagerly before the wrapper's first call.",
            )
        self.external[name] = real
        self._add(name, real)

    def _swap_parameters(self, path: str, module: nn.Module, attributes: Mapping[str, Any]) -> None:
        self._modules[id(module)] = module
        swap_attributes(module, attributes, self.undo)
        self._plain.update(map(id, vars(module).values()))
        for holder, key in weight_holders(module):
            weight = holder[key]
            if weight is not None:
                if not (isinstance(weight, _torch.FakeTensor) or self._recorder.knows(weight)):
                    self.add_external(weight)
                weight = holder[key] = self._recorder.to_fake(weight)
            if weight is None or id(weight) in self._names:
                self._references.append((f"{path}.{key}" if path else key, holder, key, weight))

    def _on_call(self, module: nn.Module, _args: Any) -> None:
        if id(module) not in self._modules and threading.get_ident() == self._thread:
            with _torch.no_function_modes():
                self._add_external_module(module)

    def _add_external_module(self, root: nn.Module) -> None:
        for path, module in root.named_modules(prefix=type(root).__name__):
            if id(module) not in self._modules:
                self._swap_parameters(path, module, {})
        self._python.state.add(root, type(root).__name__)

    def _owner_of(self, real: Tensor) -> nn.Module | None:
        """A tensor does not know that it is a buffer, so this asks the modules.

        Finding every module takes a pass over the whole heap. That is spared for a tensor that
        forward reaches by another way, and which is guarded like any plain tensor.
        """
        state = self._python.state
        for module, registry in state.registries:
            if any(weight is real for weight in registry.before.values()):
                return module
        if id(real) in state.tensors:
            return None
        if self._owners is None:
            modules = [o for o in _all_objects() if nn.Module in type(o).__mro__]
            self._owners = {
                id(weight): module
                for module in modules
                for registry in _torch.weight_registries(module)
                for weight in registry.values()
            }
        return self._owners.get(id(real))

    def _view_of_weight(self, real: Tensor) -> Tensor | None:
        """A view that was taken before the trace follows its weight, as it does in eager."""
        shape, strides, offset = Layout.of(real)
        addresses = byte_range(real)
        for name in self._by_storage.get(_torch.storage_id(real), []) if real.numel() else []:
            weight = self._real[name]
            whole = byte_range(weight)
            fits = whole.start <= addresses.start and addresses.stop <= whole.stop
            if fits and weight.dtype == real.dtype and len(whole) == weight.nbytes:
                base = self._fakes[name]
                start = offset - int(weight.storage_offset()) + int(base.storage_offset())
                base = base if real.requires_grad else base.detach()
                return base.as_strided(shape, strides, start)
        return None

    def _rebound_buffers(self) -> dict[str, Tensor]:
        rebound, self.rebound = {}, []
        for name, holder, key, old in self._references:
            new = holder.get(key)
            if new is old:
                continue
            kind = "Parameter" if isinstance(old, nn.Parameter) else "Buffer"
            if new is None:
                raise Error(f"{kind} {name} is removed from the model in forward.", fix=_KEEP_TYPE)
            if old is None or kind == "Parameter" or TensorType.of(new) != TensorType.of(old):
                refusal = UnequalMicroBatches if kind == "Buffer" else Error
                raise refusal(f"{kind} {name} is reassigned in forward.", fix=_KEEP_TYPE)
            rebound[self._names[id(old)]] = self.to_fake(new)
            self.rebound.append((holder, key))
        return rebound


def _type_of(buffer: Tensor | None) -> TensorType | None:
    return None if buffer is None else TensorType.of(buffer)


def _all_objects() -> list[Any]:
    """`gc.get_objects` leaves out the frozen ones, whether the compiler or the user froze them."""
    if not gc.get_freeze_count():
        return gc.get_objects()
    try:
        gc.unfreeze()
        return gc.get_objects()
    finally:
        gc.freeze()


def weight_holders(module: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """For each parameter and buffer of `module` itself: the dict that holds it, and its key."""
    for holder in _torch.weight_registries(module):
        for key in holder:
            yield holder, key


def named_weight_holders(root: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """For each parameter and buffer: its full name, the dict that holds it, and its key there."""
    for path, module in root.named_modules():
        for holder, key in weight_holders(module):
            yield f"{path}.{key}" if path else key, holder, key


def swap_attributes(module: nn.Module, attributes: Mapping[str, Any], undo: ExitStack) -> None:
    """Give `module` these `attributes`. `undo` puts back all of them, its weights and its hooks."""
    # Hooks too, or a model that installs them once, behind a flag, would do so on every trace.
    registries = (vars(module)[name] for name in REGISTRIES)
    for holder in (vars(module), *registries, *module_hooks(module)):
        undo.callback(_restore, holder, dict(holder.items()))
    vars(module).update(attributes)
    if isinstance(module, _torch.BatchNorm) and module.momentum is None:
        module.momentum = CumulativeMomentum.of(module)


def _restore(holder: dict[Any, Any], content: dict[Any, Any]) -> None:
    if list(holder) != list(content):
        holder.clear()
    holder.update(content)
