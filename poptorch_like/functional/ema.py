"""An exponential moving average of a model's parameters and buffers."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from poptorch_like.functional.checks import check_range
from poptorch_like.functional.wrappers import Model, compiled_update, unwrapped
from poptorch_like.ops.registry import HALF_TYPES
from poptorch_like.optim.masters import master_for, unrounded

_wide_averages = WeakTensorKeyDictionary()
"""Each half average in float32. In half, the small steps of an average would round to nothing."""


@torch.no_grad()
def compute_ema(model: Model, ema_model: Model, smoothing: float = 0.99) -> None:
    """Set each tensor `e` of `ema_model` to `smoothing * e + (1 - smoothing) * w`."""
    check_range(0, 1, smoothing=smoothing)
    averages, weights = _tensors(ema_model), _tensors(model)
    _check_alike(averages, weights)
    for name, average in averages.items():
        old = _read(average)
        new = _read(weights[name]).to(old)
        # Blending would let a constant drift, and turn an infinite one into NaN.
        _store(average, old.where(old == new, smoothing * old + (1 - smoothing) * new))


def track_ema(trainer: Model, smoothing: float = 0.99, start: Model | None = None) -> None:
    """Keep the average inside the compiled step, in float32, after each update that is applied.

    It begins at the weights of `start`, as for resuming, or else at those of the next step.
    Calling again changes `smoothing` without recompiling.
    """
    update = compiled_update(trainer)
    given = {} if start is None else _tensors(start)
    if start is not None:
        _check_alike(given, _tensors(trainer))
    update.average_weights(smoothing, {name: _read(tensor) for name, tensor in given.items()})


@torch.no_grad()
def copy_ema(trainer: Model, ema_model: Model) -> None:
    """Give `ema_model`, a copy of the model, the average that `track_ema` keeps."""
    averages = compiled_update(trainer).averages()
    if not averages:
        raise ValueError("There is no average yet. Call track_ema(trainer), and then train.")
    destinations, weights = _tensors(ema_model), _tensors(trainer)
    averages = {name: averages[name] for name in weights if name in averages}  # Surgery renames.
    _check_alike(destinations, averages)
    for name, average in averages.items():
        if _is_integer(weights[name]):  # float32 cannot hold a large constant, such as a seed.
            exact = _read(weights[name]).to(average.device)
            average = exact.where(exact.float() == average, average)
        _store(destinations[name], average)


def _tensors(model: Model) -> dict[str, Tensor]:
    module = unwrapped(model)
    return dict([*module.named_parameters(), *module.named_buffers()])


def _check_alike(averages: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> None:
    shapes = [{(name, t.shape) for name, t in each.items()} for each in (averages, weights)]
    if different := sorted({name for name, _ in shapes[0] ^ shapes[1]}):
        raise ValueError(
            f"The model and its average differ in the name or shape of {different[:5]}. Make the "
            "average with copy.deepcopy(model), after any surgery."
        )


def _is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _read(tensor: Tensor) -> Tensor:
    """The value, in a dtype that is wide enough to blend in."""
    return tensor.double() if _is_integer(tensor) else unrounded(tensor, _wide_averages.get(tensor))


def _store(destination: Tensor, value: Tensor) -> None:
    if _is_integer(destination):
        # Integers truncate, but a rounding error must not turn 100 into 99.
        value = torch.where((value - value.round()).abs() < 1e-4, value.round(), value.trunc())
        # float64 cannot hold a large constant either, so what has not moved is left alone.
        value = value.to(destination.device)
        value = destination.where(destination == value, value.to(destination.dtype))
    elif (master := master_for(destination)) is not destination:
        master.copy_(value)
    elif destination.dtype in HALF_TYPES:
        _wide_averages[destination] = value
    destination.copy_(value)
