"""Real architectures, most from transformers' configs, at sizes that take a second or so a step.

Each maps one input to scores. Dropout is as its config has it, or off if the rate given is 0.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

ITEMS = 1000
_TEXT_CONFIG = {"vocab_size": 8000, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}


class Architecture(NamedTuple):
    net: Callable[[float], nn.Module]
    shape: tuple[int, ...]
    tokens: bool
    has_one_label: bool = False


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).logits


def _from_config(name: str, shape: tuple[int, ...], **sizes: Any) -> Architecture:
    """The class of transformers that has this name, on token ids or on images."""
    tokens = len(shape) == 2

    def net(dropout: float) -> nn.Module:
        import transformers  # It takes seconds, which the other workloads need not wait.

        model_class = getattr(transformers, name)
        own = _TEXT_CONFIG if tokens else {"num_labels": 10}
        config = model_class.config_class(**own, **sizes)
        rates = (key for key, x in vars(config).items() if "drop" in key and type(x) is float)
        config.update({} if dropout else dict.fromkeys(rates, 0.0))
        return _Logits(model_class(config))

    return Architecture(net, shape, tokens)


class _LongLstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(ITEMS, 256), nn.Linear(256, ITEMS)
        self.lstm = nn.LSTM(256, 256, num_layers=2, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(tokens))[0])


class _Recommender(nn.Module):
    """An embedding for each field, their pairwise products, and an MLP over both."""

    def __init__(self, fields: int = 26, width: int = 32) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(20 * ITEMS, width) for _ in range(fields))
        self.register_buffer("pairs", torch.triu_indices(fields, fields, 1), persistent=False)
        features = fields * width + self.pairs.shape[1]
        layers = nn.Linear(features, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU()
        self.top = nn.Sequential(*layers, nn.Linear(256, 10))

    def forward(self, ids: Tensor) -> Tensor:
        rows = torch.stack([table(ids[:, i]) for i, table in enumerate(self.tables)], 1)
        products = (rows @ rows.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([rows.flatten(1), products], 1))


_TEXT, _IMAGES = (4, 256), (8, 3, 128, 128)
_ENCODER = {"hidden_size": 384, "num_hidden_layers": 4, "num_attention_heads": 6}
_DECODER = {**_ENCODER, "intermediate_size": 1024, "num_key_value_heads": 2}
ARCHITECTURES = {
    "gpt2": _from_config("GPT2LMHeadModel", _TEXT, **_ENCODER),
    "llama-hf": _from_config("LlamaForCausalLM", _TEXT, **_DECODER),
    "mixtral": _from_config("MixtralForCausalLM", _TEXT, **_DECODER | {"num_hidden_layers": 2}),
    "distilbert": _from_config("DistilBertForMaskedLM", _TEXT, **_ENCODER, hidden_dim=1536),
    "vit": _from_config(
        "ViTForImageClassification", (8, 3, 224, 224), **_ENCODER, intermediate_size=1536
    ),
    "bottleneck": _from_config("ResNetForImageClassification", _IMAGES, depths=[2, 2, 2, 2]),
    "mobilenet": _from_config("MobileNetV2ForImageClassification", _IMAGES),
    "convnext": _from_config("ConvNextForImageClassification", _IMAGES, depths=[2, 2, 4, 2]),
    "long-lstm": Architecture(lambda _: _LongLstm(), (16, 200), tokens=True),
    "recommender": Architecture(lambda _: _Recommender(), (1024, 26), True, True),
}
