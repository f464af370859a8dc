"""Finding the parts of a model."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from poptorch_like.apex.parallel import DistributedDataParallel
from poptorch_like.executor.executor import PoplarExecutor

bn_types = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
no_wd_types = (*bn_types, nn.LayerNorm)
bias_types = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


class ParameterModule(nn.Module):
    """Lets a lone parameter stand in a list of layers."""

    def __init__(self, p: nn.Parameter) -> None:
        super().__init__()
        self.val = p

    def forward(self, x: Any) -> Any:
        return x


def get_model(model: nn.Module | PoplarExecutor) -> nn.Module:
    """The module inside an executor or a data-parallel wrapper."""
    if isinstance(model, PoplarExecutor):
        return get_model(model._model.root)
    parallel = nn.DataParallel, nn.parallel.DistributedDataParallel, DistributedDataParallel
    return get_model(model.module) if isinstance(model, parallel) else model


def is_pool_type(l: object) -> bool:  # noqa: E741
    """Whether the name of the layer's class ends like `MaxPool2d`."""
    return type(l).__name__.endswith(("Pool1d", "Pool2d", "Pool3d"))


def children(m: nn.Module) -> list[nn.Module]:
    return list(m.children())


def num_children(m: nn.Module) -> int:
    return len(children(m))


def range_children(m: nn.Module) -> range:
    return range(num_children(m))


def children_and_parameters(m: nn.Module) -> list[nn.Module]:
    """The children, then a `ParameterModule` for each parameter that none of them owns."""
    owned = {p for child in m.children() for p in child.parameters()}
    return [*m.children(), *(ParameterModule(p) for p in m.parameters() if p not in owned)]


def flatten_model(m: nn.Module) -> list[nn.Module]:
    """The leaves, depth first."""
    if not num_children(m):
        return [m]
    return [leaf for part in children_and_parameters(m) for leaf in flatten_model(part)]


def first_layer(m: nn.Module) -> nn.Module:
    return flatten_model(m)[0]


def last_layer(m: nn.Module) -> nn.Module:
    return flatten_model(m)[-1]


def in_channels(m: nn.Module) -> int:
    """The input width of the first leaf that has a weight of 2 dimensions or more."""
    for layer in m.modules():
        # The children of a parametrized layer only compute its weight.
        is_leaf = parametrize.is_parametrized(layer) or not num_children(layer)
        weight = getattr(layer, "weight", None) if is_leaf else None
        if isinstance(weight, Tensor) and weight.dim() > 1:
            return weight.shape[1] * getattr(layer, "groups", 1)
    raise Exception("No weight layer")


def apply_leaf(m: nn.Module, f: Callable[[nn.Module], object]) -> None:
    """Call `f` on `m` and on every descendant, parents first."""
    below = children(m)
    f(m)
    for child in below:
        apply_leaf(child, f)
