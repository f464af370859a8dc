"""ALiBi (Press, Smith and Lewis, 2022): a bias on attention in place of position embeddings."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from poptorch_like.functional.checks import check_count, optional_import
from poptorch_like.functional.optimizers import Optimizers
from poptorch_like.functional.surgery import Policy, check_operable, operate
from poptorch_like.options.log import logger

Converter = Callable[[Any, int, int], nn.Module | None]


class PolicyRegistry(dict[type, Converter]):
    """Converters for other classes than those that `apply_alibi` knows, or in place of its own."""

    def register(self, *classes: type[nn.Module]) -> Callable[[Converter], Converter]:
        """Decorates a function of `(module, module_index, max_sequence_length)`.

        It returns the edited module, a replacement, or None to leave the module alone.
        """
        if not classes or not all(
            isinstance(c, type) and issubclass(c, nn.Module) for c in classes
        ):
            raise TypeError(f"register needs one or more subclasses of nn.Module, got {classes}.")

        def add(converter: Converter) -> Converter:
            self.update(dict.fromkeys(classes, converter))
            return converter

        return add


policy_registry = PolicyRegistry()


def apply_alibi(model: nn.Module, max_sequence_length: int, optimizers: Optimizers = None) -> None:
    """Make a Hugging Face BERT, RoBERTa or GPT-2 take up to `max_sequence_length` tokens."""
    check_count(1, max_sequence_length=max_sequence_length)
    check_operable(model)
    converters = _built_in_converters() | policy_registry

    def policy(converter: Converter, module: nn.Module, index: int) -> nn.Module | None:
        return converter(module, index, max_sequence_length)

    policies: dict[type, Policy] = {k: functools.partial(policy, c) for k, c in converters.items()}
    if not any(isinstance(module, tuple(converters)) for module in model.modules()):
        logger.warning(
            "ALiBi knows BERT, RoBERTa and GPT-2 from Hugging Face, by the classes %s. Add others "
            "with policy_registry.register.",
            ", ".join(cls.__name__ for cls in converters),
        )
    operate(model, policies, optimizers, wanted="attention that ALiBi knows", edits_root=True)


def head_slopes(heads: int) -> list[float]:
    power = 1 << (heads.bit_length() - 1)
    slopes = [2 ** (-8 * head / power) for head in range(1, power + 1)]
    return slopes if power == heads else slopes + head_slopes(2 * power)[::2][: heads - power]


class ZeroPositions(nn.Embedding):
    """Frozen zeros, for any position: RoBERTa's begin above its padding index."""

    def __init__(self, length: int, width: int) -> None:
        super().__init__(length, width, _weight=torch.zeros(length, width), _freeze=True)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.clamp(max=self.num_embeddings - 1))


def _built_in_converters() -> dict[type, Converter]:
    bert, roberta, gpt2 = (
        optional_import(f"transformers.models.{name}.modeling_{name}")
        for name in ("bert", "roberta", "gpt2")
    )
    return {
        bert.BertEmbeddings: _convert_bert_embeddings,
        bert.BertSelfAttention: _convert_bert_attention,
        roberta.RobertaEmbeddings: _convert_bert_embeddings,
        roberta.RobertaSelfAttention: _convert_bert_attention,
        gpt2.GPT2Model: lambda model, _, length: _zero_positions(model, "wpe", length),
        gpt2.GPT2Attention: _convert_gpt2_attention,
    }


def _zero_positions(owner: nn.Module, name: str, length: int) -> nn.Module | None:
    old = getattr(owner, name)
    if isinstance(old, ZeroPositions) and old.num_embeddings == length:
        return None
    setattr(owner, name, ZeroPositions(length, old.embedding_dim))
    return owner


def _convert_bert_embeddings(embeddings: Any, _index: int, length: int) -> nn.Module | None:
    if not isinstance(embeddings.position_embeddings, ZeroPositions):
        embeddings.register_forward_pre_hook(_check_embedded_length, with_kwargs=True)
        embeddings.register_load_state_dict_pre_hook(_drop_constants)
    if _zero_positions(embeddings, "position_embeddings", length) is None:
        return None
    first_position = getattr(embeddings, "padding_idx", -1) + 1
    embeddings.position_ids = torch.arange(length)[None]
    embeddings.token_type_ids = torch.zeros(1, first_position + length, dtype=torch.long)
    return embeddings


def _convert_bert_attention(attention: Any, _index: int, length: int) -> nn.Module | None:
    kinds = (
        getattr(each, "position_embedding_type", None) for each in (attention, attention.config)
    )
    if any(kind in ("relative_key", "relative_key_query") for kind in kinds):
        raise NotImplementedError(
            "ALiBi cannot be combined with relative-key attention. Build the model with "
            'position_embedding_type="absolute".'
        )
    positions = torch.arange(length)
    slopes = torch.tensor(head_slopes(attention.num_attention_heads)).view(1, -1, 1, 1)
    return _install(attention, -slopes * (positions[:, None] - positions).abs())


def _convert_gpt2_attention(attention: Any, _index: int, length: int) -> nn.Module | None:
    slopes = torch.tensor(head_slopes(attention.num_heads)).view(-1, 1, 1)
    bias = slopes * torch.arange(length)
    return None if attention.is_cross_attention else _install(attention, bias)


def _install(attention: Any, bias: Tensor) -> nn.Module | None:
    _check_implementation(attention)
    if not hasattr(attention, "alibi"):
        attention.register_forward_pre_hook(_bias_the_mask, with_kwargs=True)
        attention.register_load_state_dict_pre_hook(_drop_constants)
    elif attention.alibi.shape == bias.shape:
        return None
    attention.register_buffer("alibi", bias, persistent=False)
    return attention


def _drop_constants(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Composer's checkpoints hold these buffers, which follow from the length."""
    for name in {"alibi", "position_ids", "bias", "masked_bias"} - module.state_dict().keys():
        state.pop(prefix + name, None)


def _bias_the_mask(attention: Any, args: Any, kwargs: Any) -> tuple[tuple[()], dict[str, Any]]:
    """Hands the layer an additive mask that holds the bias, the padding and causality."""
    _check_implementation(attention)
    given = _by_name(attention, args, kwargs)
    states, mask = given["hidden_states"], given.get("attention_mask")
    cache = next((value for value in given.values() if hasattr(value, "get_mask_sizes")), None)
    queries, past = states.shape[1], 0
    keys = queries
    if cache is not None:
        past = int(cache.get_seq_length(attention.layer_idx))
        keys = cache.get_mask_sizes(queries, attention.layer_idx)[0]
    length = attention.alibi.shape[-1]
    _check_length(keys, length)
    square = attention.alibi.expand(1, -1, length, length)
    bias = square[:, :, past : past + queries, :keys].to(states.dtype)
    # Without a mask, the layer would have applied causality itself.
    if mask is None and given.get("is_causal", attention.is_causal):
        mask = torch.ones(queries, keys, dtype=torch.bool, device=states.device).tril(past)
    if mask is not None and mask.dtype == torch.bool:
        bias = torch.where(mask, bias, -math.inf)
    elif mask is not None:
        # The mask holds the lowest number there is, so the sum may overflow.
        bias = (mask + bias).clamp(min=torch.finfo(mask.dtype).min)
    return (), given | {"attention_mask": bias}


def _by_name(module: nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs


def _check_embedded_length(embeddings: Any, args: Any, kwargs: Any) -> None:
    given = _by_name(embeddings, args, kwargs)
    for tokens in (given.get("input_ids"), given.get("inputs_embeds")):
        if tokens is not None:
            _check_length(tokens.shape[1], embeddings.position_embeddings.num_embeddings)


def _check_length(length: int, limit: int) -> None:
    if length > limit:
        raise ValueError(
            f"A sequence of {length} tokens exceeds ALiBi's max_sequence_length={limit}. Call "
            "apply_alibi again with a larger one."
        )


def _check_implementation(attention: Any) -> None:
    if (name := attention.config._attn_implementation) not in (None, "eager", "sdpa"):
        raise NotImplementedError(
            f"ALiBi needs an additive mask, which {name} does not take. Build the model with "
            'attn_implementation="sdpa" or "eager".'
        )
