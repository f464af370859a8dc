"""The one routine by which every method changes a model's layers."""

import copy
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from poptorch_like import _torch
from poptorch_like.apex.parallel import DistributedDataParallel
from poptorch_like.executor.executor import is_wrapped
from poptorch_like.functional.checks import NoEffectWarning
from poptorch_like.functional.optimizers import (
    Optimizers,
    add_parameters,
    listed,
    remove_parameters,
)
from poptorch_like.options.log import logger, warn

Policy = Callable[[Any, int], nn.Module | None]
"""Takes a layer and its index among those of its class. Returns a replacement, the layer itself
if it was edited in place, or None if it was left alone."""


def check_operable(model: nn.Module) -> None:
    if is_wrapped(model):
        raise TypeError(
            "Model surgery needs a model that is not wrapped. Do it before trainingModel and "
            "inferenceModel, or destroy() the executor and pass the plain model."
        )
    distributed = nn.parallel.DistributedDataParallel, DistributedDataParallel
    if any(isinstance(module, distributed) for module in model.modules()):
        raise TypeError("Do model surgery before wrapping the model in DistributedDataParallel.")


def operate(
    model: nn.Module,
    policies: Mapping[type, Policy],
    optimizers: Optimizers = None,
    *,
    wanted: str,
    spared: tuple[type, ...] = (),
    edits_root: bool = False,
) -> int:
    """Give each layer to the policy of its nearest class. Returns how many were changed.

    Modules of the `spared` classes are left alone with all that they hold. `wanted` says, for
    the warning, what was looked for. After an error, everything is as it was.
    """
    check_operable(model)
    updated = listed(optimizers)
    before = set(model.parameters())
    counts: Counter[type] = Counter()
    changes: list[tuple[nn.Module, list[nn.Parameter]]] = []
    with snapshot(model) as undo:
        parents = _parents(model)
        for old in dict.fromkeys(_preorder(model, spared)):
            cls = next((cls for cls in type(old).__mro__ if cls in policies), None)
            if cls is None or (old is model and not edits_root):
                continue
            parameters, parts = list(old.parameters()), {*old.modules(), *_tensors(old)}
            example = _first_float(old, model)
            new = policies[cls](old, counts[cls])
            counts[cls] += 1
            if new is None:
                continue
            # The layer's weight comes first: a parameter that was dropped, and a matrix.
            kept = set(new.parameters())
            parameters.sort(key=lambda p: (p in kept, p.dim() < 2))
            _adapt(new, parts, example, old.training, all(p.requires_grad for p in parameters[:1]))
            if new is not old:
                _substitute(old, new, cls, parents)
            changes.append((new, parameters))
        undo.pop_all()
    if not changes:
        warn(f"Nothing was changed: the model has no {wanted} left to convert.", NoEffectWarning)
    names = {parameter: name for name, parameter in model.named_parameters()}
    unplaced = names.keys() - before
    for new, relatives in changes:
        fresh = {names[p]: p for p in new.parameters() if p in unplaced}
        unplaced.difference_update(fresh.values())
        add_parameters(updated, fresh, relatives)
    remove_parameters(updated, before - names.keys())
    return len(changes)


def snapshot(model: nn.Module) -> ExitStack:
    """On exit, puts back each module's class, attributes, hooks and members, but no values."""
    undo = ExitStack()
    for module in model.modules():
        undo.callback(object.__setattr__, module, "__class__", type(module))
        for holder in (vars(module), *vars(module).values()):
            if type(holder) in (dict, OrderedDict, set):
                undo.callback(holder.update, copy.copy(holder))
                undo.callback(holder.clear)
    return undo


def report_lost_forward(old: nn.Module, cls: type[nn.Module]) -> None:
    """A subclass of `cls` matches too, but what takes its place computes as `cls` does."""
    if type(old).forward is not cls.forward:
        logger.warning("%s is replaced, and its own forward is lost.", type(old).__name__)


def _preorder(module: nn.Module, spared: tuple[type, ...]) -> Iterator[nn.Module]:
    if not isinstance(module, spared):
        yield module
        for child in module.children():
            yield from _preorder(child, spared)


def _parents(model: nn.Module) -> dict[nn.Module | None, list[tuple[nn.Module, str]]]:
    found: dict[nn.Module | None, list[tuple[nn.Module, str]]] = {}
    for parent in model.modules():
        for name, child in _torch.children(parent).items():
            found.setdefault(child, []).append((parent, name))
    return found


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _first_float(*modules: nn.Module) -> Tensor | None:
    return next((t for m in modules for t in _tensors(m) if t.is_floating_point()), None)


def _adapt(
    new: nn.Module, kept: set[object], example: Tensor | None, training: bool, trainable: bool
) -> None:
    """Make whatever is new in `new` fit in: its mode, device, dtype and `requires_grad`."""

    def moved(tensor: Tensor) -> Tensor:
        if tensor in kept or example is None:
            return tensor
        return tensor.to(example.device, example.dtype if tensor.is_floating_point() else None)

    for module in new.modules():
        module.training = module.training if module in kept else training
        if not kept.issuperset(_tensors(module)):
            _torch.convert_own_weights(module, moved)
    for parameter in set(new.parameters()) - kept:
        parameter.requires_grad_(parameter.requires_grad and trainable)


def _substitute(
    old: nn.Module,
    new: nn.Module,
    cls: type[nn.Module],
    parents: Mapping[nn.Module | None, list[tuple[nn.Module, str]]],
) -> None:
    if old not in parents:
        raise TypeError(f"The model itself, a {type(old).__name__}, cannot be replaced. Edit it.")
    if old not in new.modules():
        report_lost_forward(old, cls)
    for parent, name in parents[old]:
        _torch.children(parent)[name] = new
    # Autocast annotations are attributes, and pipeline annotations are hooks.
    vars(new).update({k: v for k, v in vars(old).items() if k.startswith("_poptorch_")})
    for name in _torch.FORWARD_HOOK_TABLES:
        # The very dict moves, so that the hooks' handles go on working.
        hooks, own = vars(old)[name], vars(new)[name]
        staying = [key for key, hook in hooks.items() if _computes_a_weight(hook)]
        vars(old)[name] = OrderedDict((key, hooks.pop(key)) for key in staying)
        hooks.update(own)
        vars(new)[name] = hooks


def _computes_a_weight(hook: object) -> bool:
    """As those of `weight_norm`, `spectral_norm` and `prune` do, for the old layer."""
    return type(hook).__module__.startswith("torch.nn.utils.")
