"""Sends the calls that a model's `generate` makes to an executor.

The loop is the model's own, and runs in Python: its sampling, beams and stopping rules stay as they
are. While it runs, the modules that it calls for each token have a detour in place of their call.
"""

import collections
import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from poptorch_like import _torch

Run = Callable[[nn.Module, Sequence[Any], Mapping[str, Any]], Any]
"""Calls a module on these positional and keyword arguments."""

_TOKENS = ("input_ids", "attention_mask", "position_ids")
LENGTHS: Mapping[str, Mapping[int, None]] = {
    **{prefix + name: {-1: None} for name in _TOKENS for prefix in ("", "decoder_")},
    **{name: {-2: None} for name in ("inputs_embeds", "encoder_outputs", "keys", "values")},
}
"""The dimensions that count tokens, by transformers' names. They are symbolic from the first call.

Under other names, they become so when they change.
"""

_runs: contextvars.ContextVar[Mapping[nn.Module, Run]] = contextvars.ContextVar("runs")
_users: collections.Counter[nn.Module] = collections.Counter()
"""For each module that has a detour, how many loops need it."""
_editing = threading.Lock()


class _Detour:
    """Other threads, and the trace itself, get the module's own call."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self.replaced = module, _torch.compiled_call(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        if run := _runs.get({}).get(module):
            with _running({}):
                return run(module, args, kwargs)
        return (self.replaced or _torch.plain_call(module))(*args, **kwargs)


@contextlib.contextmanager
def detoured(model: nn.Module, run: Run) -> Iterator[None]:
    """Inside, the calls that `model.generate` makes on this thread go to `run`."""
    modules = _called_modules(model)
    with _editing:
        for module in modules - _users.keys():
            _torch.set_compiled_call(module, _Detour(module))
        _users.update(modules)
    try:
        with _running(dict.fromkeys(modules, run)):
            yield
    finally:
        with _editing:
            _users.subtract(modules)
            for module in (each for each in modules if not _users[each]):
                del _users[module]
                _torch.set_compiled_call(module, _torch.compiled_call(module).replaced)


def _called_modules(model: nn.Module) -> set[nn.Module]:
    """A wrapper, such as peft's, hands the loop on to the model inside it."""
    generators = {model, *(each for each in model.modules() if hasattr(type(each), "generate"))}
    configs = ((each, getattr(each, "config", None)) for each in generators)
    seq2seq: list[Any] = [x for x, config in configs if getattr(config, "is_encoder_decoder", 0)]
    return generators | {each.get_encoder() for each in seq2seq if hasattr(each, "get_encoder")}


@contextlib.contextmanager
def _running(runs: Mapping[nn.Module, Run]) -> Iterator[None]:
    token = _runs.set(runs)
    try:
        yield
    finally:
        _runs.reset(token)
