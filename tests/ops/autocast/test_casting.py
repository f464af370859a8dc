import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch_like as poptorch
from poptorch_like.autocasting import Policy, o1_policy
from tests.oracle import Loss, assert_trains_as_eager, eager_step, sgd

HALF, BFLOAT, FLOAT = torch.float16, torch.bfloat16, torch.float32
CLOSE = {HALF: {"rtol": 5e-3, "atol": 2e-3}, BFLOAT: {"rtol": 4e-2, "atol": 2e-2}}
Mixing = poptorch.HalfFloatCastingBehavior


class Runs(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def dtypes(model, *inputs, **precision):
    options = poptorch.Options()
    for name, value in precision.items():
        getattr(options.Precision, name)(value)
    return [y.dtype for y in poptorch.inferenceModel(model, options)(*inputs)]


def cnn():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(36, 3)
    return Loss(nn.Sequential(*layers))


def batches(dtype, count=3):
    return [(torch.randn(8, 2, 5, 5).to(dtype), torch.randn(8, 3).to(dtype)) for _ in range(count)]


def test_each_result_rounds_underflows_and_overflows(fusion):
    def chain(x):
        return (x * 1e-4) * 1e4, (x * 300) / 300, (x + 2048) - 2048, (x[None] @ x[:, None]) / 8

    x = torch.tensor([1e-4, 0.3, 1.0, 300.0], dtype=HALF)
    expected = chain(x)
    assert expected[0][0] == 0 and expected[1][3].isinf() and expected[3].isinf()
    assert_close(poptorch.inferenceModel(chain)(x), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [HALF, BFLOAT])
def test_a_half_model_trains_as_eager(dtype, fusion):
    assert_trains_as_eager(cnn().to(dtype), batches(dtype), **CLOSE[dtype])


def test_float_weights_with_half_inputs_compute_in_half_and_update_in_float():
    model = cnn()
    reference = copy.deepcopy(model)
    trainer = poptorch.trainingModel(model, optimizer=sgd(model.parameters()))
    optimizer = sgd(reference.parameters())
    for x, y in batches(HALF):
        assert trainer(x, y)[0].dtype == HALF
        eager_step(reference, optimizer, x.float(), y.float())
    assert_close(model.state_dict(), reference.state_dict(), **CLOSE[HALF])


@pytest.mark.parametrize(
    ("mixing", "expected"),
    [
        (Mixing.Default, [HALF, FLOAT, HALF, HALF, FLOAT, FLOAT, HALF, HALF]),
        (Mixing.FloatDowncastToHalf, [HALF, FLOAT, HALF, HALF, HALF, HALF, HALF, HALF]),
        (Mixing.HalfUpcastToFloat, [HALF, FLOAT, FLOAT, FLOAT, FLOAT, FLOAT, FLOAT, HALF]),
    ],
)
def test_where_half_meets_float(mixing, expected):
    def mixes(self, h, f):
        layers = self.wide(h), self.narrow(f), h + self.wide.bias, h @ self.wide.weight.T
        return *layers, h + f, h @ f, self.norm(h), self.lstm(h)[0]

    parts = {"wide": nn.Linear(4, 4), "narrow": nn.Linear(4, 4).half(), "norm": nn.LayerNorm(4)}
    model = Runs(mixes, lstm=nn.LSTM(4, 4), **parts)
    inputs = torch.randn(4, 4).half(), torch.randn(4, 4)
    assert dtypes(model, *inputs, halfFloatCasting=mixing) == expected


@pytest.mark.parametrize("always_float", [True, False])
def test_running_statistics(always_float):
    model = Loss(nn.BatchNorm1d(64))
    options = poptorch.Options()
    options.Precision.runningStatisticsAlwaysFloat(always_float)
    x = torch.randn(8, 64).half()
    poptorch.trainingModel(model, options)(x, x)
    mean = x.float().mean(0)
    expected = 0.1 * mean if always_float else (0.1 * mean.half()).float()
    assert_close(model.net.running_mean, expected, rtol=1e-6, atol=1e-8)


def test_half_statistics_follow_a_float_input():
    model, x = Loss(nn.BatchNorm1d(4).half()), torch.randn(8, 4)
    poptorch.trainingModel(model)(x, x)
    assert_close(model.net.running_mean, (0.1 * x.mean(0)).half())


def test_regions_nest_and_act_only_when_compiled():
    @poptorch.autocast()
    def decorated(x):
        return torch.bmm(x[None], x[None])

    def regions(x):
        with poptorch.autocast():
            first = x @ x
            with poptorch.autocast(enabled=False):
                exempt = x @ x
            again, unlisted, promoted = x.mm(x), x.exp(), torch.cat([first, x])
        return first, exempt, again, unlisted, promoted, x @ x, decorated(x)

    x = torch.randn(3, 3)
    assert dtypes(regions, x) == [HALF, FLOAT, HALF, FLOAT, FLOAT, FLOAT, HALF]
    assert dtypes(regions, x, autocastEnabled=False) == [FLOAT] * 7
    assert [y.dtype for y in regions(x)] == [FLOAT] * 7


def test_a_childs_own_setting_wins():
    model = Runs(lambda m, x: (m.body(x), m.head(x)), body=nn.Linear(3, 3), head=nn.Linear(3, 3))
    assert model.autocast() is None
    model.head.autocast(False)
    assert dtypes(model, torch.randn(2, 3)) == [HALF, FLOAT]
    assert model.body.weight.dtype == FLOAT


def test_a_policy_replaces_the_default():
    def ops(self, h, f):
        total = f.clone()
        total *= h
        return f * f, h.exp(), h + f, h - f, f @ f, self.tanh(f), total

    model = Runs(ops, tanh=nn.Tanh())
    model.autocast()
    policy = Policy([torch.mul, nn.Tanh], [torch.exp], [torch.add], [torch.sub], dtype=BFLOAT)
    inputs = torch.randn(3, 3).bfloat16(), torch.randn(3, 3)
    for same in (policy, pickle.loads(pickle.dumps(policy))):
        found = dtypes(model, *inputs, autocastPolicy=same)
        assert found == [BFLOAT, FLOAT, FLOAT, BFLOAT, FLOAT, BFLOAT, FLOAT]


def test_one_policy_gives_one_dtype_eager_and_compiled():
    @poptorch.autocast(policy=o1_policy())
    def ops(self, x):
        h = self.linear(x)
        attended, weights = self.attention(x, x, x)
        others = h.softmax(-1), h**2, h.sum(), h.mean(), h + self.linear.bias, h.maximum(x)
        return h, attended, weights, self.gru(h)[0], *others

    layers = {"attention": nn.MultiheadAttention(4, 2), "gru": nn.GRU(4, 4)}
    model, x = Runs(ops, linear=nn.Linear(4, 4), **layers), torch.randn(3, 4)
    eager = model(x)
    assert [y.dtype for y in eager] == [HALF, HALF, FLOAT, HALF, *[FLOAT] * 3, HALF, FLOAT, FLOAT]
    assert_close(poptorch.inferenceModel(model)(x), eager, **CLOSE[HALF])


def test_a_write_takes_the_dtype_of_its_destination():
    def writes(f, h):
        rows, copies = torch.tensor([1, 0]), [f.clone() for _ in range(4)]
        copies[0][rows] = h
        copies[1].index_add_(0, rows, h)
        copies[2].scatter_add_(0, rows.expand(2, 2), h)
        copies[3].lerp_(h, 0.5)
        return copies

    f, h = torch.randn(2, 2), torch.randn(2, 2).half()
    expected = writes(f, h.float())
    assert_close(poptorch.autocast(policy=o1_policy())(writes)(f, h), expected)
    assert_close(poptorch.inferenceModel(writes)(f, h), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_in_its_region(reentrant):
    def train(call):
        def forward(self, x):
            with poptorch.autocast():
                return call(self.block, self.first(x).float()).float()

        torch.manual_seed(0)
        block = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), Runs(lambda _, x: x.float().sin()))
        block[2].autocast(False)
        model = Loss(Runs(forward, first=nn.Linear(4, 4), block=block))
        poptorch.trainingModel(model)(torch.randn(5, 4), torch.randn(5, 4))
        return model.state_dict()

    recomputed = train(lambda block, x: checkpoint(block, x, use_reentrant=reentrant))
    assert_close(recomputed, train(lambda block, x: block(x)), rtol=0, atol=0)


def test_torch_autocast_inside_forward():
    def forward(self, x):
        with torch.autocast("cpu", BFLOAT):
            y = self.net(x) + self.net[-1].bias
        return y

    assert_trains_as_eager(Loss(Runs(forward, net=cnn().net)), batches(FLOAT), **CLOSE[BFLOAT])


def test_summary_shows_the_precisions():
    model = Runs(lambda m, x: m.head(m.body(x).float()), body=nn.Conv2d(2, 4, 3))
    model.head = nn.Linear(3, 3)
    model.body.autocast()
    executor = poptorch.inferenceModel(model)
    executor(torch.randn(1, 2, 5, 5))
    rows = dict(line.strip().partition(": ")[::2] for line in executor.summary().splitlines())
    assert "Conv" in rows["float16"] and "MatMul" not in rows["float16"]
    assert "MatMul" in rows["float32"] and "Conv" not in rows["float32"]


def test_floating_point_exceptions_point_at_the_operation():
    def forward(x, y):
        masked = x.masked_fill(x > 5, -torch.inf).softmax(0)
        return masked, functional.relu(x / y), (x - 1).sqrt()

    options = poptorch.Options()
    options.Precision.enableFloatingPointExceptions(True)
    executor = poptorch.inferenceModel(forward, options)
    x = torch.tensor([1.0, 9.0], dtype=HALF)
    assert_close(executor(x, x), forward(x, x))
    for bad, op in (((x, x * 0), "div"), ((x, x * 1e-6), "div"), ((x - 1, x), "sqrt")):
        with pytest.raises(poptorch.Error, match=f"(?s){op} yields NaN.*test_casting.py"):
            executor(*bad)


@pytest.mark.parametrize(
    ("misuse", "fix"),
    [
        (lambda: Policy(fp16=[print]), "List torch functions"),
        (lambda: Policy(fp16=[nn.ReLU()]), "module classes"),
        (lambda: Policy(fp16=torch.mm), r"write fp16=\["),
        (lambda: Policy([torch.mm], [torch.mm]), "keep it in one"),
        (lambda: Policy(dtype=torch.int8), "use torch.float16 or bfloat16"),
        (lambda: poptorch.autocast(len), "needs parentheses"),
        (lambda: poptorch.Options().Precision.autocastPolicy([torch.mm]), "Policy"),
        (lambda: poptorch.Options().Precision.halfFloatCasting(0), "HalfFloatCastingBehavior"),
        (lambda: poptorch.Options().Precision.setPartialsType(torch.int32), "torch.half"),
    ],
)
def test_misuse_names_the_fix(misuse, fix):
    with pytest.raises(ValueError, match=fix):
        misuse()
