"""Models as people write them from torch.nn, against eager PyTorch. Each returns its loss last."""

import copy
import itertools
import math

import pytest
import torch
from torch import distributions, nn, randint, randn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.oracle import assert_trains_as_eager

MODELS = {}


class Model(nn.Module):
    def __init__(self, function, parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            is_buffer = torch.is_tensor(part) and not isinstance(part, nn.Parameter)
            (self.register_buffer if is_buffer else self.__setattr__)(name, part)

    def forward(self, *inputs):
        *results, loss = self.function(self, *inputs)
        return *results, poptorch.identity_loss(loss, "none")


def model(make_parts, make_batch):
    """Register `function(parts, *batch)`."""
    return lambda function: MODELS.setdefault(function.__name__, (function, make_parts, make_batch))


def mlp(*sizes, activation=nn.Tanh):
    pairs = ((nn.Linear(*pair), activation()) for pair in itertools.pairwise(sizes))
    return nn.Sequential(*itertools.chain(*pairs))[:-1]


def block(inputs, outputs, **options):
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, **options)
    return nn.Sequential(conv, nn.GroupNorm(2, outputs), nn.SiLU(inplace=True))


@model(
    lambda: {
        "time": mlp(8, 16, 16, activation=nn.Mish),
        "down": block(3, 8, padding_mode="reflect"),
        "middle": block(8, 8, stride=2),
        "attend": nn.MultiheadAttention(8, 2, batch_first=True),
        "up": nn.ConvTranspose2d(8, 8, 3, 2, 1, output_padding=1),
        "out": nn.Conv2d(24, 3, 1),
        "kept": torch.linspace(0.99, 0.9, 20).cumprod(0),
    },
    lambda: (randn(3, 3, 11, 12), randn(3, 3, 11, 12), randint(20, (3,))),
)
def diffusion_unet(m, image, noise, t):
    kept = m.kept.gather(-1, t).reshape(-1, 1, 1, 1)
    angles = t[:, None].float() * torch.exp(-math.log(1e4) * torch.arange(4) / 4)
    scale, shift = m.time(torch.cat([angles.sin(), angles.cos()], -1))[..., None, None].chunk(2, 1)
    skip = m.down(kept.sqrt() * image + (1 - kept).sqrt() * noise) * (1 + scale) + shift
    low = m.middle(skip)
    tokens = low.flatten(2).mT
    low = low + m.attend(tokens, tokens, tokens)[0].mT.reshape_as(low)
    smooth = F.interpolate(low, skip.shape[2:], mode="bilinear")
    guess = m.out(torch.cat([skip, m.up(low)[..., :11, :], smooth], 1))
    return guess, F.smooth_l1_loss(guess, noise)


@model(
    lambda: {"encode": mlp(6, 8, 6), "decode": mlp(3, 8, 6)},
    lambda: (randint(2, (5, 6)).float(), randn(5, 3)),
)
def variational_autoencoder(m, x, noise):
    mean, spread = m.encode(x).chunk(2, -1)
    posterior = distributions.Independent(distributions.Normal(mean, F.softplus(spread)), 1)
    prior = distributions.Independent(distributions.Normal(torch.zeros(3), 1.0), 1)
    fit = distributions.Bernoulli(logits=m.decode(mean + posterior.stddev * noise)).log_prob(x)
    return fit, (distributions.kl_divergence(posterior, prior) - fit.sum(1)).mean()


@model(
    lambda: (
        {"encode": nn.Conv1d(2, 4, 4, 2, 1), "decode": nn.ConvTranspose1d(4, 2, 4, 2, 1)}
        | {"codes": randn(6, 4), "counts": torch.ones(6)}
    ),
    lambda: (randn(3, 2, 12),),
)
def vector_quantiser(m, x):
    z = m.encode(x).transpose(1, 2)
    nearest = torch.cdist(z.flatten(0, 1), m.codes).argmin(1)
    chosen = F.embedding(nearest, m.codes).view_as(z)
    if m.training:
        hits = F.one_hot(nearest, 6).type_as(z)
        m.counts.mul_(0.9).add_(hits.sum(0), alpha=0.1)
        m.codes.data.lerp_(hits.T @ z.detach().flatten(0, 1) / m.counts[:, None], 0.1)
    y = m.decode((z + (chosen - z).detach()).transpose(1, 2))
    return nearest, F.mse_loss(y, x) + F.mse_loss(z, chosen)


@model(
    lambda: {
        "draw": nn.Sequential(
            *(nn.ConvTranspose2d(4, 8, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.PixelShuffle(2))
        ),
        "judge": nn.Sequential(
            parametrizations.spectral_norm(nn.Conv2d(2, 4, 4, 2, 1)),
            *(nn.InstanceNorm2d(4, affine=True), nn.LeakyReLU(0.2, True), nn.AvgPool2d(2)),
            *(nn.Flatten(), parametrizations.weight_norm(nn.Linear(16, 1))),
        ),
    },
    lambda: (randn(4, 2, 8, 8), randn(4, 4, 1, 1), torch.rand(4, 1, 1, 1)),
)
def critic_with_gradient_penalty(m, real, z, share):
    fake = m.draw(z).tanh()
    between = torch.lerp(real, fake.detach(), share).requires_grad_()
    (slope,) = torch.autograd.grad(m.judge(between).sum(), between, create_graph=True)
    penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
    return fake, F.softplus(m.judge(fake)).mean() - m.judge(real).mean() + penalty


@model(
    lambda: {"embed": nn.Linear(4, 6), "score": nn.Linear(12, 1), "update": nn.GRUCell(6, 6)},
    lambda: (randn(9, 4), randint(9, (2, 20)), randint(3, (9,)), randint(6, (3,))),
)
def graph_attention(m, x, edges, graph, labels):
    (source, target), h = edges, m.embed(x)
    scores = F.leaky_relu(m.score(torch.cat([h[source], h[target]], 1))).squeeze(1)
    peaks = scores.new_zeros(9).scatter_reduce(0, target, scores, "amax", include_self=False)
    weights = (scores - peaks[target]).exp()
    weights = weights / torch.zeros(9).scatter_add_(0, target, weights)[target]
    degree = torch.bincount(target, minlength=9).float().pow(-0.5)
    degree[degree == math.inf] = 0
    messages = torch.zeros_like(h).index_add_(0, target, h[source] * weights[:, None])
    h = m.update(messages * degree[:, None], h)
    pooled = h.new_zeros(3, 6).index_reduce(0, graph, h, "mean", include_self=False)
    return pooled, F.cross_entropy(pooled, labels)


@model(
    lambda: (
        {"embed": nn.Embedding(9, 4, padding_idx=0), "score": nn.Bilinear(6, 6, 1)}
        | {"encode": nn.GRU(4, 3, batch_first=True, bidirectional=True)}
        | {"decode": nn.LSTMCell(10, 6), "out": nn.Linear(6, 9)}
    ),
    lambda: (randint(9, (3, 5)), randint(9, (3, 4))),
)
def sequence_to_sequence(m, source, target):
    memory, last = m.encode(m.embed(source))
    h = c = torch.cat(tuple(last), 1)
    scores, word = torch.zeros(3, 4, 9), target[:, 0]
    for t in range(4):
        focus = m.score(memory, h[:, None].expand_as(memory))
        focus = focus.masked_fill(source[..., None] == 0, -1e9).softmax(1)
        h, c = m.decode(torch.cat([m.embed(word), (focus * memory).sum(1)], 1), (h, c))
        scores[:, t] = m.out(h)
        word = scores[:, t].argmax(1) if t % 2 else target[:, t]
    return scores, F.cross_entropy(scores.mT, target, ignore_index=0, label_smoothing=0.1)


@model(
    lambda: {"emit": nn.Linear(4, 3), "moves": nn.Parameter(randn(3, 3))},
    lambda: (randn(5, 2, 4), randint(3, (5, 2)), randint(1, 6, (2,))),
)
def conditional_random_field(m, x, tags, lengths):
    emitted, mask = m.emit(x), torch.arange(5)[:, None] < lengths
    assert mask[0].all()
    total, path = emitted[0], emitted[0, torch.arange(2), tags[0]]
    for t in range(1, 5):
        ahead = torch.logsumexp(total[:, :, None] + m.moves + emitted[t, :, None], 1)
        total = torch.where(mask[t, :, None], ahead, total)
        path += (m.moves[tags[t - 1], tags[t]] + emitted[t, torch.arange(2), tags[t]]) * mask[t]
    return total, (total.logsumexp(1) - path).mean()


@model(lambda: {"net": mlp(4, 8, 24)}, lambda: (randn(5, 4), torch.rand(5, 2), randint(3, (5,))))
def densities(m, x, y, action):
    d, (a, b, c, rest) = distributions, m.net(x).split([3, 6, 6, 9], 1)
    positive, lower = F.softplus(rest) + 0.1, rest[:, :4].view(-1, 2, 2).tril(-1)
    parts = d.Independent(d.Laplace(b.view(-1, 3, 2), c.view(-1, 3, 2).exp()), 1)
    squashed = d.TransformedDistribution(d.Normal(b[:, :2], 1.0), [d.TanhTransform()])
    joint = d.MultivariateNormal(b[:, :2], scale_tril=lower + positive[:, :2].diag_embed())
    terms = [
        d.MixtureSameFamily(d.Categorical(logits=a), parts).log_prob(y),
        d.Categorical(logits=a).log_prob(action) + d.Categorical(logits=a).entropy(),
        squashed.log_prob(y).sum(1) + joint.log_prob(y),
        d.Beta(positive[:, 0], positive[:, 1]).log_prob(y[:, 0]),
        d.Dirichlet(positive[:, :2]).log_prob(y.softmax(1)),
        d.StudentT(positive[:, 2] + 2, b[:, 0], positive[:, 3]).log_prob(y[:, 1]),
        d.NegativeBinomial(positive[:, 4], logits=a[:, 0]).log_prob(action.float()),
        d.kl_divergence(d.Gamma(positive[:, 5], positive[:, 6]), d.Gamma(2.0, 1.0)),
    ]
    return torch.stack(terms), -sum(terms).mean() / 8


def waves():
    return nn.ModuleList(
        parametrizations.weight_norm(nn.Conv1d(4, 8, 3, dilation=2**i, groups=2)) for i in range(3)
    )


@model(lambda: {"layers": waves(), "act": nn.PReLU(4)}, lambda: (randn(2, 4, 21),))
def dilated_causal_convolutions(m, x):
    h, skips = x, 0
    for layer in m.layers:
        gated = F.glu(layer(F.pad(h, (2 * layer.dilation[0], 0))), 1)
        h, skips = h + gated, skips + gated
    y = F.max_pool1d(m.act(skips), 3, 1, 1)
    return y, F.l1_loss(y[..., :-1], x[..., 1:])


@model(
    lambda: {
        "down": nn.Sequential(
            nn.Conv3d(2, 4, 3, padding="same", dilation=(1, 2, 1)), nn.BatchNorm3d(4), nn.ELU()
        ),
        "up": nn.ConvTranspose3d(4, 6, (2, 3, 2), 2, (0, 1, 0), (0, 1, 0), groups=2),
    },
    lambda: (randn(2, 2, 4, 6, 8), randint(6, (2, 4, 6, 8))),
)
def volumes_with_dice_loss(m, x, labels):
    odds = m.up(F.max_pool3d(m.down(x), 2)).softmax(1)
    truth = torch.zeros_like(odds).scatter_(1, labels[:, None], 1)
    overlap = torch.einsum("bcxyz,bcxyz->c", odds, truth)
    return odds, 1 - (2 * overlap / (odds + truth).sum((0, 2, 3, 4))).mean()


@model(
    lambda: {"place": nn.Linear(72, 6), "conv": nn.Conv2d(2, 4, 3, padding=1, bias=False)},
    lambda: (randn(3, 2, 6, 6),),
)
def spatial_transformer(m, x):
    theta = m.place(x.flatten(1)).view(-1, 2, 3) * 0.2 + torch.eye(2, 3)
    moved = F.grid_sample(x, F.affine_grid(theta, x.shape, False), align_corners=False)
    peaks, places = F.max_pool2d(m.conv(moved), 2, return_indices=True)
    patches = F.unfold(F.max_unpool2d(peaks, places, 2), 3, padding=1)
    y = F.fold(patches.softmax(1) * patches, (6, 6), 3, padding=1)
    return y, torch.einsum("bchw,bdhw->bcd", y, y).square().mean() + y.diff(dim=2).abs().mean()


def pruned(layer):
    prune.l1_unstructured(layer, "weight", 0.5)
    layer.weight = layer.weight.detach()  # So that it can be copied.
    return layer


@model(
    lambda: {"student": pruned(nn.Linear(4, 6)), "teacher": nn.Linear(4, 6).requires_grad_(False)},
    lambda: (randn(2, 5, 4),),
)
def contrast_with_a_moving_teacher(m, views):
    with torch.no_grad():
        m.teacher.bias.data = m.teacher.bias.data * 0.9 + m.student.bias.data * 0.1
        keys = m.teacher(views[1])
    z = F.normalize(torch.cat([m.student(views[0]), keys]))
    similar = (z @ z.T / 0.5).fill_diagonal_(-math.inf)
    decorrelation = (torch.corrcoef(z.T) - torch.eye(6)).square().mean()
    return z, F.cross_entropy(similar, torch.arange(10).roll(5)) + decorrelation


@model(
    lambda: {"net": mlp(4, 8, 6), "anchors": torch.rand(7, 2)},
    lambda: (randn(7, 4), torch.rand(3, 4)),
)
def box_matching(m, x, truth):
    raw = m.net(x)
    boxes = raw[:, :4].clone()
    boxes[:, :2] = boxes[:, :2].sigmoid() * m.anchors
    boxes[:, 2:] = boxes[:, :2] + raw[:, 2:4].exp()
    low = torch.max(boxes[:, None, :2], truth[:, :2])
    overlap = (torch.min(boxes[:, None, 2:], truth[:, :2] + truth[:, 2:]) - low).clamp(0).prod(2)
    best, match = (overlap / (raw[:, 2:4].sum(1, True).exp() + truth[:, 2:].prod(1))).max(1)
    errors = F.binary_cross_entropy_with_logits(raw[:, 4], (best > 0.1).float(), reduction="none")
    hardest = errors.sort(descending=True).indices.argsort() < 4
    return match, (errors * hardest).mean() - best.topk(3).values.mean()


@model(lambda: {"field": mlp(2, 8, 8, 2, activation=nn.GELU)}, lambda: (torch.rand(4, 6, 2),))
def physics_and_rendering(m, points):
    points = points.detach().requires_grad_()
    density, colour = m.field(points).unbind(-1)
    (slope,) = torch.autograd.grad(density.sum(), points, create_graph=True)
    (curve,) = torch.autograd.grad(slope[..., 0].sum(), points, create_graph=True)
    opacity = 1 - torch.exp(-F.softplus(density))
    light = torch.cumprod(F.pad(1 - opacity, (1, 0), value=1), -1)[:, :-1]
    pixel = (light * opacity * colour).sum(-1)
    return pixel, (slope[..., 1] - curve[..., 0] - 1).square().mean() + pixel.var()


@model(
    lambda: {"net": nn.Linear(4, 4)},
    lambda: (randn(5, 4),),
)
def quantisation_aware(m, x):
    steps = m.net.weight.detach().abs().amax(1) / 7
    zero = torch.zeros(4, dtype=torch.int32)
    weight = torch.fake_quantize_per_channel_affine(m.net.weight, steps, zero, 0, -8, 7)
    y = F.linear(torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -16, 15), weight, m.net.bias)
    return y, F.mse_loss(y, x)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_trains_and_infers_as_eager(name):
    function, make_parts, make_batch = MODELS[name]
    net = Model(function, make_parts())
    assert_trains_as_eager(net, [make_batch() for _ in range(3)])
    reference, batch = copy.deepcopy(net.eval()), make_batch()
    assert_close(poptorch.inferenceModel(net)(*batch), reference(*batch))
