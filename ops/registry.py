"""The tables that say how each ATen operator compiles. They are the list of what we support."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from poptorch_like.ops.ir import Origin, TensorType, Value
from poptorch_like.ops.ir.loop_builder import LoopBuilder
from poptorch_like.options.errors import SourceLine

F = TypeVar("F", bound=Callable[..., Any])
aten = torch.ops.aten

RULES: dict[Any, Callable[..., Any]] = {}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
OVERRIDES: dict[Any, Callable[..., Any]] = {}
HALF_TYPES = (torch.float16, torch.bfloat16)


class Unsupported(Exception):
    """Raised by a rule or a decomposition, with the reason, for a case that it cannot compile."""


class Check(NamedTuple):
    """What to tell the user when a run finds bad data."""

    message: str
    fix: str
    source: SourceLine | None
    is_index: bool


class Count(NamedTuple):
    """A size that depends on the data."""

    value: Value
    is_broken: Value
    """Whether it exceeds its capacity, or differs from the size that it was taken to equal."""
    unit: int
    """What its capacity is in proportion to."""
    origin: Origin
    number: int | None = None
    """The number of its variable, if it has one of its own."""
    definition: Value | None = None
    """The value of that variable in the program: `value`, clamped to the capacity."""


class Lowering(LoopBuilder):
    """The builder that rules receive. It also knows the call that is being lowered."""

    def __init__(self) -> None:
        super().__init__()
        self.results: tuple[TensorType | None, ...] = ()
        """The types that torch gives the call's results."""
        self.rng_stream = 0
        """Tells the call's random numbers from those of every other call."""
        self.checks: dict[Value, Check] = {}
        self.counts: list[Count] = []

    @property
    def out(self) -> TensorType:
        """The type of the call's first result."""
        assert self.results[0] is not None
        return self.results[0]

    def check(self, failed: Value, message: str, fix: str, *, is_index: bool = False) -> None:
        """Stop the step with an error if any element of `failed` is true when it runs."""
        flag = self.reshape(self.any(failed, range(failed.rank)), ())
        self.checks.setdefault(flag, Check(message, fix, self.origin.source, is_index))

    def next_rng_stream(self) -> int:
        """A number for one more stream of the call's random numbers."""
        self.rng_stream += 1
        return self.rng_stream - 1


def lowers(*ops: Any) -> Callable[[F], F]:
    """Register `rule(g, *arguments)`, which builds an operator from ONNX nodes.

    The rule gets every argument of the schema by position, defaults filled in, with a `Value`
    for each tensor. Its results are cast to the dtypes and reshaped to the shapes that torch gives.
    """
    return registers(RULES, ops)


def decomposes(*ops: Any) -> Callable[[F], F]:
    """Register a torch function that computes an operator from others, below autograd."""
    return registers(DECOMPOSITIONS, ops)


def overrides(*functions: Any) -> Callable[[F], F]:
    """Register `override(function, *args, **kwargs)`, traced in place of a public torch function.

    It runs above autograd, so its gradient comes from the operators that it calls.
    """
    return _registers(OVERRIDES, functions)


def registers(table: dict[Any, Callable[..., Any]], ops: Iterable[Any]) -> Callable[[F], F]:
    """Enter a function in `table`, for these operators. A packet stands for all its overloads."""
    return _registers(table, list(_overloads(ops)))


def _registers(table: dict[Any, Callable[..., Any]], keys: Sequence[Any]) -> Callable[[F], F]:
    def register(function: F) -> F:
        table.update(dict.fromkeys(keys, function))
        return function

    return register


def _overloads(ops: Iterable[Any]) -> Iterator[Any]:
    for op in ops:
        if callable(getattr(op, "overloads", None)):
            yield from (getattr(op, name) for name in op.overloads())
        else:
            yield op


def compute_type(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which torch does arithmetic on `dtype`."""
    return torch.float32 if dtype in HALF_TYPES else dtype


def as_reals(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as programs see it."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def is_in_forward(origin: Origin) -> bool:
    """Whether a node belongs to the model's forward pass.

    The model may magnify the smallest error there, as in `1 / x` or `x - x.sum() / n`. Gradients
    and updates are only added to weights.
    """
    return origin.source is not None and not origin.backward


def axes_of(x: Value, dims: int | Iterable[int] | None) -> list[int]:
    """torch's `dim` argument as axes that are not negative. None or empty means all."""
    dims = [dims] if isinstance(dims, int) else list(dims or range(x.rank))
    return [dim % x.rank for dim in dims] if x.rank else []
