"""Ordinary models follow eager over fifty sizes, and compile no more than twice for them."""

import copy
import random

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.oracle import eager_step
from tests.versions import recompiling_on_oldest_torch

pytestmark = pytest.mark.integration
WORDS = 50
# Float32 sums in another order than torch's, through fifty steps of training.
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


class Step(nn.Module):
    """`run(net, *inputs)`, which returns scores and then a loss."""

    def __init__(self, net, run):
        super().__init__()
        self.net, self.run = net, run

    def forward(self, *inputs):
        return self.run(self.net, *inputs)


def sizes():
    """A batch size and two lengths. Neither length recurs, and now and then they are equal."""
    rng = random.Random(0)
    first, second = (rng.sample(range(4, 70), 50) for _ in range(2))
    return [
        ((2, 3, 4, 5, 17)[i % 5], *lengths)
        for i, lengths in enumerate(zip(first, second, strict=True))
    ]


def tokens(batch, length):
    return torch.randint(3, WORDS, (batch, length))


def padded_text(batch, length, _):
    mask = torch.arange(length) < torch.randint(2, length + 1, (batch, 1))
    ids = tokens(batch, length)
    return ids, mask.long(), ids.masked_fill(~mask, -100)


def translation(batch, length, other):
    return *padded_text(batch, length, other)[:2], padded_text(batch, other, length)[2]


def language_model(net, ids, mask, labels):
    result = net(ids, attention_mask=mask, labels=labels)
    return result.logits, result.loss


SMALL = {
    "vocab_size": WORDS,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}


def bert(dropout=0.0):
    config = transformers.BertConfig(
        **SMALL, hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout
    )
    return Step(transformers.BertForMaskedLM(config), language_model), padded_text


def llama(dropout=0.0):
    config = transformers.LlamaConfig(**SMALL, num_key_value_heads=2, attention_dropout=dropout)
    return Step(transformers.LlamaForCausalLM(config), language_model), padded_text


def t5(dropout=0.0):
    """As version 1.1, without a ReLU: rounding could switch one, and so change a gradient."""
    config = transformers.T5Config(
        vocab_size=WORDS, d_model=16, d_kv=4, d_ff=32, num_layers=1, num_heads=4,
        decoder_start_token_id=0, dropout_rate=dropout, feed_forward_proj="gated-gelu",
    )  # fmt: skip
    return Step(transformers.T5ForConditionalGeneration(config), language_model), translation


def graph_network():
    def run(net, x, edges, labels):
        loops = torch.arange(x.size(0))
        source, target = torch.cat([edges, loops.repeat(2, 1)], 1)
        degree = x.new_zeros(x.size(0)).scatter_add_(0, target, x.new_ones(target.size(0)))
        x = net[0](x)
        messages = x[source] * (degree[source] * degree[target]).rsqrt()[:, None]
        x = net[1](torch.zeros_like(x).index_add_(0, target, messages)).tanh()
        index = target[:, None].expand(-1, x.size(1))
        x = x.scatter_reduce(0, index, x.index_select(0, source), "mean", include_self=False)
        return net[2](x), functional.nll_loss(net[2](x).log_softmax(1), labels)

    def graph(_, nodes, edges):
        return torch.randn(nodes, 6), torch.randint(nodes, (2, edges)), tokens(1, nodes)[0]

    net = nn.ModuleList([nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, WORDS)])
    return Step(net, run), graph


def classifier(net, images, labels):
    scores = net(images)
    return scores, functional.cross_entropy(scores, labels)


def cnn():
    net = nn.Sequential(
        *(nn.Conv2d(3, 4, 5, 2, 2, bias=False), nn.BatchNorm2d(4), nn.SiLU()),
        *(nn.AvgPool2d(3, 1, 1, count_include_pad=False), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(4, 8, 3), nn.GroupNorm(2, 8), nn.Tanh(), nn.AvgPool2d(2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, WORDS)),
    )

    def images(batch, height, width):
        return torch.randn(batch, 3, height + 20, width + 20), tokens(1, batch)[0]

    return Step(net, classifier), images


def segmentation():
    def run(net, images, labels):
        fine = net[0](images).tanh()
        coarse = net[1](fine).tanh()
        coarse = net[2](functional.interpolate(coarse, scale_factor=2))
        coarse = functional.interpolate(net[3](coarse), fine.shape[-2:], mode="bilinear")
        context = functional.interpolate(functional.adaptive_avg_pool2d(fine, 3), fine.shape[-2:])
        scores = net[4](torch.cat([fine, coarse, context], 1))
        return scores, functional.cross_entropy(scores, labels, ignore_index=0)

    def images(batch, height, width):
        return torch.randn(batch, 3, height, width), torch.randint(5, (batch, height, width))

    net = nn.ModuleList(
        [
            *(nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), nn.Conv2d(4, 4, 3, 2, 1)),
            *(nn.Conv2d(4, 4, 3, 2, 1), nn.ConvTranspose2d(4, 4, 4, 2, 1), nn.Conv2d(12, 5, 1)),
        ]
    )
    return Step(net, run), images


def transformer(dropout=0.0):
    def run(net, ids, mask, labels):
        target = labels[:, :-1].clamp(min=0)
        causal = nn.Transformer.generate_square_subsequent_mask(target.size(1))
        padding = torch.zeros(mask.shape).masked_fill(mask == 0, -torch.inf)
        x = net[1](
            net[0](ids), net[0](target), tgt_mask=causal,
            src_key_padding_mask=padding, memory_key_padding_mask=padding,
        )  # fmt: skip
        scores = net[2](x)
        return scores, functional.cross_entropy(scores.mT, labels[:, 1:], label_smoothing=0.1)

    core = nn.Transformer(16, 2, 1, 1, 32, dropout, "gelu", batch_first=True, norm_first=True)
    return Step(
        nn.ModuleList([nn.Embedding(WORDS, 16), core, nn.Linear(16, WORDS)]), run
    ), translation


def handwritten():
    def run(net, ids, mask, labels):
        length = ids.size(1)
        positions = mask.cumsum(1) * mask + torch.arange(1, length + 1) / length
        x = net[0](functional.one_hot(ids, WORDS).float()) + positions[..., None].sin()
        scores = (x @ x.mT / length**0.5).masked_fill(torch.ones(length, length).tril() == 0, -1e9)
        x = scores.softmax(-1) @ x + x.roll(1, 1) + x.flip(1).cumsum(1) / length
        x = (x - x.mean(1, keepdim=True)) / (x.std(1, keepdim=True) + 1)
        x = x + x.topk(2, 1).values.sum(1, keepdim=True) + x.sort(1).values + x[:, -1:]
        scores = net[1](functional.pad(x, (0, 0, 1, 0))[:, :-1])
        flat = scores.view(-1, WORDS), labels.view(-1)
        return scores, functional.cross_entropy(*flat, label_smoothing=0.1)

    return Step(nn.ModuleList([nn.Linear(WORDS, 8), nn.Linear(8, WORDS)]), run), padded_text


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def assert_compiled_twice(executor):
    assert len(executor._traces.entries) == 2, executor.summary()


EVERY = [graph_network, *slow(llama, handwritten, bert, t5, cnn, segmentation, transformer)]


@pytest.mark.parametrize("make", EVERY)
def test_training(make):
    model, batch_of = make()
    reference = copy.deepcopy(model)
    trainer, optimizer = poptorch.trainingModel(model, optimizer=sgd(model)), sgd(reference)
    for each in sizes():
        batch = batch_of(*each)
        assert_close(trainer(*batch), eager_step(reference, optimizer, *batch), **CLOSE)
    assert_close(model.state_dict(), reference.state_dict(), **CLOSE)
    assert_compiled_twice(trainer)


@pytest.mark.parametrize(
    "make",
    [
        t5,
        recompiling_on_oldest_torch(cnn),
        *slow(segmentation, bert, llama, graph_network, handwritten, transformer),
    ],
)
def test_inference(make):
    model, batch_of = make()
    executor = poptorch.inferenceModel(model.eval())
    for each in sizes():
        batch = batch_of(*each)
        assert_close(executor(*batch), model(*batch), **CLOSE)
    assert_compiled_twice(executor)


@pytest.mark.slow
@pytest.mark.parametrize("make", [bert, llama, t5, transformer])
def test_dropout_disturbs_the_scores_as_much_as_in_eager(make):
    model, batch_of = make(dropout=0.2)
    reference, plain = copy.deepcopy(model), copy.deepcopy(model).eval()
    trainer = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=0))
    ours = theirs = 0
    for each in sizes():
        batch = batch_of(*each)
        exact = plain(*batch)[0]
        ours += (trainer(*batch)[0] - exact).abs().sum().item()
        theirs += (reference(*batch)[0] - exact).abs().sum().item()
    assert ours == pytest.approx(theirs, rel=0.1)
    assert_compiled_twice(trainer)


@pytest.mark.slow
@pytest.mark.parametrize("make", [llama, bert, cnn])
def test_autocast(make):
    model, batch_of = make()
    model.run = torch.autocast("cpu", torch.bfloat16)(model.run)
    reference = copy.deepcopy(model)
    trainer, optimizer = poptorch.trainingModel(model, optimizer=sgd(model)), sgd(reference)
    for each in sizes():
        batch = batch_of(*each)
        expected = eager_step(reference, optimizer, *batch)
        assert_close(trainer(*batch), expected, rtol=1.6e-2, atol=1e-2)
    assert_compiled_twice(trainer)
