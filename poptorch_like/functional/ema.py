"""An exponential moving average of a model's parameters and buffers."""

from collections.abc import Mapping

import torch
from torch import Tensor

from poptorch_like.functional.checks import check_range
from poptorch_like.functional.wrappers import Model, compiled_update, unwrapped


@torch.no_grad()
def compute_ema(model: Model, ema_model: Model, smoothing: float = 0.99) -> None:
    """Set each tensor `e` of `ema_model` to `smoothing * e + (1 - smoothing) * w`."""
    check_range(0, 1, smoothing=smoothing)
    for average, weight in _paired(_tensors(ema_model), _tensors(model)):
        is_float = average.is_floating_point() or average.is_complex()
        wide = torch.promote_types(average.dtype, torch.float32 if is_float else torch.float64)
        weight = weight.to(average.device, wide)
        _store(average, smoothing * average.to(wide) + (1 - smoothing) * weight)


def track_ema(trainer: Model, smoothing: float = 0.99, start: Model | None = None) -> None:
    """Keep the average inside the compiled step, in float32, after each update that is applied.

    It begins at the weights of `start`, as for resuming, or else at those of the next step.
    Calling again changes `smoothing` without recompiling.
    """
    update = compiled_update(trainer)
    if start is not None:
        _paired(_tensors(start), _tensors(trainer))
    update.average_weights(smoothing, None if start is None else _tensors(start))


@torch.no_grad()
def copy_ema(trainer: Model, ema_model: Model) -> None:
    """Give `ema_model`, a copy of the model, the average that `track_ema` keeps."""
    averages = compiled_update(trainer).averages()
    if not averages:
        raise ValueError("There is no average yet. Call track_ema(trainer), and then train.")
    for destination, average in _paired(_tensors(ema_model), averages):
        _store(destination, average)


def _tensors(model: Model) -> dict[str, Tensor]:
    module = unwrapped(model)
    return dict([*module.named_parameters(), *module.named_buffers()])


def _paired(
    averages: Mapping[str, Tensor], weights: Mapping[str, Tensor]
) -> list[tuple[Tensor, Tensor]]:
    shapes = [{(name, t.shape) for name, t in each.items()} for each in (averages, weights)]
    if different := sorted({name for name, _ in shapes[0] ^ shapes[1]}):
        raise ValueError(
            f"The model and its average differ in the name or shape of {different[:5]}. Make the "
            "average with copy.deepcopy(model), after any surgery."
        )
    return [(average, weights[name]) for name, average in averages.items()]


def _store(destination: Tensor, value: Tensor) -> None:
    """Integers truncate, but a rounding error must not turn a steady 100 into 99."""
    if not destination.is_floating_point() and not destination.is_complex():
        value = torch.where((value - value.round()).abs() < 1e-4, value.round(), value.trunc())
    destination.copy_(value)
