"""Squeeze-and-excitation (Hu, Shen and Sun, 2018): each channel is gated by the whole image."""

from typing import Any

from torch import Tensor, nn

from poptorch_like.functional.checks import check_positive
from poptorch_like.functional.optimizers import Optimizers
from poptorch_like.functional.surgery import operate

_COMPOSERS_NAMES = {"squeeze.": "pool_and_mlp.2.", "excite.": "pool_and_mlp.4."}


class SqueezeExcite2d(nn.Module):
    """`latent_channels` is the hidden width, or if below 1 its share of `num_features`.

    A state dict has the layers under Composer's names, and loads under those or their own.
    """

    def __init__(self, num_features: int, latent_channels: float = 0.125) -> None:
        super().__init__()
        hidden = int(latent_channels if latent_channels >= 1 else latent_channels * num_features)
        if hidden < 1:
            raise ValueError(
                f"latent_channels={latent_channels} leaves no hidden unit for {num_features} "
                "channels. Raise it, or raise min_channels."
            )
        self.squeeze = nn.Linear(num_features, hidden, bias=False)
        self.excite = nn.Linear(hidden, num_features, bias=False)
        self.register_state_dict_post_hook(_to_composers_names)
        self.register_load_state_dict_pre_hook(_from_composers_names)

    def forward(self, x: Tensor) -> Tensor:
        gates = self.excite(self.squeeze(x.mean((-2, -1))).relu()).sigmoid()
        return x * gates[..., None, None]


def _to_composers_names(_layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for own, composers in _COMPOSERS_NAMES.items():
        _rename(state, prefix + own, prefix + composers)


def _from_composers_names(_layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for own, composers in _COMPOSERS_NAMES.items():
        _rename(state, prefix + composers, prefix + own)


def _rename(state: dict[str, Any], old: str, new: str) -> None:
    for key in [key for key in state if key.startswith(old)]:
        state[new + key.removeprefix(old)] = state.pop(key)


class SqueezeExciteConv2d(nn.Module):
    def __init__(self, conv: nn.Conv2d, latent_channels: float = 0.125) -> None:
        super().__init__()
        self.conv = conv
        self.se = SqueezeExcite2d(conv.out_channels, latent_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.se(self.conv(x))


def apply_squeeze_excite(
    model: nn.Module,
    latent_channels: float = 64,
    min_channels: int = 128,
    optimizers: Optimizers = None,
) -> nn.Module:
    """Gate the output of each `Conv2d` that has `min_channels` inputs and outputs."""
    check_positive(latent_channels=latent_channels)

    def convert(conv: nn.Conv2d, _index: int) -> nn.Module | None:
        is_wanted = min(conv.in_channels, conv.out_channels) >= min_channels
        return SqueezeExciteConv2d(conv, latent_channels) if is_wanted else None

    wanted = f"Conv2d with {min_channels} channels or more"
    operate(model, {nn.Conv2d: convert}, optimizers, wanted=wanted, spared=(SqueezeExciteConv2d,))
    return model
