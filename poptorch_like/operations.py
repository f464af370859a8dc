"""The `poptorch.*` operations that a model calls: control flow, host calls and annotations.

The bodies of `for_loop` and `cond` get their tensors by value, and may use outer ones.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from poptorch_like import _torch
from poptorch_like.compiler.capture import effects
from poptorch_like.compiler.capture.cond import trace_choice
from poptorch_like.compiler.capture.for_loop import trace_loop, traces_once
from poptorch_like.compiler.capture.overlap import set_overlap_for_input, set_overlap_for_output
from poptorch_like.compiler.executable import PrintFormat
from poptorch_like.ops import context
from poptorch_like.ops.ir import TensorType
from poptorch_like.ops.poptorch import beam_search
from poptorch_like.ops.poptorch.arguments import (
    listed,
    misuse,
    note_portability,
    require_alike,
    require_tensors,
    traced_settings,
)
from poptorch_like.ops.poptorch.custom import (
    custom_op,
    register_custom_op,
    register_custom_op_library,
)
from poptorch_like.ops.poptorch.hints import Attribute, fps, nearest, nop, set_available_memory
from poptorch_like.ops.poptorch.multi_conv import MultiConv
from poptorch_like.ops.poptorch.slicing import dynamic_slice, dynamic_update, serializedMatMul
from poptorch_like.options.errors import Error, SourceLine
from poptorch_like.options.group import checked, positive, require
from poptorch_like.options.log import logger

__all__ = [
    "CPU",
    "Attribute",
    "MultiConv",
    "NameScope",
    "cond",
    "ctc_beam_search_decoder",
    "custom_op",
    "dynamic_slice",
    "dynamic_update",
    "for_loop",
    "fps",
    "ipu_print_tensor",
    "nearest",
    "nop",
    "register_custom_op",
    "register_custom_op_library",
    "serializedMatMul",
    "set_available_memory",
    "set_overlap_for_input",
    "set_overlap_for_output",
]


Body = Callable[..., Any]
_LONG_LOOP = 1000
_FLOAT_FORMATS = ("auto", "fixed", "scientific", "none")


def for_loop(count: int, body: Body, inputs: list[Tensor]) -> list[Tensor]:
    """Apply `body` to its own results `count` times.

    A compiled model holds the body once, unless it has side effects; then the loop is unrolled.
    """
    _require_list("for_loop's inputs", inputs)
    for i, value in enumerate(inputs):
        if not isinstance(value, Tensor):
            raise ValueError(f"Object contained in inputs at index {i} is not torch.tensor.")
    if not isinstance(count, torch.SymInt):
        checked("for_loop's count", count, int)
    require(count >= 0, f"for_loop's count is negative: {count}")
    _note_training("for_loop")

    def step(values: list[Tensor]) -> list[Tensor]:
        values = _call("for_loop", body, values)
        require_alike("for_loop's body must return tensors like its inputs", values, inputs)
        return values

    if traces_once(count):
        return trace_loop(count, step, inputs, body)
    if context.isRunningOnIpu() and count > _LONG_LOOP:
        logger.warning(
            "This for_loop's body has side effects, so the loop is unrolled, and compiling its %d "
            "iterations takes time and memory in proportion. Let the body return all that it "
            "changes.",
            count,
        )
    values = list(inputs)
    for _ in range(count):
        values = step(values)
    return [value.clone() for value in values]


def cond(
    condition: Tensor, then_body: Body, then_inps: list[Any], else_body: Body, else_inps: list[Any]
) -> list[Tensor]:
    """`then_body(*then_inps)` if `condition` is true when the model runs, else the other body.

    A compiled model has the results and the effects of the chosen body alone. On the CPU it skips
    the work of the other; on a GPU it computes both.
    """
    _require_list("cond's then_inps", then_inps)
    _require_list("cond's else_inps", else_inps)
    require_tensors("cond", condition)
    if condition.numel() != 1:
        raise misuse(
            f"cond's condition must have one element, got the shape {list(condition.shape)}.",
            "Use torch.where to choose element by element.",
        )
    _note_training("cond")
    known = _known_truth(condition)
    if known is not None:
        body, inputs = (then_body, then_inps) if known else (else_body, else_inps)
        return _call("cond", body, inputs)
    return trace_choice(
        condition.reshape(()) != 0,
        lambda: _call("cond", then_body, then_inps),
        lambda: _call("cond", else_body, else_inps),
    )


def _known_truth(condition: Tensor) -> bool | None:
    """None if the condition can change from run to run."""
    if (trace := context.current()) is None:
        return bool(condition)
    with trace.known_value(condition) as value:
        return None if value is None else bool(value)


def _call(name: str, body: Body, inputs: Sequence[Any]) -> list[Tensor]:
    results = listed(body(*(x.clone() if isinstance(x, Tensor) else x for x in inputs)))
    if not all(isinstance(result, Tensor) for result in results):
        raise misuse(f"A body of {name} must return a tensor, or a sequence of tensors.")
    return results


def _require_list(name: str, inputs: object) -> None:
    if not isinstance(inputs, list):
        raise ValueError(
            f"{name} must be a list of tensors, got {type(inputs)} (Object is not list)"
        )


def _note_training(name: str) -> None:
    if (settings := traced_settings()) and settings.training:
        note_portability(
            f"poptorch.{name}() is only supported in inference.",
            "To train on an IPU, use a Python loop or torch.where.",
        )


def ipu_print_tensor(
    tensor: Tensor,
    title: str = "",
    print_gradient: bool = True,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 80,
    digits: int = 4,
    float_format: str = "auto",
    separator: str = ", ",
    open_bracket: str = "(",
    close_bracket: str = ")",
) -> Tensor:
    """A copy of `tensor`. A compiled model prints it to stderr for each micro-batch.

    In training it prints the copy's gradient too, as `<title>_gradient`.
    """
    require_tensors("ipu_print_tensor", tensor)
    sizes = (summarise_threshold, edge_items, max_line_width, digits)
    layout = PrintFormat(*sizes, float_format, separator, open_bracket, close_bracket)
    checked("ipu_print_tensor's title", title, str)
    for name, value in layout._asdict().items():
        checked(f"ipu_print_tensor's {name}", value, PrintFormat.__annotations__[name])
    require(min(sizes) >= 0, f"ipu_print_tensor's sizes cannot be negative, got {sizes}")
    require(float_format in _FLOAT_FORMATS, f"float_format must be one of {_FLOAT_FORMATS}")
    copy = tensor.clone()
    if trace := effects.current():
        trace.print(copy, title, layout, print_gradient)
    return copy


class NameScope:
    """A context whose nodes and tensors have names that start with `name/`. Scopes nest."""

    def __init__(self, name: str) -> None:
        require(isinstance(name, str), "Parameter to NameScope must be a string.")
        self.name = name

    def __enter__(self) -> Self:
        if (trace := effects.current()) and trace.recorder.origins:
            trace.recorder.origins.open_scope(self.name)
        return self

    def __exit__(self, *exception: object) -> None:
        if (trace := effects.current()) and trace.recorder.origins:
            trace.recorder.origins.close_scope()


class CPU:
    """Calls a function or a module in Python, with real tensors, each time a compiled model runs.

    It takes tensors, and returns one or a list of several. Compiling calls it once on zeros to
    learn their shapes, which must not change. No gradient can pass through it.
    """

    def __init__(self, layer_to_call: Callable[..., Any], ID: str) -> None:
        if not callable(layer_to_call):
            raise Error(f"poptorch.CPU needs a function or a module, got {layer_to_call!r}.")
        if isinstance(layer_to_call, nn.Module):
            layer_to_call.requires_grad_(False)
        self._function, self._title = layer_to_call, f"poptorch.CPU {ID!r}"

    def __call__(self, *inputs: Tensor) -> Any:
        require_tensors(self._title, *inputs)
        if (trace := effects.current()) is None:
            result = self._function(*inputs)
            results = [] if result is None else listed(result)
        else:
            results = self._traced(trace, inputs)
        return results[0] if len(results) == 1 else results

    def _traced(self, trace: effects.Effects, inputs: Sequence[Tensor]) -> list[Tensor]:
        result_types, is_trained = trace.try_on_zeros(self._title, self._function, inputs)
        results = trace.call(self._title, self._function, inputs, result_types)
        if not (is_trained or any(x.requires_grad for x in inputs)):
            return results
        refusal = (self._title, trace.recorder.origin().source)
        leaf = torch.zeros((), requires_grad=True)
        return [_NoGradient.apply(refusal, result, leaf) for result in results]


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, refusal: tuple[str, SourceLine], result: Tensor, *_: Tensor
    ) -> Tensor:
        context.refusal = refusal
        return result.clone()

    @staticmethod
    def backward(context: Any, *_: Tensor) -> NoReturn:
        title, source = context.refusal
        raise Error(
            f"A gradient cannot pass through {title}: it is only supported in inference.",
            source,
            "Detach its results, or call the function directly.",
        )


def ctc_beam_search_decoder(
    probs: Tensor, lengths: Tensor, blank: int = 0, beam_width: int = 100, top_paths: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """Decode log probabilities `[T, B, C]`, of which sample `i` has `lengths[i]` frames.

    Returns the best paths first: their log probabilities and their lengths, each
    `[B, top_paths]`, and their labels, `[B, top_paths, T]` and padded with zeros.
    """
    title = "ctc_beam_search_decoder"
    require_tensors(title, probs, lengths)
    fits = probs.ndim == 3 and lengths.shape == probs.shape[1:2]
    if not (fits and probs.is_floating_point() and not lengths.is_floating_point()):
        raise misuse(
            f"{title} needs probs of floats [T, B, C] and lengths of integers [B], got "
            f"{TensorType.of(probs)} and {TensorType.of(lengths)}."
        )
    frames, _, classes = probs.shape
    require(0 <= checked("blank", blank, int) < classes, f"blank must be one of {classes} classes")
    require(
        positive("top_paths", top_paths) <= positive("beam_width", beam_width),
        f"top_paths ({top_paths}) cannot exceed beam_width ({beam_width})",
    )
    probs, lengths = probs.detach(), lengths.to(probs.device, torch.int64)
    fit = ((lengths >= 0) & (lengths <= frames)).all()
    problem = f"A length is out of range for {title}: probs has {frames} frames"
    if context.isRunningOnIpu():
        _torch.assert_async(fit, problem)
    elif not fit:
        raise ValueError(f"{problem}, and the lengths are {lengths.tolist()}.")
    with _torch.no_function_modes():  # No casting policy is meant for the search.
        return beam_search.decode(probs, lengths, blank, beam_width, top_paths)
