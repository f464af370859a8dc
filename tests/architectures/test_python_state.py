"""Models from transformers set attributes and fill caches, and need no trace for each call."""

import pytest
import torch
from torch.testing import assert_close

import poptorch_like as poptorch

transformers = pytest.importorskip("transformers")


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config)


def test_training_is_traced_once(traces):
    trainer, ids = poptorch.trainingModel(llama()), torch.randint(20, (2, 4))
    for _ in range(3):
        trainer(input_ids=ids, labels=ids, use_cache=False)
    assert len(traces) == 1


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_cache_that_is_passed_in_grows():
    model = llama().eval()
    scorer = poptorch.inferenceModel(model)
    ours, eager = transformers.DynamicCache(), transformers.DynamicCache()
    for ids in torch.randint(20, (2, 1, 1)):
        logits = scorer(input_ids=ids, past_key_values=ours).logits
        assert_close(logits, model(input_ids=ids, past_key_values=eager).logits)
        assert_close(ours.layers[0].keys, eager.layers[0].keys)
