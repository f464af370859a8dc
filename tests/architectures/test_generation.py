"""`generate` on an inference executor gives eager's tokens, from a few executables."""

import threading

import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.architectures.test_transformers import DECODER, VOCABULARY, build

pytestmark = pytest.mark.integration
SETTINGS = {"max_new_tokens": 6, "min_new_tokens": 6, "pad_token_id": 0}
SETTINGS |= {"return_dict_in_generate": True, "output_logits": True}


def prompts(rows, length):
    """All rows but the first are padded on the left."""
    mask = (torch.arange(length) >= torch.arange(rows)[:, None]).long()
    return {"input_ids": torch.randint(3, VOCABULARY, mask.shape) * mask, "attention_mask": mask}


def assert_generates_as_eager(runner, model, batch, **settings):
    results = []
    for each in (runner, model):
        torch.manual_seed(1)
        results.append(each.generate(**batch, **SETTINGS | settings))
    ours, eager = results
    assert_close((ours.sequences, ours.logits), (eager.sequences, eager.logits))


def wrapped(name, options=None):
    model = build(name)[0].eval()
    return poptorch.inferenceModel(model, options), model


# An encoder-decoder model has its encoder, and a step with a cache of one token, beside the two.
@pytest.mark.parametrize(("name", "executables"), [("llama", 2), ("t5", 4)])
def test_every_length_takes_the_same_executables(name, executables, traces):
    runner, model = wrapped(name)
    for length in (5, 9, 4):
        assert_generates_as_eager(runner, model, prompts(2, length))
    assert_generates_as_eager(runner, model, prompts(2, 7), do_sample=True, temperature=2.0)
    assert len(traces) == executables


@pytest.mark.parametrize("name", ["gpt2", pytest.param("t5", marks=pytest.mark.slow)])
def test_beams(name, traces):
    runner, model = wrapped(name)
    for length in (4, 7):
        assert_generates_as_eager(runner, model, prompts(1, length), num_beams=3)
    assert len(traces) <= 4


@pytest.mark.slow
def test_a_sliding_window_fills_and_moves(traces):
    model = hf.MistralForCausalLM(hf.MistralConfig(**DECODER, sliding_window=12)).eval()
    runner = poptorch.inferenceModel(model)
    assert_generates_as_eager(runner, model, prompts(1, 4), max_new_tokens=30, min_new_tokens=30)
    assert len(traces) <= 10


@pytest.mark.slow
def test_a_full_window_over_padded_prompts_needs_no_more_traces(traces):
    config = hf.MistralConfig(**DECODER | {"num_hidden_layers": 1}, sliding_window=8)
    model = hf.MistralForCausalLM(config).eval()
    runner = poptorch.inferenceModel(model)
    assert_generates_as_eager(runner, model, prompts(3, 3), max_new_tokens=8, min_new_tokens=8)
    traces.clear()
    assert_generates_as_eager(runner, model, prompts(3, 3), max_new_tokens=12, min_new_tokens=12)
    assert not traces


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"prompt_lookup_num_tokens": 2},
        {"prefill_chunk_size": 3},
    ],
    ids=str,
)
def test_other_ways_to_decode(settings):
    assert_generates_as_eager(*wrapped("llama"), prompts(1, 8), **settings)


def test_an_adapter_is_used_as_it_is_trained():
    config = LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    model = get_peft_model(build("llama")[0], config).eval()
    runner, batch = poptorch.inferenceModel(model), prompts(1, 5)
    for _ in range(2):
        assert_generates_as_eager(runner, model, batch)
        for weight in (each for each in model.parameters() if each.requires_grad):
            weight.data.mul_(3)
    assert len(runner._traces.entries) == 2


class Counter(nn.Module):
    """Has a loop of its own, and a cache that it is given."""

    def __init__(self):
        super().__init__()
        self.layer, self.dropout = nn.Linear(2, 2), nn.Dropout()

    def forward(self, x, past=None):
        x = self.dropout(self.layer(x))
        if past is not None:
            past[0] = torch.cat([past[0], x], 1)
        return x if past is None else past[0].mean(1, keepdim=True)

    def generate(self, x, past, between=lambda: None):
        for _ in range(5):
            x = self(x, past)
            between()
        return x


def start():
    return torch.ones(1, 1, 2), [torch.ones(1, 2, 2)]


def test_a_loop_of_the_users_runs_in_the_executors_mode_and_fills_the_cache(traces):
    model, options = Counter(), poptorch.Options().deviceIterations(4).returnOnly(3).strictMode()
    runner, ours, eager = poptorch.inferenceModel(model, options).eval(), start(), start()
    result = runner.generate(*ours)
    assert model.training and len(traces) == 2
    assert_close((result, ours), (model.eval().generate(*eager), eager))


def test_the_model_stays_eager_for_other_threads_and_after_an_error():
    def call_and_fail():
        thread = threading.Thread(target=lambda: results.append(model(torch.ones(2))))
        thread.start()
        thread.join()
        raise KeyboardInterrupt

    model, results = Counter().eval(), []
    before = dict(vars(model))
    with pytest.raises(KeyboardInterrupt):
        poptorch.inferenceModel(model).generate(*start(), call_and_fail)
    assert results[0].grad_fn is not None and vars(model) == before


def test_a_compilation_for_each_token_is_reported():
    class Unrolled(Counter):
        def forward(self, x, past):
            past[0] = torch.cat([past[0], x], 1)
            return sum(past[0][:, i : i + 1] for i in range(past[0].shape[1]))

    runner, arguments = poptorch.inferenceModel(Unrolled()), start()
    with pytest.warns(UserWarning, match="keeps recompiling.*past"):
        for _ in range(2):
            runner.generate(*arguments)


def test_saving_means_the_users_own_call(tmp_path):
    model, x = Counter().eval(), torch.ones(3, 2)
    runner = poptorch.inferenceModel(model)
    runner.generate(*start())
    with pytest.raises(poptorch.Error, match="one of those that generate makes"):
        runner.save(tmp_path, export_model=False)
    runner(x)
    runner.generate(*start())
    runner.save(tmp_path, export_model=False)
    loaded = poptorch.inferenceModel(model)
    loaded.loadExecutable(tmp_path)
    assert loaded._latest.shape.tensors == ((x.dtype, x.shape),)


def test_a_loaded_model_can_generate_and_be_saved_again(tmp_path):
    x = torch.ones(3, 2)
    poptorch.inferenceModel(Counter().eval()).compileAndExport(tmp_path, x)
    runner = poptorch.load(tmp_path)
    assert_close(runner.generate(*start()), runner.model.generate(*start()))
    runner.save(tmp_path)
    loaded = poptorch.load(tmp_path)
    assert_close(loaded(x), runner.model(x))
    assert f"Loaded from {tmp_path / 'model.poptorch'}\n" in loaded.summary()
