"""The ops that reach the host from a compiled model, and `NameScope`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from poptorch_like.compiler.capture import effects
from poptorch_like.compiler.executable import PrintFormat
from poptorch_like.ops import beam_search
from poptorch_like.ops.arguments import listed, misuse, require_tensors
from poptorch_like.ops.ir import TensorType
from poptorch_like.options.errors import Error, SourceLine
from poptorch_like.options.group import checked, positive, require

_FLOAT_FORMATS = ("auto", "fixed", "scientific", "none")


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
    numbers = (summarise_threshold, edge_items, max_line_width, digits)
    layout = PrintFormat(*numbers, float_format, separator, open_bracket, close_bracket)
    checked("ipu_print_tensor's title", title, str)
    for name, value in layout._asdict().items():
        checked(f"ipu_print_tensor's {name}", value, PrintFormat.__annotations__[name])
    require(min(numbers) >= 0, f"ipu_print_tensor's sizes cannot be negative, got {numbers}")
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
        kinds, is_trained = trace.try_on_zeros(self._title, self._function, inputs)
        results = trace.call(self._title, self._function, inputs, kinds)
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
    frames, batch, classes = probs.shape
    require(0 <= checked("blank", blank, int) < classes, f"blank must be one of {classes} classes")
    require(
        positive("top_paths", top_paths) <= positive("beam_width", beam_width),
        f"top_paths ({top_paths}) cannot exceed beam_width ({beam_width})",
    )
    decode = functools.partial(beam_search.decode, blank=blank, width=beam_width, count=top_paths)
    if (trace := effects.current()) is None:
        return decode(probs, lengths)
    kinds = [
        TensorType(probs.dtype, (batch, top_paths)),
        TensorType(torch.int32, (batch, top_paths)),
        TensorType(torch.int32, (batch, top_paths, frames)),
    ]
    scores, sizes, labels = trace.call(title, decode, [probs, lengths], kinds)
    return scores, sizes, labels
