"""A large softmax runs in blocks of rows, and gives eager's results."""

import math
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.compiler.backends.cpu import attention as cpu_attention
from poptorch_like.compiler.backends.cpu import loop_sums
from poptorch_like.compiler.backends.cpu.backend import CpuBackend
from poptorch_like.compiler.backends.cuda.backend import CudaBackend
from poptorch_like.compiler.passes import blocks
from tests.oracle import assert_infers_as_eager, assert_trains_as_eager
from tests.twins import Holder

WORDS = 200


@pytest.fixture
def loops(monkeypatch):
    """Makes small values count as large. Lists the ends of each loop that is made."""
    monkeypatch.setattr(cpu_attention, "suits_routine", lambda node: False)
    for backend in (CpuBackend, CudaBackend):
        monkeypatch.setattr(backend, "large_softmax", 1)
    monkeypatch.setattr(blocks, "_LEAST_MATRIX", 1)
    monkeypatch.setattr(blocks, "_LEAST_BLOCK", 16)
    monkeypatch.setattr(loop_sums, "_LEAST_ELEMENTS", 1)
    made, emit = [], blocks._emit
    monkeypatch.setattr(blocks, "_emit", lambda g, loop, x: made.append(loop) or emit(g, loop, x))
    return made


def language_model(loss):
    def forward(m, x, labels):
        return loss(m.head(m.first(x).tanh()).float().view(-1, WORDS), labels.view(-1))

    return Holder(forward, first=nn.Linear(4, 4), head=nn.Linear(4, WORDS))


def tokens(length):
    labels = torch.randint(WORDS, (2, length))
    return torch.randn(2, length, 4), labels.masked_fill(labels % 5 == 0, -100)


LOSSES = {
    "mean": (F.cross_entropy, 1),
    "smoothed": (lambda x, y: F.cross_entropy(30 * (x / 30).tanh(), y, label_smoothing=0.1), 1),
    "with accuracy": (lambda x, y: ((x.argmax(1) == y).sum(), F.cross_entropy(x, y)), 1),
    "gradient needs the total": (lambda x, y: F.cross_entropy(x, y).square(), 2),
    "logits returned": (lambda x, y: (x, F.cross_entropy(x, y)), 0),
    "rows mixed": (lambda x, y: F.cross_entropy(x + x.flip(0), y), 0),
}


@pytest.mark.parametrize("name", LOSSES)
def test_an_output_layer_and_its_loss(name, loops, fusion):
    loss, count = LOSSES[name]
    assert_trains_as_eager(language_model(loss), [tokens(37), tokens(37)])
    assert len(loops) == count


def test_a_tied_layer_adds_its_gradient_to_the_embeddings(loops, fusion):
    def forward(m, labels):
        logits = F.linear(m.table(labels.flip(0)).tanh(), m.table.weight)
        return F.cross_entropy(logits, labels)

    batches = [(torch.randint(WORDS, (70,)),) for _ in range(2)]
    assert_trains_as_eager(Holder(forward, table=nn.Embedding(WORDS, 4)), batches)
    assert len(loops) == 1


def test_the_loop_of_an_output_layer_holds_no_copy_of_its_weight(monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", "always")
    layer = nn.Linear(512, 32_000, bias=False)
    trainer = poptorch.trainingModel(Holder(lambda m, x, y: F.cross_entropy(m.a(x), y), a=layer))
    trainer.compile(torch.zeros(2048, 512), torch.zeros(2048, dtype=torch.int64))
    megabytes = re.search(r"Program gradient.*activations ([\d.]+) MiB", trainer.summary())[1]
    # Two blocks of logits, each half as large as the weight, and some scratch memory.
    assert float(megabytes) < 1.5 * layer.weight.nbytes / 2**20


def test_a_scatter_into_the_first_row_alone_is_not_repeated_in_each_block(loops):
    def function(x, weight, index):
        return (x @ weight).scatter(1, index, 9.0).logsumexp(1)

    inputs = torch.randn(64, 4), torch.randn(4, WORDS), torch.tensor([[3]])
    assert_close(poptorch.inferenceModel(function)(*inputs), function(*inputs))


def attention(attend, length):
    def forward(m, x):
        q, k, v = m.qkv(x).view(2, -1, 6, 4).transpose(1, 2).split([4, 1, 1], 1)
        return F.mse_loss(m.out(attend(q, k, v).transpose(1, 2).flatten(2)), x)

    return Holder(forward, qkv=nn.Linear(16, 24), out=nn.Linear(16, 16)), torch.randn(2, length, 16)


def padded(q, k, v):
    keys = torch.arange(k.shape[2])
    mask = (keys <= keys[:, None]) & (keys >= torch.tensor([0, 9]).view(2, 1, 1, 1))
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


ATTENTIONS = {
    "causal": lambda *x: F.scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True),
    "padded": padded,
    "by hand": lambda q, k, v: (q @ k.mT / 2).softmax(-1) @ v,
}


@pytest.mark.parametrize(("name", "length"), list(zip(ATTENTIONS, (64, 67, 80), strict=True)))
def test_attention_is_one_loop_in_each_pass(name, length, loops, fusion):
    model, x = attention(ATTENTIONS[name], length)
    assert_trains_as_eager(model, [(x,), (x + 1,)])
    assert len(loops) == 2
    assert_infers_as_eager(model, x)


def test_lengths_may_vary(loops, traces):
    model, _ = attention(ATTENTIONS["causal"], 1)
    assert_trains_as_eager(model, [(torch.randn(2, n, 16),) for n in (64, 70, 96, 7, 16, 17)])
    assert (len(traces), len(loops)) == (2, 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_draws_the_masks_of_the_whole(dtype, loops, monkeypatch):
    def trained():
        torch.manual_seed(0)
        model, x = attention(
            lambda *x: F.scaled_dot_product_attention(*x, None, 0.5, enable_gqa=True), 70
        )
        poptorch.trainingModel(model.to(dtype), poptorch.Options().randomSeed(1))(x.to(dtype))
        return model.qkv.weight

    in_blocks = trained()
    monkeypatch.setattr(blocks, "_LEAST_MATRIX", math.inf)
    assert_close(in_blocks, trained())
    assert len(loops) == 2


def test_the_memory_of_attention_is_linear_in_the_length(monkeypatch, tmp_path):
    def largest_value(length):
        monkeypatch.setenv("POPTORCH_DUMP_DIR", str(folder := tmp_path / str(length)))
        model, x = attention(ATTENTIONS["causal"], length)
        poptorch.trainingModel(model).compile(x)
        text = "".join(path.read_text() for path in folder.glob("*.gradient.*in_blocks.txt"))
        return max(math.prod(map(int, x.split(","))) for x in re.findall(r"\w\[([\d, ]+)\]", text))

    monkeypatch.setenv("POPTORCH_FUSION", "never")
    assert largest_value(10240) <= 10 * largest_value(1024) < 10 * 1024**2 * 8


def test_the_passes_of_a_compiled_region_keep_their_own_loops(loops):
    model, batch = language_model(F.cross_entropy), tokens(37)
    compiled = torch.compile(model, backend="poptorch_like")
    ours, theirs = (
        torch.autograd.grad(f(*batch), [*model.parameters()]) for f in (compiled, model)
    )
    assert_close(ours, theirs)
    assert len(loops) == 2
