"""Gated linear units (Shazeer, 2020) in place of BERT's feed-forward blocks."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from poptorch_like.functional.checks import optional_import
from poptorch_like.functional.optimizers import Optimizers
from poptorch_like.functional.surgery import Policy, check_operable, operate

Activation = Callable[[Tensor], Tensor]


class BERTGatedFFOutput(nn.Module):
    """The whole feed-forward block, with its residual connection and its norm."""

    def __init__(
        self,
        d_embed: int,
        d_ff: int,
        dropout_rate: float,
        act_fn: Activation,
        layernorm_eps: float,
        gated_layer_bias: bool = False,
        non_gated_layer_bias: bool = False,
    ) -> None:
        super().__init__()
        self.gated_layer = nn.Linear(d_embed, d_ff, bias=gated_layer_bias)
        self.non_gated_layer = nn.Linear(d_embed, d_ff, bias=non_gated_layer_bias)
        self.act = act_fn
        self.dropout = nn.Dropout(dropout_rate)
        self.wo = nn.Linear(d_ff, d_embed)
        self.layernorm = nn.LayerNorm(d_embed, eps=layernorm_eps)

    def forward(self, hidden_states: Tensor, residual_connection: Tensor) -> Tensor:
        gated = self.act(self.gated_layer(hidden_states)) * self.non_gated_layer(hidden_states)
        return self.layernorm(self.wo(self.dropout(gated)) + residual_connection)


def apply_gated_linear_units(
    model: nn.Module,
    optimizers: Optimizers = None,
    act_fn: Activation | None = None,
    gated_layer_bias: bool = False,
    non_gated_layer_bias: bool = False,
) -> None:
    """Give a Hugging Face BERT, or a model that holds one, gated blocks with fresh weights."""
    check_operable(model)
    bert = optional_import("transformers.models.bert.modeling_bert")
    if not any(isinstance(module, bert.BertPreTrainedModel) for module in model.modules()):
        raise TypeError(
            f"Gated linear units need a BertPreTrainedModel, got {type(model).__name__}."
        )
    own = [m.intermediate_act_fn for m in model.modules() if isinstance(m, bert.BertIntermediate)]
    kinds = {type(each) if isinstance(each, nn.Module) else each for each in own}
    if act_fn is None and len(kinds) > 1:
        raise ValueError(f"The model has several activations, {kinds}. Choose one with act_fn.")
    if act_fn is not None and not callable(act_fn):
        raise TypeError(f"act_fn must be a function of a tensor, got {act_fn!r}.")

    def convert(output: Any, _index: int) -> nn.Module:
        return BERTGatedFFOutput(
            output.dense.out_features,
            output.dense.in_features,
            output.dropout.p,
            copy.deepcopy(own[0]) if act_fn is None else act_fn,
            output.LayerNorm.eps,
            gated_layer_bias,
            non_gated_layer_bias,
        )

    policies: dict[type, Policy] = {
        bert.BertIntermediate: lambda *_: nn.Identity(),
        bert.BertOutput: convert,
    }
    operate(model, policies, optimizers, wanted="BERT feed-forward block")
