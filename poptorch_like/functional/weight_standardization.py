"""Weight standardization (Qiao et al., 2019): filters with mean 0 and variance 1."""

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import parametrize

from poptorch_like.functional.checks import check_count
from poptorch_like.functional.surgery import Policy, check_operable, operate, snapshot
from poptorch_like.ops.autocast.casting import casting_disabled
from poptorch_like.ops.registry import compute_type
from poptorch_like.options.log import logger

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class WeightStandardizer(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        with casting_disabled():
            wide, dims = weight.to(compute_type(weight.dtype)), [*range(1, weight.dim())]
            variance, mean = torch.var_mean(wide, dims, correction=0, keepdim=True)
            return ((wide - mean) / (variance + 1e-10).sqrt()).to(weight.dtype)


class _ConvolutionTracer(fx.Tracer):
    """Looks into a module only if it has to, since any of them may be untraceable."""

    proxy_buffer_attributes = True  # Or a forward that writes a buffer would really write it.

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, _CONVOLUTIONS) or not _convolutions(m)


def _convolutions(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, _CONVOLUTIONS)]


def _latest_first(model: nn.Module) -> list[nn.Module]:
    """The convolutions, from the one that runs last."""
    try:
        with snapshot(model), torch.random.fork_rng(devices=[]):
            nodes = _ConvolutionTracer().trace(model).nodes
    except Exception as error:  # The user's forward may raise anything when given proxies.
        logger.warning(
            "torch.fx cannot trace the model (%s), so the convolutions that are spared are the "
            "last ones defined, which may not be the last ones run.",
            error,
        )
        return _convolutions(model)[::-1]
    called = [model.get_submodule(node.target) for node in nodes if node.op == "call_module"]
    in_order = dict.fromkeys(reversed(_convolutions(model) + called))
    return [module for module in in_order if isinstance(module, _CONVOLUTIONS)]


def apply_weight_standardization(module: nn.Module, n_last_layers_ignore: int = 0) -> int:
    """Standardize the weight of all but the last convolutions. Returns how many were changed."""
    check_count(0, n_last_layers_ignore=n_last_layers_ignore)
    check_operable(module)
    last = _latest_first(module)[:n_last_layers_ignore] if n_last_layers_ignore else []

    def convert(conv: nn.Module, _index: int) -> nn.Module | None:
        if conv in last or any(isinstance(part, WeightStandardizer) for part in conv.modules()):
            return None
        return parametrize.register_parametrization(conv, "weight", WeightStandardizer())

    policies: dict[type, Policy] = dict.fromkeys(_CONVOLUTIONS, convert)
    return operate(module, policies, wanted="convolution", edits_root=True)
