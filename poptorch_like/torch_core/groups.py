"""Layer groups, which give an optimizer its parameter groups. They need not be runnable."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from poptorch_like.torch_core.layers import bias_types, first_layer, flatten_model, no_wd_types
from poptorch_like.torch_core.parameters import trainable_params

AdamW = functools.partial(torch.optim.Adam, betas=(0.9, 0.99))
"""fastai's preset. Despite the name, its weight decay is not decoupled."""


def split_model_idx(model: nn.Module, idxs: Sequence[int]) -> list[nn.Sequential]:
    """Cut the list of leaves at `idxs`."""
    leaves = flatten_model(model)
    cuts = [index + len(leaves) if index < 0 else index for index in idxs]
    if cuts != sorted(cuts) or not all(0 <= cut <= len(leaves) for cut in cuts):
        raise ValueError(f"The cuts must ascend within the {len(leaves)} layers, got {idxs}.")
    if cuts[:1] != [0]:
        cuts.insert(0, 0)
    if cuts[-1] != len(leaves):
        cuts.append(len(leaves))
    return [nn.Sequential(*leaves[start:end]) for start, end in itertools.pairwise(cuts)]


def split_model(model: nn.Module | None = None, splits: Any = None) -> list[nn.Sequential]:
    """Start a group at each module of `splits`; or, if it holds lists, make a group of each.

    A `Sequential` or a `ModuleList` counts as the list of its layers.
    """
    splits = list(splits) if isinstance(splits, Iterable) else [splits] if splits else []
    if splits and not isinstance(splits[0], nn.Module):
        return [nn.Sequential(*layers) for layers in splits]
    if model is None:
        raise ValueError("split_model needs a model, unless splits holds lists of layers.")
    leaves = flatten_model(model)
    if missing := [split for split in splits if first_layer(split) not in leaves]:
        raise ValueError(f"Cannot split at {missing[0]}: it is not part of the model.")
    return split_model_idx(model, [leaves.index(first_layer(split)) for split in splits])


def get_param_groups(layer_groups: Iterable[nn.Module]) -> list[list[nn.Parameter]]:
    """For each group, the trainable parameters of its layers."""
    return [
        list(dict.fromkeys(p for layer in group.children() for p in trainable_params(layer)))
        for group in layer_groups
    ]


def split_no_wd_params(layer_groups: Iterable[nn.Module]) -> list[list[Tensor]]:
    """For each group, the parameters that take weight decay, then those that do not."""
    lists = []
    for group in layer_groups:
        decayed: list[Tensor] = []
        spared: list[Tensor] = []
        for layer in group.children():
            bias = layer.bias if isinstance(layer, bias_types) else None
            others = [p for p in trainable_params(layer) if p is not bias]
            (spared if isinstance(layer, no_wd_types) else decayed).extend(others)
            if isinstance(bias, Tensor):
                spared.append(bias)
        lists += [list(dict.fromkeys(decayed)), list(dict.fromkeys(spared))]
    return lists
