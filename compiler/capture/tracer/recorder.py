"""Records the ATen calls under autograd, forward and backward, as one functional torch.fx graph.

`make_fx` would need two passes for that, since functionalization cannot wrap a custom autograd
function. Here a write is recorded as the op that returns the new value, and `Memory` keeps track
of who sees it.
"""

import contextlib
import operator
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from poptorch_like import _torch
from poptorch_like.compiler.capture import value_checks
from poptorch_like.compiler.capture.python.monitor import unmonitored
from poptorch_like.compiler.capture.tracer import schemas, seeded
from poptorch_like.compiler.capture.tracer.aliasing import Alias, special_strides
from poptorch_like.compiler.capture.tracer.array_views import ArrayViews
from poptorch_like.compiler.capture.tracer.functionalize import Memory
from poptorch_like.compiler.capture.tracer.graph import (
    add_call,
    ancestors,
    as_module,
    call_of,
    listed,
)
from poptorch_like.compiler.capture.tracer.origins import Origins
from poptorch_like.compiler.capture.tracer.rejections import check_write, checked_arguments
from poptorch_like.compiler.capture.tracer.rng_lock import no_fetching
from poptorch_like.compiler.capture.tracer.seeded import TRACE_SEED
from poptorch_like.compiler.capture.tracer.selections import SELECTIONS, SizeOf
from poptorch_like.compiler.capture.tracer.shapes import Shapes
from poptorch_like.compiler.capture.tracer.subclasses import imitate, subclass_of
from poptorch_like.ops.aten.loops import OPEN_LOOP
from poptorch_like.ops.aten.unsupported import why_missing
from poptorch_like.ops.ir import Origin, TensorType
from poptorch_like.ops.ir.size import Formula, Size, SizeNeeded
from poptorch_like.ops.ir.symints import SYMBOLIC, from_torch, shape_to_torch
from poptorch_like.ops.ir.variables import Variables
from poptorch_like.ops.registry import DECOMPOSITIONS, HALF_TYPES, RULES, aten
from poptorch_like.options.errors import Error, MissingOp, SourceLine, UnsupportedOpError

TRACING = threading.RLock()
"""Held while tracing, which swaps the model's parameters and some of torch's global switches."""
_DEVICE = torch.ops.prim.device.default
_LAYOUT_QUERIES = {aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default}
_ATOMS = {int, float, bool, type(None), torch.dtype}
# It writes its running statistics although its schema does not say so.
_UNDECLARED_WRITERS = {aten.native_batch_norm.default}


def map_tensors(function: Callable[[Any], Any], value: Any, leaf: Any = Tensor) -> Any:
    """Apply `function` to each instance of `leaf` in an operator's arguments or results."""
    if isinstance(value, leaf):
        return function(value)
    if value.__class__ in _ATOMS:
        return value
    if isinstance(value, dict):
        return {key: map_tensors(function, item, leaf) for key, item in value.items()}
    if type(value) in (list, tuple) or isinstance(value, fx.immutable_collections.immutable_list):
        items = [map_tensors(function, item, leaf) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, value)
    return found


class Recorder(_torch.DispatchMode):
    """The dispatch mode that builds the graph, in the form that `graph` describes."""

    def __init__(self, origins: Origins | None = None, variables: Variables | None = None) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.fakes = _torch.fake_mode(variables.torch_symbols.shape_env if variables else None)
        self._shapes = Shapes(self.fakes)
        self.origins, self._variables = origins, variables
        self._origin = Origin()
        self._first_autograd_node = _torch.forward_number()
        self.memory = Memory(self._add, lambda: self.origin().source)
        self.array_views = ArrayViews(lambda: self.origin().source)
        self.missing: dict[str, MissingOp] = {}
        """Ops that cannot be traced. The trace goes on to find more, but is of no use."""
        self.tensors: list[Tensor] = []
        """All that were traced, if `keeps_tensors` is set."""
        self.keeps_tensors = False
        self.has_halves = False
        """Whether any tensor so far is in half precision."""
        self.size_of: SizeOf | None = None
        """Set if sizes may depend on the data."""
        self.aliases: Mapping[str, Alias] = {}
        """By slot, the inputs that share memory with others."""
        self._shared: dict[int, Tensor] = {}
        """The whole memory of each group of `aliases`."""
        self._values: dict[fx.Node, Any] = {}
        # Each entry holds its real tensor, so that no id is used twice.
        self._fakes_by_id: dict[int, tuple[Tensor, Tensor]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def placeholder(
        self,
        name: str,
        tensor_type: TensorType,
        real: Tensor | None = None,
        strides: Sequence[int] | None = None,
    ) -> Tensor:
        """A graph input, like `real` if that is given. Wherever the model uses that, it gets this.

        Its node has the elements in their usual order, whatever the strides are.
        """
        if real is not None:
            with _torch.real_tensors():
                strides = special_strides(real)
        dtype, shape = tensor_type.dtype, shape_to_torch(tensor_type.shape)
        fake = _torch.fake_like(self.fakes, dtype, shape, strides)
        if alias := self.aliases.get(name):
            if alias.group not in self._shared:
                whole = _torch.fake_like(self.fakes, tensor_type.dtype, (alias.size,))
                self._shared[alias.group] = whole
            with _torch.no_function_modes():
                whole, strides = self._shared[alias.group], fake.stride()
            fake = _torch.fake_view(whole, *tensor_type, strides, alias.offset)
        node = self.graph.create_node("placeholder", "", name=name)
        node.target = node.name  # A slot's name is no identifier, and the graph has made one.
        node.meta.update(slot=name, type=tensor_type, varies=True)
        with _torch.no_function_modes():
            self._require_supported(fake, node)
            self.memory.track_input(fake, node)
        if self.keeps_tensors:
            self.tensors.append(fake)
        if real is not None:
            self.array_views.note(real, fake)
            self._fakes_by_id[id(real)] = (real, imitate(fake, subclass_of(real)))
        return fake

    def to_fake(self, tensor: Tensor) -> Tensor:
        """The fake tensor for `tensor`. An unknown real tensor becomes a constant."""
        if isinstance(tensor, _torch.FakeTensor):
            if tensor.fake_mode is not self.fakes:
                raise Error(
                    "The model kept a tensor from an earlier trace, outside its own attributes.",
                    self.origin().source,
                    "Keep state that lasts between calls in a registered buffer.",
                )
            return tensor
        if id(tensor) not in self._fakes_by_id:
            self.require_dense(tensor)
            with _torch.real_tensors():
                value = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
                strides = special_strides(torch.empty_like(tensor, device="meta"))
            fake = _torch.fake_like(self.fakes, value.dtype, value.shape, strides)
            node = self.graph.create_node("get_attr", "constant")
            node.target = node.name
            node.meta.update(type=TensorType.of(value), varies=False, value=value)
            with _torch.no_function_modes():
                self._track(fake, node)
            self.array_views.note(tensor, fake, value)
            if cls := subclass_of(tensor):
                vars(imitate(fake, cls)).update(vars(tensor) | vars(fake))
            self._fakes_by_id[id(tensor)] = (tensor, fake)
        return self._fakes_by_id[id(tensor)][1]

    def require_dense(self, real: Tensor) -> None:
        with _torch.no_function_modes():
            is_dense = real.layout == torch.strided and not (real.is_nested or real.is_quantized)
        if not is_dense:
            raise Error(
                "The model uses a sparse, nested or quantized tensor, and those are left out.",
                self.origin().source,
                "Convert it with to_dense() or dequantize(), or pass a graph as a list of edges.",
            )

    def knows(self, real: Tensor) -> bool:
        return id(real) in self._fakes_by_id

    def node(self, tensor: Tensor) -> fx.Node:
        """The node of the tensor's present value."""
        with _torch.no_function_modes():
            return self._read(self.to_fake(tensor))

    def _read(self, fake: Tensor) -> fx.Node:
        self.array_views.check_read(fake)
        return self.memory.read(fake)

    def origin(self) -> Origin:
        return self.origins.here() if self.origins else Origin()

    def require_no_symbols(self, node: fx.Node) -> None:
        """Python needs this node's value. If it follows from sizes alone, those are fixed."""
        if self._variables and "symbols" in node.meta:
            raise SizeNeeded({i: self._variables.hints[i] for i in node.meta["symbols"]})

    def constant_value(self, node: fx.Node, given: Mapping[fx.Node, Tensor] | None = None) -> Any:
        """Compute a node that only constants and the `given` placeholders lead to."""
        values = self._values
        with _torch.real_tensors():
            for step in sorted(ancestors([node]) - values.keys()):
                op, inputs = call_of(step)
                args = map_tensors(values.__getitem__, inputs, fx.Node)
                if step.op == "get_attr":
                    result = step.meta["value"]
                elif given and step in given:
                    result = given[step].detach().cpu()
                elif op is operator.getitem:
                    result = args[0][args[1]]
                else:
                    result = schemas.call(op, schemas.by_name(op, args, {}))
                values[step] = map_tensors(_compact, result)
        return values[node]

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        # Autograd asks for the device twice as often as it calls all other operators.
        return args[0].fake_device if op is _DEVICE else self._dispatch(op, args, kwargs or {})

    @unmonitored
    def _dispatch(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with _torch.no_function_modes():
            args = [map_tensors(self.to_fake, x) for x in args]
            kwargs = kwargs and map_tensors(self.to_fake, kwargs)
            if op is aten.lift_fresh.default:
                return args[0]
            if op.namespace in ("prim", "profiler") or op in _LAYOUT_QUERIES:
                return op(*args, **kwargs)
            if op in _torch.ALL_TRUE:
                return self._keep_as_check(args[0])
            if seeded.is_seeded_draw(op):
                drawn = seeded.draw(op, schemas.by_name(op, args, kwargs), self._value_if_constant)
                if drawn is not None:
                    with self:
                        return args[0].copy_(drawn) if schemas.written(op) else self.to_fake(drawn)
            writes = schemas.written(op) or op in _UNDECLARED_WRITERS
            # An operator of the user's then needs no rule for its shapes.
            if op in DECOMPOSITIONS and (writes or op.namespace not in ("aten", "prims")):
                with self:
                    result = DECOMPOSITIONS[op](*args, **kwargs)
                return result if _torch.schema(op).returns else None
            if op not in RULES and op not in DECOMPOSITIONS and _torch.is_composite(op):
                with self:
                    return op.decompose(*args, **kwargs)
            self._origin = self.origin()
            named = schemas.by_name(op, args, kwargs)
            if torch.Tag.inplace_view in op.tags:
                result = schemas.call(op, named)
                self.memory.forget(args[0])
                return result
            return self._write_through(op, named) if writes else self._call(op, named)

    def _value_if_constant(self, tensor: Tensor) -> Tensor | None:
        node = self.node(tensor)
        return None if node.meta["varies"] else self.constant_value(node)

    def _call(self, op: Any, named: dict[str, Any]) -> Any:
        if why_missing(op) and not self._any_varies(named):
            return self._call_on_values(op, named)
        named = checked_arguments(op, named)
        if self.size_of and op in SELECTIONS and self._any_varies(named):
            with self:
                result = SELECTIONS[op](self.size_of, *named.values())
            if result is not NotImplemented:
                return result
        try:
            result = self._shapes.run(op, named)
        except _torch.DATA_DEPENDENT_ERRORS:
            return self._call_on_values(op, named)
        except RuntimeError as error:
            if not _torch.lacks_shape_rule(error):
                raise
            return self._skip(op, named, "torch has no rule for its shapes (register_fake)")
        if op is aten.as_strided.default:
            self.memory.require_given(result)
            inputs = self.memory.as_strided_inputs(result)
        else:
            inputs = self._inputs(named)
        if isinstance(result, Tensor):
            self._track(result, self._add(op, inputs, TensorType.of(result)))
            if op is aten.as_strided.default and (result.is_conj() or result.is_neg()):
                self.memory.forget(result)
        elif isinstance(result, list | tuple) or result is None:
            for tensor, node in self._add_several(op, inputs, result or ()):
                self._track(tensor, node)
        return result

    def _any_varies(self, named: Mapping[str, Any]) -> bool:
        return any(self.node(x).meta["varies"] for x in tensors_in(named))

    def add_effect(self, op: Any, inputs: Sequence[Any]) -> None:
        """Record a call that has no results, on nodes and our own sizes."""
        self._add(op, list(inputs), [])

    def _inputs(self, named: Mapping[str, Any]) -> list[Any]:
        return [map_tensors(self._read, value) for value in named.values()]

    def _call_on_values(self, op: Any, named: dict[str, Any]) -> Any:
        """An op whose shape or Python result depends on values works only on constants."""
        node = self._add(op, self._inputs(named), None)
        if not node.meta["varies"]:
            return map_tensors(self.to_fake, self.constant_value(node))
        is_read = torch.Tag.data_dependent_output in op.tags
        if is_read and _torch.is_guessing_causality():
            return False
        self.require_no_symbols(node)
        if not is_read:
            return self._skip(op, named, "its output shape depends on the data")
        with self:
            if (answer := value_checks.checked_answer(op, named)) is not None:
                return answer
        raise Error(
            "Python reads a tensor's value here, in a branch, as a size or through .item() or "
            ".tolist(), so the compiled graph would be right for one input only.",
            self._origin.source,
            "Try torch.where or poptorch.cond for a branch, and keep numbers as tensors.",
        ) from None

    def _keep_as_check(self, condition: Tensor) -> Tensor:
        """torch asks this only to raise an error, so the answer is yes, checked on every run."""
        with self:
            aten._assert_async.msg(condition.all(), "A check of a tensor's values failed")
            return aten.ones.default([], dtype=torch.bool)

    def _skip(self, op: Any, named: dict[str, Any], reason: str) -> Any:
        """Note `op` as missing, and go on with results of some likely shape."""
        self._note_missing(op, reason)
        map_tensors(lambda x: self.memory.read(x).meta.update(kept=True), named)
        try:
            with _torch.real_tensors():
                examples = map_tensors(lambda x: torch.ones(x.shape, dtype=x.dtype), named)
                result = schemas.call(op, examples)
        except Exception:
            raise self.refusal() from None
        result_types = map_tensors(TensorType.of, result)
        return map_tensors(lambda t: self.placeholder(f"missing {t}", t), result_types, TensorType)

    def _write_through(self, op: Any, named: dict[str, Any]) -> Any:
        targets = tensors_in([named[name] for name in schemas.written(op)])
        for target in targets:
            self.array_views.check_write(target)
        variant = schemas.functional_variant(op)
        if variant is None:
            return self._write_by_rule(op, named, targets)
        results = listed(self._call(variant, schemas.variant_arguments(op, named)))
        # The writer itself checks the dtypes, resizes an `out`, and returns what callers expect.
        returned = self._shapes.write(op, named)
        own = results[: len(results) - len(targets)]
        for target, value in zip(targets, results[len(own) :], strict=True):
            check_write(target, value)
            self.memory.write(target, self.memory.read(value))
        return returned if not own else own[0] if len(own) == 1 else tuple(own)

    def _write_by_rule(self, op: Any, named: dict[str, Any], targets: list[Tensor]) -> Any:
        """The rule of an op that writes returns its new tensors, then the values that it writes."""
        if op not in RULES:
            self._note_missing(op, "it writes to its arguments and has no decomposition")
        inputs = self._inputs(named)
        returned = schemas.call(op, named)
        own = [result for result in listed(returned) if not any(result is t for t in targets)]
        for tensor, node in self._add_several(op, inputs, own + targets):
            is_target = any(tensor is target for target in targets)
            (self.memory.write if is_target else self._track)(tensor, node)
        return returned

    def _track(self, tensor: Tensor, node: fx.Node) -> None:
        self._require_supported(tensor, node)
        self.memory.track(tensor, node)
        if self.keeps_tensors:
            self.tensors.append(tensor)

    def _require_supported(self, tensor: Tensor, node: fx.Node) -> None:
        if tensor.layout != torch.strided or tensor.is_quantized:
            reason = "sparse and quantized tensors are left out"
        elif tensor.is_floating_point() and tensor.itemsize == 1:
            reason = "floats of eight bits are left out"
        else:
            self.has_halves |= tensor.dtype in HALF_TYPES
            return
        self._note_missing(node.meta.get("slot", node.target), reason)
        raise self.refusal()

    def _add_several(
        self, op: Any, inputs: Sequence[Any], results: Sequence[Any]
    ) -> list[tuple[Tensor, fx.Node]]:
        result_types = [TensorType.of(r) if isinstance(r, Tensor) else None for r in results]
        node = self._add(op, inputs, result_types)
        return [
            (results[i], self._add(operator.getitem, [node, i], tensor_type))
            for i, tensor_type in enumerate(result_types)
            if tensor_type is not None
        ]

    def _add(self, op: Any, inputs: Sequence[Any], tensor_type: Any) -> fx.Node:
        symbolic: list[Any] = []
        if self._variables:
            for number in (x for x in inputs if isinstance(x, SYMBOLIC)):
                self._variables.torch_symbols.guard_extrema(number.node.expr)
            inputs = map_tensors(from_torch, inputs, SYMBOLIC)
            map_tensors(symbolic.append, inputs, (Size, Formula))
        node = add_call(self.graph, op, inputs)
        varying = [source for source in node.all_input_nodes if source.meta["varies"]]
        node.meta.update(type=tensor_type, origin=self._origin, varies=bool(symbolic or varying))
        node.meta["autograd"] = _torch.forward_number() - self._first_autograd_node
        if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
            node.meta.update(rng_stream=_next_rng_stream(self._origin.source), varies=True)
        elif op is OPEN_LOOP:
            node.meta["varies"] = True
        elif self._variables and self._variables.counts_in(tuple(symbolic)):
            pass  # It varies with the data.
        elif (symbolic or varying) and all("symbols" in source.meta for source in varying):
            symbols = [size.symbols() for size in symbolic]
            node.meta["symbols"] = set().union(*symbols, *(x.meta["symbols"] for x in varying))
        return node

    def _note_missing(self, op: Any, reason: str) -> None:
        name = str(getattr(op, "overloadpacket", op))
        self.missing.setdefault(name, MissingOp(name, reason, self._origin.source))

    def refusal(self) -> UnsupportedOpError:
        return UnsupportedOpError(list(self.missing.values()))


def _next_rng_stream(source: SourceLine | None) -> int:
    """Taken from torch's generator, which a checkpoint rewinds to draw the same again."""
    if torch.initial_seed() != TRACE_SEED:
        raise Error(
            "forward seeds torch's generator, and then draws numbers that depend on a tensor.",
            source,
            "Call torch.manual_seed before the call instead.",
        )
    with _torch.real_tensors():
        return int(torch.randint(2**32, ()))


def _compact(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


@contextlib.contextmanager
def clean_slate() -> Iterator[None]:
    """Trace alike whatever the caller's modes are, and leave torch's generator as it was."""
    with (
        no_fetching(),
        TRACING,
        _torch.host_by_default(),
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
    ):
        torch.default_generator.manual_seed(TRACE_SEED)
        yield


def trace_function(
    function: Callable[[dict[str, torch.Tensor]], Any],
    inputs: Mapping[str, TensorType],
    variables: Variables | None = None,
) -> fx.GraphModule:
    """Trace `function` on a dict of tensors of these types, without gradients."""
    recorder = Recorder(variables=variables)
    with clean_slate(), torch.no_grad():
        fakes = {
            name: recorder.placeholder(name, tensor_type) for name, tensor_type in inputs.items()
        }
        with recorder.fakes, recorder:
            result = function(fakes)
        if recorder.missing:
            raise recorder.refusal()
        result = tuple(result) if isinstance(result, tuple) else result
        return as_module(recorder.graph, map_tensors(recorder.node, result))
