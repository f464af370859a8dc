import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import cond, for_loop
from tests.oracle import Loss, assert_infers_as_eager, assert_trains_as_eager

YES, NO = torch.tensor([True]), torch.tensor([False])


def plain_sgd(parameters):
    """Without momentum, a gradient of zero and no gradient are the same."""
    return torch.optim.SGD(parameters, lr=0.05)


class Looped(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        def body(a, b):
            return self.layer(a).tanh() + x, b.add_(a)

        return sum(for_loop(3, body, [x, x])) + x


def test_a_loop_feeds_results_back_and_takes_inputs_by_value():
    x = torch.ones(2)

    def run(x):
        return for_loop(4, lambda y: y.mul_(2), [x])

    assert_close([run(x), poptorch.inferenceModel(run)(x)], [[16 * torch.ones(2)]] * 2)
    assert_close(x, torch.ones(2))


def test_a_loop_trains():
    assert_trains_as_eager(Loss(Looped()), [(torch.randn(2, 3), torch.randn(2, 3))] * 2)


def test_branches_nest_and_are_chosen_at_run_time():
    def model(a, b, x):
        def inner(y):
            return cond(b, lambda: (y + 1, x), [], lambda z: (z.mul_(2), z), [y])

        return cond(a, inner, [x], lambda: [-x, torch.tensor([5.0, 6.0])], []), x + 0

    compiled, x = poptorch.inferenceModel(model), torch.randn(2)
    for a, b in ((YES, YES), (YES, NO), (NO, YES)):
        assert_close(compiled(a, b, x), model(a, b, x))


def test_a_constant_condition_compiles_one_branch():
    assert_infers_as_eager(lambda x: cond(NO, torch.nonzero, [x], torch.neg, [x]), torch.ones(2))


class Risky(nn.Module):
    """The first branch gives NaN and bad indices for the batches on which it is not taken."""

    def __init__(self):
        super().__init__()
        self.before, self.table = nn.Linear(3, 3), nn.Embedding(4, 3)
        self.norm, self.scale = nn.BatchNorm1d(3), nn.Parameter(torch.ones(3))
        self.register_buffer("calls", torch.zeros(2))

    def forward(self, choice, x, index):
        hidden = self.before(x)

        def risky(y):
            self.calls[0] += 1
            self.calls = self.calls * 2
            picked = self.table(index) + hidden.gather(1, index[:, None])
            return self.norm(y.sqrt() * self.scale * hidden) + picked

        return cond(choice, risky, [x], lambda: hidden * self.calls[0], [])[0]


@pytest.mark.parametrize("fusion", ["never", "always"])
def test_the_branch_not_taken_leaves_no_mark(fusion, monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", fusion)
    x, y, index = torch.rand(4, 3), torch.randn(4, 3), torch.tensor([0, 2, 1, 1])
    batches = [(YES, x, index, y), (NO, -x, index + 9, y)] * 2
    trainer = assert_trains_as_eager(Loss(Risky()), batches, plain_sgd)
    with pytest.raises(IndexError):
        trainer(YES, x, index + 9, y)
    assert trainer(YES, -x, index, y)[1].isnan()


def test_only_the_chosen_branchs_loss_trains():
    def criterion(y, target):
        losses = nn.functional.mse_loss, nn.functional.l1_loss
        return cond(target.sum() > 0, losses[0], [y, target], losses[1], [y, target])[0]

    x = torch.rand(2, 3)
    assert_trains_as_eager(Loss(nn.Linear(3, 3), criterion), [(x, x), (x, -x)])


def test_a_value_cached_in_a_branch_keeps_its_gradient():
    class Cached(nn.Linear):
        def forward(self, choice, x):
            with nn.utils.parametrize.cached():
                (y,) = cond(choice, lambda: x @ self.weight, [], lambda: x, [])
                return y @ self.weight + self.bias

    model = nn.utils.parametrize.register_parametrization(Cached(3, 3), "weight", nn.Tanh())
    x = torch.randn(2, 3)
    assert_trains_as_eager(Loss(model), [(NO, x, x), (YES, x, x)], plain_sgd)


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (lambda x: for_loop(2, torch.neg, x), ValueError, "Object is not list"),
        (lambda x: for_loop(2, torch.neg, [1]), ValueError, "is not torch.tensor"),
        (lambda x: for_loop(2, torch.sum, [x]), poptorch.Error, "like its inputs"),
        (lambda x: cond(x[0] > 0, torch.neg, x, torch.neg, [x]), ValueError, "must be a list"),
        (lambda x: cond(x > 0, torch.neg, [x], torch.neg, [x]), poptorch.Error, "one element"),
        (lambda x: cond(x[0] > 0, torch.sum, [x], torch.neg, [x]), poptorch.Error, "matching"),
    ],
)
def test_misuse_is_explained(model, error, message):
    with pytest.raises(error, match=message):
        poptorch.inferenceModel(model)(torch.ones(2))


def test_a_differentiable_write_from_a_branch_is_refused():
    class Writes(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return cond(x.sum() > 0, lambda: y.mul_(2), [], lambda: x, [])[0] + y

    with pytest.raises(poptorch.Error, match="writes in place"):
        poptorch.trainingModel(Loss(Writes(2, 2)))(torch.ones(2), torch.ones(2))


def test_training_is_noted_once_and_refused_in_strict_mode(caplog):
    batch = torch.ones(2, 3), torch.ones(2, 3)
    poptorch.trainingModel(Loss(nn.Sequential(Looped(), Looped())))(*batch)
    assert caplog.text.count("only supported in inference") == 1
    with pytest.raises(poptorch.Error, match="only supported in inference"):
        poptorch.trainingModel(Loss(Looped()), poptorch.Options().strictMode())(*batch)


def test_a_very_long_loop_is_announced_before_it_is_unrolled(caplog):
    def stop(x):
        raise KeyError("first turn")

    with pytest.raises(KeyError, match="first turn"):
        poptorch.inferenceModel(lambda x: for_loop(10**6, stop, [x]))(torch.ones(1))
    assert "compiling its 1000000 iterations" in caplog.text


def test_a_long_loop_compiles_its_body_once(caplog):
    layer, x = nn.Linear(3, 3), torch.randn(2, 3)

    def model(x):
        return for_loop(2000, lambda y: layer(y).tanh() / 2 + x, [x])

    runner = poptorch.inferenceModel(model)
    assert_close(runner(x), model(x))
    assert len(list(runner._latest.portable.programs["forward"].all_nodes())) < 20
    assert "unrolled" not in caplog.text


class Effects(nn.Module):
    """Each method loops with a body that does something other than compute its results."""

    def __init__(self, method):
        super().__init__()
        self.method, self.norm = method, nn.BatchNorm1d(3)
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(4))
        self.tied = parametrize.register_parametrization(nn.Linear(3, 3), "weight", nn.Tanh())
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return getattr(self, self.method)(x)

    def counting(self, x):
        i = 0

        def body(y):
            nonlocal i
            i += 1
            return self.layers[0](y) / i

        return for_loop(4, body, [x])[0]

    def iterating(self, x):
        layers = iter(self.layers)
        return for_loop(4, lambda y: next(layers)(y), [x])[0]

    def collecting(self, x):
        seen = []
        for_loop(4, lambda y: seen.append(y) or self.layers[0](y), [x])
        return sum(seen)

    def normalizing(self, x):
        return for_loop(4, lambda y: self.layers[0](self.norm(y)), [x])[0]

    def writing(self, x):
        total = torch.zeros(())
        return for_loop(4, lambda y: self.layers[0](y) * total.add_(1).clone(), [x])[0]

    def assigning(self, x):
        def body(y):
            self.calls = self.calls + 1
            return self.layers[0](y)

        return for_loop(4, body, [x])[0]

    def reading_a_counter(self, x):
        return for_loop(4, lambda y, i: (self.layers[i](y), i + 1), [x, torch.tensor(0)])[0]

    def caching(self, x):
        with parametrize.cached():
            return self.tied(for_loop(4, self.tied, [x])[0])

    def masking(self, x):
        return for_loop(4, lambda y: self.layers[0](y) + y[y > 0].square().sum() / 9, [x])[0]

    def branching(self, x):
        return for_loop(4, lambda y: cond(y.sum() > 0, self.layers[0], [y], self.tied, [y]), [x])[0]


@pytest.mark.parametrize("method", [name for name in vars(Effects) if "ing" in name])
def test_a_body_with_side_effects_acts_in_every_step(method):
    assert_trains_as_eager(Loss(Effects(method)), [(torch.randn(4, 3), torch.randn(4, 3))] * 2)


def test_each_step_draws_its_own_numbers_and_backward_sees_the_same():
    class Dropping(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4000))

        def forward(self, x):
            (y,) = for_loop(4, lambda y: y + nn.functional.dropout(self.weight), [x])
            return y, poptorch.identity_loss(y, "sum")

    model = Dropping()
    y, _ = poptorch.trainingModel(model, optimizer=plain_sgd(model.parameters()))(torch.zeros(4000))
    assert y.unique().tolist() == [0, 2, 4, 6, 8]
    assert_close(model.weight.detach(), 1 - 0.05 * y)


def test_a_bad_index_in_any_step_is_reported():
    table = torch.tensor([1, 0, 3, 9])
    runner = poptorch.inferenceModel(lambda i: for_loop(5, lambda i: table[i], [i])[0])
    assert runner(torch.tensor([0])).item() == 1
    with pytest.raises(IndexError):
        runner(torch.tensor([2]))


def test_a_branch_not_taken_may_divide_by_zero_and_overrun():
    def risky(x, i):
        return x // i + x[i[0] + 9 : i[0] + 11] + poptorch.dynamic_slice(x, 0, i[0] - 1, 2, 1)

    def model(x, i):
        return cond(i.all(), risky, [x, i], torch.add, [x, i])

    assert_infers_as_eager(model, torch.tensor([4, 5]), torch.tensor([0, 1]))


def test_a_loop_may_look_up_a_sparse_embedding():
    class Walking(nn.Embedding):
        def forward(self, i):
            def body(y, i):
                return y.sin() + nn.Embedding.forward(self, i), (i + 3) % 50

            return for_loop(4, body, [torch.zeros(2, 3), i])[0]

    batch = torch.tensor([1, 4]), torch.randn(2, 3)
    assert_trains_as_eager(Loss(Walking(50, 3, sparse=True)), [batch] * 2, plain_sgd)


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.log, self.numbers = [], iter(range(100))

    def logging(self, x):
        self.log.append("start")
        return for_loop(3, lambda y: self.log.append("step") or y + 1, [x])

    def reading_within(self, x):
        return for_loop(3, lambda y: y + next(self.numbers), [x])

    def reading_before(self, x):
        return self.logging(x + next(self.numbers))


@pytest.mark.parametrize("method", ["logging", "reading_within", "reading_before"])
def test_the_trace_that_finds_a_side_effect_leaves_none(method):
    model, twin, x = Streaming(), Streaming(), torch.zeros(1)
    runner = poptorch.inferenceModel(getattr(model, method))
    assert_close(runner(x), getattr(twin, method)(x))
    assert model.log == twin.log
    assert_close(runner(x), getattr(twin, method)(x))


class Branching(nn.Module):
    """Calls `branch(self, x, local)` in the first branch. `local` is a list made by forward."""

    def __init__(self, branch, layer=None):
        super().__init__()
        self.branch, self.layer, self.total = branch, layer, torch.zeros(2)
        self.n, self.last, self.table, self.numbers = 0, None, {}, iter(range(9))
        self.register_buffer("kept", torch.zeros(1))

    def forward(self, choice, x):
        local = []
        return cond(choice, lambda: self.branch(self, x, local), [], torch.neg, [x])[0] + len(local)


def counting(self, *_):
    self.n += 1


def storing(self, x, _):
    self.last = x


def flagging(self, *_):
    self.last = "taken"


def initializing(self, x, _):
    if self.last is None:
        self.last = x.mean()


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (counting, "n"),
        (storing, "last"),
        (flagging, "last"),
        (initializing, "last"),
        (lambda self, x, _: setattr(self, "kept", x), "kept"),
        (lambda self, x, _: self.table.update(loss=x.sum()), "table"),
        (lambda self, *_: self.table.update(taken=True), "table"),
        (lambda self, *_: self.table.update(mask=torch.ones(2)), "table"),
        (lambda self, *_: self.last or setattr(self, "last", "seen"), "last"),
        (lambda self, *_: self.last or setattr(self, "last", torch.ones(2)), "last"),
        (lambda self, *_: next(self.numbers), "numbers"),
        (lambda self, x, local: local.append(1), "local"),
    ],
)
def test_a_branch_that_changes_python_state_is_refused(change, name):
    model = Branching(lambda self, x, local: (change(self, x, local), x)[1])
    with pytest.raises(poptorch.Error, match=rf"branch of cond changes (self\.)?{name}\."):
        poptorch.inferenceModel(model)(NO, torch.ones(2))
    assert (model.n, model.last, model.table, len(model.kept)) == (0, None, {}, 1)


def accumulating(self, x, _):
    self.total += x
    return self.total * (type(x) is torch.Tensor)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("branch", "wrap"),
    [
        (accumulating, lambda layer: layer),
        (lambda self, x, _: self.layer(x), nn.utils.weight_norm),
        (lambda self, x, _: self.layer(x), nn.utils.spectral_norm),
        (lambda self, x, _: self.layer(x), lambda layer: prune.l1_unstructured(layer, "weight", 1)),
    ],
)
def test_a_branch_may_keep_what_changes_no_result(branch, wrap):
    def make():
        torch.manual_seed(0)
        return Branching(branch, wrap(nn.Linear(2, 2)))

    compiled, twin, x = poptorch.inferenceModel(make()), make(), torch.randn(2)
    for choice in (NO, YES, NO, YES):
        assert_close(compiled(choice, x), twin(choice, x))


def test_a_branch_may_use_a_lazy_property():
    def model(choice, x):
        coin = torch.distributions.Bernoulli(x)
        return cond(choice, lambda: coin.logits, [], torch.neg, [x])[0] + coin.logits

    assert_infers_as_eager(model, NO, torch.tensor([0.2, 0.7]))


@pytest.mark.parametrize("step", [0, -1])
def test_a_slice_at_a_tensor_needs_a_positive_step(step):
    with pytest.raises(ValueError, match="greater than zero"):
        poptorch.inferenceModel(lambda x, i: x[i : i + 2 : step])(torch.ones(4), torch.tensor(1))
