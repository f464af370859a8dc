"""Lends a model traced tensors for one trace, and puts back all that the trace changed.

The model itself is traced, not a copy: its hooks and closures refer to the original.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from poptorch_like.compiler.capture import internals
from poptorch_like.compiler.capture.recorder import map_tensors
from poptorch_like.ops.stand_ins.batch_norm import CumulativeMomentum

_REGISTRIES = ("_parameters", "_buffers", "_modules")


def weight_places(root: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """For each parameter and buffer: its full name, the dict that holds it, and its key there."""
    for path, module in root.named_modules():
        for holder in (vars(module)["_parameters"], vars(module)["_buffers"]):
            for key in holder:
                yield f"{path}.{key}" if path else key, holder, key


def _holds_traced(container: Any) -> bool:
    found: list[Tensor] = []
    items = container.values() if isinstance(container, dict) else container
    map_tensors(found.append, list(items), internals.FakeTensor)
    return bool(found)


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(content)


@contextlib.contextmanager
def borrowed(
    root: nn.Module,
    twin: Callable[[Tensor], Tensor],
    attributes: Mapping[nn.Module, Mapping[str, Any]],
) -> Iterator[None]:
    """Inside, each weight is its `twin`, and modules have the given `attributes`."""
    always: list[tuple[Any, Any]] = []
    if_traced: list[tuple[Any, Any]] = []
    try:
        for module in root.modules():
            always.append((vars(module), dict(vars(module))))
            vars(module).update(attributes.get(module, {}))
            for name, item in vars(module).items():
                if isinstance(item, list | dict):
                    content = list(item) if isinstance(item, list) else dict(item)
                    (always if name in _REGISTRIES else if_traced).append((item, content))
            if isinstance(module, internals.BatchNorm) and module.momentum is None:
                module.momentum = CumulativeMomentum.of(module)
        for _, holder, key in weight_places(root):
            if holder[key] is not None:
                holder[key] = twin(holder[key])
        yield
    finally:
        for container, content in always + [pair for pair in if_traced if _holds_traced(pair[0])]:
            _refill(container, content)
