"""Every private torch API that the package uses, so that a new torch breaks one file."""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses import fake_tensor
from torch.fx import _lazy_graph_module
from torch.nn import attention
from torch.nn.utils import parametrize
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _python_dispatch, _pytree, checkpoint
from torch.utils.hooks import RemovableHandle

from poptorch_like._huge_pages import prefer_huge_pages

LazyGraphModule = _lazy_graph_module._LazyGraphModule
"""A `GraphModule` that generates its Python code when it is first run or printed."""
DispatchMode = _python_dispatch.TorchDispatchMode
FakeTensor = fake_tensor.FakeTensor
_CPU = torch.device("cpu")
FAKE_TENSOR_LOG = fake_tensor.log
DATA_DEPENDENT_ERRORS = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
ALL_TRUE = {torch.ops.aten._is_all_true.default}
MODULE_CALL = torch.nn.Module._call_impl.__code__
BatchNorm = torch.nn.modules.batchnorm._BatchNorm
HigherOrderOperator = torch._ops.HigherOrderOperator
OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
ops_module = torch._ops
tree_leaves = _pytree.tree_leaves
after_backward = torch.autograd.Variable._execution_engine.queue_callback
"""Has a function called when the running backward pass ends."""

# Operators that torch's public functions call, and that a trace therefore meets.
assert_async = torch._assert_async
grouped_mm = torch._grouped_mm
native_batch_norm_legit = torch._native_batch_norm_legit
pack_padded_sequence = torch._pack_padded_sequence
pad_packed_sequence = torch._pad_packed_sequence
sample_dirichlet = torch._sample_dirichlet
select = torch._C._VariableFunctions.select
"""torch_geometric replaces `torch.select` with a function that calls this one."""
standard_gamma = torch._standard_gamma
weight_norm = torch._weight_norm

CHILDREN = "_modules"
REGISTRIES = ("_parameters", "_buffers", CHILDREN)
FORWARD_HOOK_TABLES = (
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"),
    *("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
)
BOOKKEEPING = frozenset(
    {
        # These follow a module's tables of hooks.
        *("_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs"),
        *("_forward_hooks_always_called", "_is_full_backward_hook"),
        *("_global_forward_hooks_with_kwargs", "_global_forward_hooks_always_called"),
        # A recurrent layer makes these again whenever its weights are replaced.
        *("_flat_weights", "_flat_weight_refs"),
        *REGISTRIES,
        # It computes what the module's own call does.
        "_compiled_call_impl",
    }
)
"""The attributes in which torch keeps what follows from others, or what has a walk of its own."""
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GLOBAL_MODULE_HOOKS = [vars(torch.nn.modules.module)[f"_global{name}"] for name in _HOOKS]

# These make a call cheap. torch.compile's guards are built on them.
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
_guards: Any = torch._C._dynamo.guards
dict_version: Callable[[dict[Any, Any]], int] = _guards.dict_version
"""A number that changes with each write to a dict."""
empty_on_cpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]
empty_on_cpu = _guards._empty_strided_cpu
"""Makes a tensor from a shape, strides and a dtype, without torch's dispatcher."""

USED_LATER = """
    _C.DisableTorchFunction _C.DispatchKey.CompositeImplicitAutograd _C._DisableTorchDispatch
    _C._EnablePythonDispatcher _C._ExcludeDispatchKeyGuard _C._IncludeDispatchKeyGuard
    _C._SetExcludeDispatchKeyGuard _C._autograd._get_sequence_nr
    _C._autograd._top_saved_tensors_default_hooks _C._current_autograd_node
    _C._disabled_torch_function_impl _C._dispatch_get_registrations_for_dispatch_key
    _C._dispatch_has_kernel _C._dispatch_has_kernel_for_dispatch_key
    _C._has_storage _C._set_throw_on_mutable_data_ptr
    _C._functorch.is_functorch_wrapped_tensor _C._is_torch_function_mode_enabled
    _C._storage_Use_Count _C._swap_tensor_impl _lazy_clone _library.utils.lookup_op
    autograd.graph._engine_run_backward
    nn.modules.transformer._detect_is_causal_mask _C._will_engine_execute_node
    _C._are_functorch_transforms_active autograd.forward_ad._current_level
"""
"""What the functions below use. It is looked up now, so that a torch without it fails at once."""
operator.attrgetter(*USED_LATER.split())(torch)

# torch 2.11 lacks this shape rule.
if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_standard_gamma", "Meta"):
    torch.library.impl("aten::_standard_gamma", "Meta", lambda x, *_, **__: torch.empty_like(x))


FUSED_ATTENTION_RANKS = (4,) if torch.__version__ < "2.14" else (3, 4)
"""The ranks of the operands for which eager runs its fused attention on the CPU."""
_MATMUL_FIXES_SIZES = torch.__version__ < "2.13"


def symbolic_composites() -> contextlib.AbstractContextManager[object]:
    """Inside, `matmul` leaves symbolic sizes free. In torch 2.11 only its Python form does."""
    return python_dispatcher() if _MATMUL_FIXES_SIZES else contextlib.nullcontext()


def fake_mode(shape_env: Any = None) -> fake_tensor.FakeTensorMode:
    """The mode in which tensors have shapes, strides and dtypes, but no data."""
    # The fallback would run an op without a shape rule on zeros, and trust the shapes it saw.
    mode = fake_tensor.FakeTensorMode(allow_fallback_kernels=False, shape_env=shape_env)
    # Else dlpack, `apply_` and their like would get a null pointer, and crash the process.
    mode._allow_unsafe_data_ptr_access = False
    return mode


def symbolic_ints(
    hints: Sequence[int], on_replacement: Callable[[Any, Any], None]
) -> tuple[Any, list[Any]]:
    """A `ShapeEnv` and a `SymInt` of it for each hint.

    `on_replacement(symbol, expression)` is called when torch finds that the two must be equal.
    """
    # These load sympy, which takes a second that models of fixed shapes need not spend.
    from torch._guards import Source
    from torch.fx.experimental import symbolic_shapes

    def source(number: int) -> Source:
        """Its name orders sympy's terms, and so must be the same in every process."""
        return type("Numbered", (Source,), {"_name_template": f"size{number}"})()

    env = symbolic_shapes.ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    dynamic = symbolic_shapes.DimDynamic.DYNAMIC
    symbols = [env.create_symbol(n, source(i), dynamic) for i, n in enumerate(hints)]

    def replace(symbol: Any, value: Any, _reason: str) -> None:
        if symbol != value:
            on_replacement(symbol, value)

    vars(env)["_set_replacement"] = replace
    return env, [env.create_symintnode(x, hint=n) for x, n in zip(symbols, hints, strict=True)]


def are_guards_suppressed(env: Any) -> bool:
    return bool(env._suppress_guards_tls())


def unbacked_int(env: Any) -> Any:
    """A `SymInt` that is not negative, of which torch assumes nothing else."""
    size = env.create_unbacked_symint()
    env.constrain_symbol_range(size.node.expr, 0, sys.maxsize - 1)
    return size


def refer_unbacked(
    env: Any, answer: Callable[[Any, bool], bool | None], assume: Callable[[Any], None]
) -> None:
    """Have a `ShapeEnv` ask `answer(expression)` for a value. None leaves it to decide.

    It calls `assume(condition)` with what it takes for granted. That includes each answer, unless
    autograd's own formula has asked: `answer(expression, True)` must then guard it.
    """
    evaluate, defer = env.evaluate_sym_node, env.guard_or_defer_runtime_assert

    def assuming(condition: Any, *args: Any, **kwargs: Any) -> Any:
        assume(condition)
        return defer(condition, *args, **kwargs)

    def asking(node: Any, size_oblivious: bool = False, fallback_value: Any = None) -> Any:
        is_formula = _is_called_by_autograd(sys._getframe(1))
        if fallback_value is not None or (holds := answer(node.expr, is_formula)) is None:
            return evaluate(node, size_oblivious, fallback_value)
        if not is_formula:
            assuming(node.expr if holds else ~node.expr, "")
        return holds

    vars(env).update(evaluate_sym_node=asking, guard_or_defer_runtime_assert=assuming)


def _is_called_by_autograd(frame: FrameType) -> bool:
    while frame.f_back and frame.f_globals.get("__name__") == "torch.fx.experimental.sym_node":
        frame = frame.f_back
    return frame.f_code is torch.autograd.graph._engine_run_backward.__code__


def python_dispatcher() -> Any:
    """A context in which the kernels that torch has in Python take the place of those in C++."""
    return torch._C._EnablePythonDispatcher()


def shape_guards(env: Any) -> Iterator[Any]:
    """Each condition on its symbols that a `ShapeEnv` has assumed, as a sympy expression."""
    yield from (guard.expr for guard in env.guards)
    yield from (check.expr for checks in env.deferred_runtime_asserts.values() for check in checks)


def fake_like(mode: Any, dtype: torch.dtype, shape: Any, strides: Any = None) -> torch.Tensor:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        if strides is None:
            meta = torch.empty(shape, dtype=dtype, device="meta")
        else:
            meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        return _as_fake(mode, meta, _CPU)


def fake_view(base: Any, dtype: torch.dtype, shape: Any, strides: Any, offset: int) -> torch.Tensor:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        meta = torch.empty(0, dtype=dtype, device="meta")
        meta.set_(base.untyped_storage(), offset, shape, strides)
        return _as_fake(base.fake_mode, meta, base.fake_device)


def _as_fake(mode: Any, meta: Tensor, device: torch.device) -> Tensor:
    """`FakeTensor(mode, meta, device)`. Copying the attributes of an earlier one is much faster."""
    if (attributes := vars(mode).get("new_attributes")) is None or device != _CPU:
        fake = FakeTensor(mode, meta, device)
        if device == _CPU:
            mode.new_attributes = vars(fake).copy()
        return fake
    fake = make_subclass(FakeTensor, meta, dispatch_device=True, device_for_backend_keys=device)
    torch._C._set_throw_on_mutable_data_ptr(fake)
    vars(fake).update(attributes)
    return fake


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Leave the trace for a moment, to compute on real data."""
    with _python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def lacks_shape_rule(error: RuntimeError) -> bool:
    unknown = isinstance(error, fake_tensor.UnsupportedOperatorException)
    return unknown or "no fake impl" in str(error)


def _is_inside(function: Callable[..., Any]) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not function.__code__:
        frame = frame.f_back
    return frame is not None


def is_guessing_causality() -> bool:
    """Whether `nn.Transformer` asks if its mask is causal. That is a hint: no is always right."""
    return _is_inside(torch.nn.modules.transformer._detect_is_causal_mask)


def is_unpacking() -> bool:
    return _is_inside(torch.nn.utils.rnn.pad_packed_sequence)


def needs_true_device() -> bool:
    """Whether torch asks about a device to repack an RNN's weights or to verify a checkpoint."""
    return _is_inside(torch.nn.RNNBase.flatten_parameters) or _is_inside(
        checkpoint._default_meta_extractor
    )


@contextlib.contextmanager
def fake_devices_seen_by_modes() -> Iterator[None]:
    """A fake tensor answers `device` by itself. Inside, it asks a function mode first."""
    own = vars(FakeTensor)["device"]

    def device(fake: Tensor) -> Any:
        if torch._C._is_torch_function_mode_enabled():
            return torch.overrides.handle_torch_function(Tensor.device.__get__, (fake,), fake)
        return own.fget(fake)

    with mock.patch.object(FakeTensor, "device", own.getter(device)):
        yield


def default_device(function: Callable[..., Any]) -> torch.device | None:
    """Where `torch.set_default_device` puts the function's result."""
    module = sys.modules.get("torch.utils._device")  # torch loads it when a default is first set.
    device = module.CURRENT_DEVICE if module else None
    return device if module and device and function in module._device_constructors() else None


@contextlib.contextmanager
def host_by_default() -> Iterator[None]:
    """Inside, new tensors lie on the CPU, whatever the caller's default device is."""
    modes = torch.overrides._get_current_function_mode_stack()
    has_default = any(type(mode).__name__ == "DeviceContext" for mode in modes)
    with torch.device("cpu") if has_default else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def cuda_autocast_allowed() -> Iterator[None]:
    """`torch.autocast("cuda")` turns itself off on a machine without a GPU, but not inside."""
    with (
        mock.patch.object(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False),
        mock.patch.object(torch.cuda, "is_bf16_supported", lambda *_, **__: True),
    ):
        yield


def no_cpu_autocast() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(torch.DispatchKey.AutocastCPU))


def cuda_autocast_ops() -> list[Any]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    return [torch._library.utils.lookup_op(name) for name in names if name.startswith("aten::")]


class AutocastKey:
    """Autocast rules of our own. They take the IPU's dispatch key, which torch leaves unused."""

    _KEY = torch.DispatchKey.AutocastIPU  # type: ignore[attr-defined]

    def __init__(self, rules: Mapping[Any, Callable[..., Any]]) -> None:
        """A rule gets its operator and then the arguments."""
        name = self._KEY.name
        self._libraries = every, aten = [
            torch.library.Library(x, "IMPL", name) for x in ("_", "aten")
        ]
        every.fallback(torch.library.fallthrough_kernel)
        for op, rule in rules.items():
            aten.impl(op, functools.partial(self._apply, rule, op))

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Inside, the rules apply to the tensors of any device."""
        with (
            torch._C._IncludeDispatchKeyGuard(self._KEY),
            torch._C._SetExcludeDispatchKeyGuard(self._KEY, False),
        ):
            yield

    def _apply(self, rule: Callable[..., Any], op: Any, /, *args: Any, **kwargs: Any) -> Any:
        with torch._C._SetExcludeDispatchKeyGuard(self._KEY, True):
            return rule(op, *args, **kwargs)


def no_function_modes() -> Any:
    return torch._C.DisableTorchFunction()


def set_arguments(node: torch.fx.Node, args: Any, kwargs: dict[str, Any]) -> None:
    """As assigning `node.args` and `node.kwargs`, which would also index the node again."""
    node._update_args_kwargs(args, kwargs)


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def storage_users(tensor: Tensor) -> int:
    """How many tensors lie in this one's storage. A NumPy array holds one of its own."""
    # The storage's Python object is counted too.
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)) - 1


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def _address(tensor: Tensor) -> int:
    return storage_address(tensor) + int(tensor.storage_offset()) * tensor.itemsize


storage_address: Callable[[Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]
address: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", _address)
"""Like `data_ptr`, but it does not count as a write."""
is_copy_on_write: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def lazy_clone(tensor: Tensor) -> Tensor:
    """A clone that shares the memory. Both are copy-on-write until they are next written."""
    with real_tensors():
        return torch._lazy_clone(tensor)


def move_to_own_memory(storage: Any) -> object:
    """Copy a storage's content to memory that torch allocates. Returns the old memory's owner."""
    if not hasattr(storage, "_swap_data_ptr_"):
        return None
    other = torch.UntypedStorage(storage.nbytes(), device="cpu")
    prefer_huge_pages(other.data_ptr(), other.nbytes())
    other.copy_(storage)
    storage._swap_data_ptr_(other)
    return other


def swap_implementations(a: Tensor, b: Tensor) -> None:
    """Swap the C++ tensors of two Python objects, which keep their classes and attributes."""
    torch._C._swap_tensor_impl(a, b)


@functools.cache
def call_on_data_assignment(function: Callable[[Tensor], object]) -> object:
    """From now on `x.data = y` first calls `function(y)`, if `y` has a `__torch_dispatch__`."""
    check = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(target: Tensor, source: Tensor) -> Any:
        function(source)
        return check.decompose(target, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl(check, kernel, "PythonTLSSnapshot")
    return library  # The cache keeps it, and so the kernel, alive.


def version_of(tensor: Tensor) -> int:
    """torch's own count of the writes to a tensor, which misses those through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def has_own_dispatch(cls: type[Tensor]) -> bool:
    return cls.__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_torch_function(cls: type[Tensor]) -> bool:
    return cls.__torch_function__ is not torch._C._disabled_torch_function_impl


def own_attributes(tensor: Tensor) -> dict[str, Any]:
    """A tensor's attributes, without those that every fake tensor has."""
    is_fake = isinstance(tensor, FakeTensor)
    common = vars(fake_like(tensor.fake_mode, torch.bool, ())) if is_fake else {}  # type: ignore[attr-defined]
    return {name: value for name, value in vars(tensor).items() if name not in common}


def is_transparent(cls: type[Tensor]) -> bool:
    """Whether a subclass only waits for its values, as a stale tensor or a collective's does."""
    return cls.__module__.startswith(("poptorch_like.", "torch.distributed._functional_"))


alias = torch.ops.aten.alias.default
make_subclass = Tensor._make_subclass
subclass_functions_enabled = torch._C._is_torch_function_enabled
no_subclass_functions = torch._C.DisableTorchFunctionSubclass
no_dispatch = torch._C._DisableTorchDispatch


def schema(op: Any) -> torch.FunctionSchema:
    return op._schema


@functools.cache
def is_composite(op: Any) -> bool:
    """Whether torch itself defines `op` through other operators."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return bool(
        torch._C._dispatch_has_kernel(op.name())
        and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
    )


def torch_decomposition(op: Any) -> Callable[..., Any] | None:
    """torch's own way to compute `op` from other operators."""
    from torch._decomp import decomposition_table

    if op in decomposition_table:
        return decomposition_table[op]
    return getattr(op, "impl_aten", None) or (op.decompose if is_composite(op) else None)


def forward_number() -> int:
    """The number of the autograd node that the running forward op has made."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def number_of(node: Any) -> int:
    """Autograd numbers its nodes in the order in which it makes them."""
    return int(node._sequence_nr())


def will_run(node: Any) -> bool:
    """Whether the running backward pass comes to this autograd node."""
    return bool(torch._C._will_engine_execute_node(node))


def is_transforming() -> bool:
    """Whether `vmap`, `torch.func.grad` or forward-mode differentiation is on."""
    is_forward_mode = torch.autograd.forward_ad._current_level >= 0
    return is_forward_mode or torch._C._are_functorch_transforms_active()


def result_shape(node: Any, number: int) -> Sequence[int]:
    """The shape of the forward result with this number, of an autograd node."""
    return tuple(node._input_metadata[number].shape)


@functools.cache
def saved_tensor_names(node_class: type) -> list[str]:
    """The attributes in which a class of autograd nodes has its saved tensors, still packed."""
    return [name for name in dir(node_class) if name.startswith("_raw_saved_")]


def save_copy_of_result(tensor: Tensor) -> None:
    """If the operation that made `tensor` has saved it for its gradient, let that keep a copy."""
    saved = getattr(tensor.grad_fn, "_raw_saved_result", None)
    if saved is not None and not saved.unpack_hook:
        saved.register_hooks(Tensor.clone, lambda copy: copy)


def backward_number() -> int | None:
    """The number of the autograd node that is running, or None in the forward pass."""
    node = torch._C._current_autograd_node()
    return None if node is None else number_of(node)


def run_backward(
    edges: Sequence[torch.autograd.graph.GradientEdge], seeds: Sequence[Tensor]
) -> None:
    """`backward`, with function modes left on, so that a recomputed forward is traced alike."""
    torch.autograd.graph._engine_run_backward(
        (*edges,), (*seeds,), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


@contextlib.contextmanager
def unchecked_distributions() -> Iterator[None]:
    """`torch.distributions` validates its arguments by branching on their values."""
    base = torch.distributions.Distribution
    before, base._validate_args = base._validate_args, False
    try:
        yield
    finally:
        base._validate_args = before


def pass_for_parameter(fake: torch.Tensor) -> None:
    """Make `isinstance(fake, nn.Parameter)` true."""
    vars(fake)["_is_param"] = True


def copy_gradient_hooks(source: torch.Tensor, target: torch.Tensor) -> None:
    for hook in (source._backward_hooks or {}).values():
        target.register_hook(hook)


def post_accumulate_grad_hooks(tensor: torch.Tensor) -> list[Any]:
    return list((tensor._post_accumulate_grad_hooks or {}).values())


def optimizer_step_hooks(optimizer: object) -> list[Any]:
    """All the hooks that run around the optimizer's `step`, the global ones included."""
    own = (vars(optimizer).get(f"_optimizer_step_{when}_hooks", {}) for when in ("pre", "post"))
    tables: list[Any] = [_global_optimizer_pre_hooks, _global_optimizer_post_hooks, *own]
    return [hook for table in tables for hook in table.values()]


def hooks_made() -> int:
    """Moves on whenever a hook is put on any tensor, autograd node, module or optimizer."""
    return RemovableHandle.next_id


def overloads_of(op: Any) -> list[Any]:
    """The overloads that an entry of `torch.ops` or a `custom_op` stands for; else none."""
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    op = getattr(op, "_opoverload", op)
    return [op] if isinstance(op, OpOverload) else []


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether `vmap` or `torch.func.grad` made `tensor`. It is unwrapped before it is recorded."""
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def is_in_checkpoint() -> bool:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return bool(hooks) and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def children(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own dict of its submodules, with repeated ones and None."""
    return module._modules


def compiled_call(module: torch.nn.Module) -> Any:
    """What a call of the module runs in place of `plain_call`, as after `compile()`; or None."""
    return module._compiled_call_impl


def set_compiled_call(module: torch.nn.Module, call: Callable[..., Any] | None) -> None:
    if call is None:
        del vars(module)["_compiled_call_impl"]
    else:
        vars(module)["_compiled_call_impl"] = call


def plain_call(module: torch.nn.Module) -> Callable[..., Any]:
    """It runs the module's hooks and its `forward`."""
    return module._call_impl


def forward_pre_hooks(module: torch.nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def convert_own_weights(module: torch.nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """As `module.to(...)` does, but with any function, and without its submodules."""
    module._apply(convert, recurse=False)


def note_step(*optimizers: object) -> None:
    """Tell schedulers that these have stepped, so that they do not warn of the order."""
    for optimizer in optimizers:
        vars(optimizer)["_opt_called"] = True


def weight_registries(module: torch.nn.Module) -> list[dict[str, Any]]:
    """The dicts of the module's own parameters and buffers."""
    return [vars(module)[name] for name in REGISTRIES[:2] if name in vars(module)]


def gradient_hooks(tensor: torch.Tensor) -> list[dict[int, Any]]:
    """The table of the hooks from `tensor.register_hook`, in a list, if there is one."""
    return [] if tensor._backward_hooks is None else [tensor._backward_hooks]


def recomputed_weights(module: torch.nn.Module) -> list[str]:
    """The attributes that `weight_norm`, `spectral_norm` and `prune` set before each call."""
    hooks = module._forward_pre_hooks.values()
    own = (vars(hook) for hook in hooks if type(hook).__module__.startswith("torch.nn.utils."))
    pruned = (x._tensor_name for x in hooks if hasattr(x, "_tensor_name"))
    return [*(attributes["name"] for attributes in own if "name" in attributes), *pruned]


def parametrization_cache() -> object:
    """The dict in which `parametrize.cached()` keeps the weights that it has computed."""
    return parametrize._cache


def module_hooks(module: torch.nn.Module) -> list[dict[int, Any]]:
    """The tables of the hooks that run with `module`."""
    return [vars(module)[name] for name in _HOOKS]


def without_dynamo() -> contextlib.AbstractContextManager[object]:
    """Inside, what `torch.compile` has wrapped runs as it was written. This never loads Dynamo."""
    is_loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_loaded else contextlib.nullcontext()


def is_batched(tensor: Tensor) -> bool:
    """Whether it stands for several, as under `vmap` or `is_grads_batched`."""
    return tensor.layout is torch.strided and not torch._C._has_storage(tensor)


def is_plain(tensor: Tensor) -> bool:
    """Whether its values are in its memory, where its strides say."""
    is_lazy = tensor.is_neg() or tensor._is_zerotensor()
    return tensor.layout is torch.strided and not (is_lazy or has_own_dispatch(type(tensor)))


# What Dynamo puts into the graphs that it hands to a backend.

EXAMPLE = "example_value"
"""The key in a node's `meta` of the fake tensors or numbers that it returns."""
choose_attention_kernels = attention._sdpa_kernel


def checkpoint_operator() -> Any:
    return torch.ops.higher_order.tag_activation_checkpoint


def stands_for_float(node: Any) -> bool:
    """Whether it is the placeholder of a tensor that Dynamo makes from a Python float."""
    argument = node.meta.get("grapharg")
    return bool(argument and argument.pass_arg_as_tensor)


def graph_break_after(module: Any) -> tuple[str, Any] | None:
    """If a graph ends at a graph break, the first line of the reason, and the user's frame."""
    why = getattr(module, "compile_subgraph_reason", None)
    if not (why and why.graph_break and why.user_stack):
        return None
    return str(why.reason).partition("\n")[0], why.user_stack[-1]


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Tells in one call if as many tensors have these classes, devices, layouts and flags.

    It may also say no without reason: to a tensor given twice, or in another of torch's modes.
    A nested tensor would abort the process.
    """
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
