"""Structural and nn operators on the inputs that PyTorch's own samples leave out."""

import math
from functools import partial

import pytest
import torch
from torch import tensor
from torch.nn import functional as F

import poptorch_like as poptorch
from tests.sweep.compare import Call, Status, compare

NAN, INF = math.nan, math.inf
ODD = [[2, NAN, INF, 2, -INF, NAN, 0, INF], [1, 1, 3, 3, 0, 0, 3, 1]]
MASK = tensor([[True, False, True], [False, False, True]])
INDEX = tensor([2, 0, 2, 2])


def randn(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).requires_grad_()


def assign(x, key, values):
    y = x * 2
    y[key] = values
    return y


def ctc(logits, *rest, **options):
    return F.ctc_loss(logits.log_softmax(-1), *rest, **options)


def resized(mode, **options):
    return partial(F.interpolate, mode=mode, **options)


def bags(mode, **options):
    ids, offsets = tensor([1, 2, 2, 0, 1, 1, 3]), tensor([0, 3, 3, 4, 6])
    return partial(F.embedding_bag, mode=mode, **options), ids, randn(4, 3), offsets


def attention(q, k, v):
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=True)[0]


TARGETS = tensor([[1, 1, 2], [3, 2, -1], [0, 0, 0], [2, 2, 2]])
LENGTHS = tensor([7, 5, 3, 4]), tensor([3, 2, 0, 3])
CEIL = {"stride": 2, "padding": 1, "ceil_mode": True}
CASES = {
    "empty-slice-write": (lambda x: assign(x, (..., slice(3, 3)), 5), randn(2, 3)),
    "empty-slice-join": (lambda x: torch.cat([x[:, :0], x], 1), randn(2, 3)),
    "empty-slice-sum": (lambda x: x[:, 3:].sum(1), randn(2, 3)),
    "padding-row": (partial(F.embedding, padding_idx=1), tensor([2, 1, 2, 0, 1, 2]), randn(4, 3)),
    "label-smoothing": (
        partial(F.cross_entropy, label_smoothing=0.2),
        *(randn(4, 5), tensor([3, -100, 0, -100])),
    ),
    "ceil-average-overhang": (partial(F.avg_pool2d, kernel_size=3, **CEIL), randn(1, 2, 6, 6)),
    "ceil-average-far-edge": (partial(F.avg_pool2d, kernel_size=2, **CEIL), randn(1, 2, 5, 5)),
    "ceil-max-overhang": (partial(F.max_pool2d, kernel_size=3, **CEIL), randn(1, 2, 6, 6)),
    "ceil-max-far-edge": (partial(F.max_pool2d, kernel_size=2, **CEIL), randn(1, 2, 5, 5)),
    "adaptive-max-nan": (lambda x: F.adaptive_max_pool1d(x, 3, True), tensor(ODD)),
    "adaptive-average-infinite": (lambda x: F.adaptive_avg_pool1d(x, 5), tensor(ODD)),
    "adaptive-average-wide": (lambda x: F.adaptive_avg_pool2d(x, (2, 7)), randn(1, 2, 31, 3)),
    "sort-nan": (torch.sort, tensor(ODD)),
    "sort-nan-descending": (partial(torch.sort, descending=True), tensor(ODD)),
    "sort-nan-float64": (partial(torch.sort, descending=True), tensor(ODD).double()),
    "sort-large-integers": (torch.sort, tensor([2**62 + 1, 2**62, -(2**63), 2**62 - 1])),
    "topk-nan": (lambda x: x.topk(3).values, tensor(ODD)),
    "median-nan": (lambda x: (x.median(1), x.nanmedian(1), x.median()), tensor(ODD)),
    "mode-ties": (torch.mode, tensor(ODD[1])),
    "bucketize-nan": (torch.bucketize, tensor(ODD), tensor([0.0, 2, 2, 3])),
    "scatter-max-nan": (
        lambda x, i, y: x.scatter_reduce(0, i, y, "amax"),
        *(tensor([1, NAN, 0]), INDEX, tensor([1, 5, NAN, 2])),
    ),
    "scatter-mean-floors": (
        lambda x, i, y: x.scatter_reduce(0, i, y, "mean"),
        *(tensor([1, 1, 1]), INDEX, tensor([-1, -4, -5, 2])),
    ),
    "mask-assigns-row": (assign, randn(2, 3, 4), MASK, randn(4)),
    "mask-assigns-each": (assign, randn(2, 3, 4), MASK, randn(3, 4)),
    "mask-assigns-data": (assign, randn(2, 3, 4), MASK, randn(3, 4).detach()),
    "mask-assigns-columns": (
        lambda x, mask, y: assign(x, (slice(None), mask), y),
        *(randn(2, 3), MASK[0], randn(2, 2).detach()),
    ),
    "repeats": (partial(torch.repeat_interleave, output_size=6), randn(4), INDEX),
    "bincount": (partial(torch.bincount, minlength=4), INDEX, randn(4).detach()),
    "strided-copy": (lambda x: torch.as_strided_copy(x.T[1:], (2, 2), (1, 3)), randn(3, 4)),
    "strided-scatter": (
        lambda x, y: x.T[1:].as_strided_scatter(y, (2, 2), (1, 4)),
        *(randn(3, 4).detach(), randn(2, 2).detach()),
    ),
    "reflect-crops": (lambda x: F.pad(x, (3, -2, 2, 1), "reflect"), randn(1, 2, 9, 5)),
    "replicate-crops": (lambda x: F.pad(x, (-1, 4, 0, 2), "replicate"), randn(1, 2, 9, 5)),
    "nearest-factor": (resized("nearest", scale_factor=1.3), randn(1, 2, 70, 41)),
    "nearest-same-size": (resized("nearest", scale_factor=1.2), randn(1, 2, 4)),
    "nearest-nearly-double": (resized("nearest", scale_factor=2.2), randn(1, 2, 4, 3)),
    "nearest-same-height": (resized("nearest", scale_factor=1.2), randn(1, 2, 4, 120)),
    "nearest-same-depth": (resized("nearest", scale_factor=1.2), randn(1, 2, 4, 4, 6)),
    "nearest-exact": (resized("nearest-exact", size=(41, 14)), randn(1, 2, 82, 46)),
    "bilinear-same-size": (resized("bilinear", scale_factor=1.2), randn(1, 2, 4, 9)),
    "bicubic-same-size": (resized("bicubic", scale_factor=1.2), randn(1, 2, 4, 9)),
    "bilinear-antialias": (resized("bilinear", size=(5, 30), antialias=True), randn(1, 2, 37, 9)),
    "bicubic-antialias": (resized("bicubic", size=(5, 30), antialias=True), randn(1, 2, 37, 9)),
    "conv-tbc": (partial(torch.conv_tbc, pad=1), randn(6, 2, 3), randn(3, 3, 4), randn(4)),
    "bag-sum": bags("sum"),
    "bag-mean-padding": bags("mean", padding_idx=1),
    "bag-max-padding": bags("max", padding_idx=1),
    "ctc-impossible": (partial(ctc, reduction="none"), randn(7, 4, 4), TARGETS, *LENGTHS),
    "ctc-zero-infinity": (partial(ctc, zero_infinity=True), randn(7, 4, 4), TARGETS, *LENGTHS),
    "ctc-joined-lists": (ctc, randn(7, 2, 4), tensor([1, 1, 2, 3, 2]), [7, 5], [3, 2]),
    "ctc-joined-tensors": (ctc, randn(7, 2, 4), tensor([1, 1, 2, 3, 2]), *(x[:2] for x in LENGTHS)),
    "ctc-one-sample": (ctc, randn(7, 4), TARGETS[0], tensor(6), tensor(3)),
    "fused-attention": (attention, randn(1, 2, 3, 4), randn(1, 2, 5, 4), randn(1, 2, 5, 4)),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_matches_eager(case):
    function, *args = case
    outcome = compare(function, args, backward=True)
    assert outcome.status == Status.PASS, outcome.detail


@pytest.mark.parametrize(
    "pick",
    [
        partial(torch.topk, k=40),
        partial(torch.kthvalue, k=40, keepdim=True),
        partial(torch.mode, keepdim=True),
        torch.sort,
    ],
    ids=["topk", "kthvalue", "mode", "sort"],
)
def test_tied_indices_are_distinct_and_hold_the_values(pick):
    """torch leaves open which of several equal entries it names."""
    x = torch.randint(4, (3, 100))
    values, positions = poptorch.inferenceModel(Call(pick, [x], {}, backward=False))(x)
    assert values.equal(pick(x).values)
    assert values.equal(x.gather(1, positions))
    assert positions.sort().values.diff().all()


X = torch.ones(3)
BAD_DATA = {
    "take": (X.take, tensor([2]), tensor([-4]), "out of range"),
    "index-add": (lambda i: X.index_add(0, i, X[:1]), tensor([2]), tensor([-1]), "out of range"),
    "masked-scatter": (
        lambda m: X.masked_scatter(m, X[:2]),
        MASK[0],
        MASK[0] | True,
        "more positions",
    ),
    "mask-count": (lambda m: assign(X, m, X[:2]), MASK[0], MASK[1], "as many positions"),
    "bincount": (partial(torch.bincount, minlength=3), INDEX, INDEX - 3, "out of range"),
    "repeats": (partial(torch.repeat_interleave, output_size=6), INDEX, INDEX + 1, "add up to 6"),
    "probability": (lambda p: F.binary_cross_entropy(p, X), X / 2, X * 2, "between 0 and 1"),
    "variance": (lambda var: F.gaussian_nll_loss(X, X, var), X, -X, "negative"),
    "ctc-length": (
        lambda n: ctc(torch.ones(7, 4), TARGETS[0], n, tensor(3)),
        *(tensor(7), tensor(8), "input lengths"),
    ),
}


@pytest.mark.parametrize(
    ("function", "good", "bad", "message"), BAD_DATA.values(), ids=list(BAD_DATA)
)
def test_data_is_checked_on_every_run(function, good, bad, message):
    compiled = poptorch.inferenceModel(Call(function, [good], {}, backward=False))
    torch.testing.assert_close(compiled(good)[0], function(good))
    with pytest.raises(poptorch.Error, match=message):
        compiled(bad)
