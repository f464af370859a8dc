"""Long attention leaves out the keys that its mask hides, and gives eager's results."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.compiler.passes import hidden_keys
from poptorch_like.ops.overrides import attention as tracing
from tests.oracle import assert_trains_as_eager, sgd
from tests.twins import Holder

LENGTH = 37
attend = F.scaled_dot_product_attention


@pytest.fixture
def chunks(monkeypatch):
    """Makes short attention count as long. Holds the keys of each chunk, as (start, size)."""
    for module in (hidden_keys, tracing):
        monkeypatch.setattr(module, "QUERY_CHUNK", 8)
    monkeypatch.setattr(hidden_keys, "_ALIGNMENT", 4)
    made, part = {}, hidden_keys._part

    def noting(g, whole, chunk):
        made[chunk.queries] = chunk.keys
        return part(g, whole, chunk)

    monkeypatch.setattr(hidden_keys, "_part", noting)
    return made.values()


def layer(function):
    def forward(m, x, padding):
        q, k, v = m.qkv(x).view(2, LENGTH, 6, 4).transpose(1, 2).split([4, 1, 1], 1)
        y = function(q, k, v, padding[:, None, None])
        return F.mse_loss(y.transpose(1, 2).flatten(2).float(), x)

    return Holder(forward, qkv=nn.Linear(16, 24))


def batch():
    """The second sequence is padded on the left, so its first queries see no key."""
    return torch.randn(2, LENGTH, 16), torch.arange(LENGTH) >= torch.tensor([[0], [11]])


def earlier():
    return torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()


def masked(mask):
    return lambda q, k, v, padding: attend(q, k, v, mask(padding), enable_gqa=True)


CAUSAL = [(0, 8), (0, 16), (0, 24), (0, 37)]
MASKS = {
    "flag": (lambda q, k, v, _: attend(q, k, v, is_causal=True, enable_gqa=True), CAUSAL),
    "with padding": (masked(lambda padding: earlier() & padding), CAUSAL),
    "additive": (masked(lambda x: torch.where(earlier(), 0, -torch.inf) + x.float()), CAUSAL),
    "window": (masked(lambda _: earlier().triu(-3)), [(0, 8), (4, 12), (12, 12), (20, 17)]),
    "blind chunk": (masked(lambda _: earlier().tril(-9)), [(0, 1), (0, 7), (0, 15), (0, 28)]),
    "not known": (masked(lambda padding: earlier() | padding), []),
}


@pytest.mark.parametrize("name", MASKS)
def test_each_chunk_has_the_keys_that_it_may_see(name, chunks, fusion):
    function, expected = MASKS[name]
    assert_trains_as_eager(layer(function), [batch(), batch()])
    assert list(chunks) == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dropout_draws_the_mask_that_it_draws_without_chunks(dtype, chunks, monkeypatch):
    def function(*operands):
        cast = (x.to(dtype) for x in operands[:3])
        return attend(*cast, dropout_p=0.5, is_causal=True, enable_gqa=True)

    def trained(model):
        options = poptorch.Options().randomSeed(1)
        return poptorch.trainingModel(model, options, sgd(model.parameters()))(*x), model.qkv.weight

    model, x = layer(function), batch()
    in_chunks = trained(copy.deepcopy(model))
    assert list(chunks) == CAUSAL
    monkeypatch.setattr(hidden_keys, "QUERY_CHUNK", LENGTH)
    # In bfloat16 each chunk rounds its share of the keys' gradient.
    assert_close(in_chunks, trained(model), rtol=0, atol=torch.finfo(dtype).eps / 16 + 1e-6)


def test_the_mask_of_a_language_model_is_seen_to_be_causal(chunks):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 9}
    config = hf.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, use_cache=False)
    model = Holder(
        lambda m, ids, padding: m.net(ids, padding, labels=ids).loss,
        net=hf.LlamaForCausalLM(config),
    )
    assert_trains_as_eager(model, [(torch.randint(9, (2, LENGTH)), batch()[1].long())])
    assert list(chunks) == CAUSAL


def test_a_saved_executable_trains_on(chunks, tmp_path):
    model, x = layer(MASKS["with padding"][0]), batch()
    twin = copy.deepcopy(model)
    first, second = (poptorch.trainingModel(each) for each in (model, twin))
    first.compileAndExport(tmp_path / "file", *x, export_model=False)
    second.loadExecutable(tmp_path / "file")
    assert_close([second(*x), second(*x)], [first(*x), first(*x)], rtol=0, atol=0)
