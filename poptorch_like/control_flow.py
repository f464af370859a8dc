"""`for_loop` and `cond`. Bodies get their tensors by value, and may use outer ones."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from poptorch_like.compiler.capture.branches import trace_choice
from poptorch_like.ops import context
from poptorch_like.ops.arguments import (
    listed,
    misuse,
    note_portability,
    require_alike,
    require_tensors,
    traced_settings,
)
from poptorch_like.options.group import checked, require
from poptorch_like.options.log import logger

Body = Callable[..., Any]
_LONG_LOOP = 1000


def for_loop(count: int, body: Body, inputs: list[Tensor]) -> list[Tensor]:
    """Apply `body` to its own results `count` times. A compiled loop is unrolled."""
    _require_list("for_loop's inputs", inputs)
    for i, value in enumerate(inputs):
        if not isinstance(value, Tensor):
            raise ValueError(f"Object contained in inputs at index {i} is not torch.tensor.")
    require(checked("for_loop's count", count, int) >= 0, f"for_loop's count is negative: {count}")
    _note_training("for_loop")
    if count > _LONG_LOOP and context.isRunningOnIpu():
        logger.warning(
            "for_loop is unrolled, so compiling its %d turns takes time and memory in proportion. "
            "Consider a shorter loop that is called several times, with its values in buffers.",
            count,
        )
    values = list(inputs)
    for _ in range(count):
        values = _call("for_loop", body, values)
        require_alike("for_loop's body must return tensors like its inputs", values, inputs)
    return [value.clone() for value in values]


def cond(
    condition: Tensor, then_body: Body, then_inps: list[Any], else_body: Body, else_inps: list[Any]
) -> list[Tensor]:
    """`then_body(*then_inps)` if `condition` is true when the model runs, else the other body.

    A compiled model computes both, and keeps the results and the effects of the chosen one.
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
    with trace.looking_at(condition) as value:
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
