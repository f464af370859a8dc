"""Which loss is trained on, and which parameters and buffers move."""

import copy
import types

import pytest
import torch
from torch import nn
from torch.nn.functional import l1_loss, mse_loss
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import (
    identity_loss,
)
from tests.models import Custom, batch, batches, normed
from tests.oracle import Loss, assert_trains_as_eager, eager_step, sgd


def assert_trains_on(returned, loss, options=None):
    """A model that returns `returned(scores, target)` moves as eager does on `loss`."""
    model, (x, target) = Custom(lambda self, x, t: returned(self.fc(x), t)), batch()
    reference = copy.deepcopy(model)
    result = poptorch.trainingModel(model, options, sgd(model.parameters()))(x, target)
    expected = reference(x, target)
    loss(reference.fc(x), target).backward()
    sgd(reference.parameters()).step()
    assert_close(model.state_dict(), reference.state_dict())
    assert_close(*(vars(r) if type(r) is types.SimpleNamespace else r for r in (result, expected)))


def both(y, t):
    return mse_loss(y, t) + 2 * l1_loss(y, t)


MARKS = {
    "not-returned": (lambda y, t: (mse_loss(y, t), y)[1], mse_loss),
    "not-last": (lambda y, t: (torch.nn.L1Loss()(y, t), y.sum().detach()), l1_loss),
    "combined": (lambda y, t: identity_loss(both(y, t), "none"), both),
    "mean": (lambda y, t: identity_loss((y - t) ** 2, "mean"), mse_loss),
    "unreduced": (
        lambda y, t: mse_loss(y, t, reduction="none"),
        lambda y, t: mse_loss(y, t, reduction="sum"),
    ),
    "named-key": (lambda y, t: {"loss": both(y, t), "scores": y}, both),
    "named-attribute": (lambda y, t: types.SimpleNamespace(loss=both(y, t)), both),
    "detached": (
        lambda y, t: mse_loss(y * y.detach(), t),
        lambda y, t: mse_loss(y * y.detach(), t),
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("returned", "loss"), MARKS.values(), ids=list(MARKS))
def test_the_marked_loss_is_trained_on(returned, loss):
    assert_trains_on(returned, loss)


def squares(y, t):
    return ((y - t) ** 2).mean()


def masked(y, t):
    return mse_loss(y, t, reduction="none") * (t > 0)


def masked_mean(y, t):
    return masked(y, t).mean()


def penalized(y, t):
    return mse_loss(y, t) + y.abs().mean()


def in_place(y, t):
    loss = mse_loss(y, t)
    loss += y.abs().mean()
    return loss


def with_perplexity(loss):
    return loss.exp(), loss


def total_and_parts(y, t):
    first, second = mse_loss(y, t), l1_loss(y, t)
    total = first + 2 * second
    return first, total.exp(), total, second, first.sqrt()


def total_and_report(y, t):
    part = mse_loss(y, t)
    return part.exp(), part + y.abs().mean()


def total_and_weighted_part(y, t):
    fit, penalty = mse_loss(y, t), y.abs().mean()
    return 0.1 * penalty, fit, fit + 0.1 * penalty


def sum_and_difference(y, t):
    fit, penalty = squares(y, t), y.abs().mean()
    return fit + penalty, y, fit - penalty


def rows_and_mean(y, t):
    rows = mse_loss(y, t, reduction="none")
    return rows, rows.sum(1), rows.mean()


def one_score(y, t):
    score = y.mean().reshape(1)
    return score, score.sigmoid(), mse_loss(score, t[0, :1])


def one_score_by_hand(y, t):
    score = y.mean()
    return score, (score - t[0, 0]) ** 2


def chosen(y, t):
    bodies = (lambda y, t: 3 * mse_loss(y, t)), l1_loss
    return poptorch.cond(t.abs().sum() > 0, bodies[0], [y, t], bodies[1], [y, t])[0] / 3


def two_marks(y, t):
    return identity_loss(mse_loss(y, t), "none") + 2 * identity_loss((y - t).abs(), "mean")


RETURNED = {
    "by-hand": (squares, squares),
    "one-element": (lambda y, t: (y, squares(y, t).reshape(1)), squares),
    "scaled": (lambda y, t: -0.1 * mse_loss(y, t),) * 2,
    "penalty": (penalized, penalized),
    "in-place": (in_place, penalized),
    "masked": (masked_mean, masked_mean),
    "masked-unreduced": (masked, lambda y, t: masked(y, t).sum()),
    "weighted-sum": (both, both),
    "total-and-parts": (total_and_parts, both),
    "total-and-report": (total_and_report, penalized),
    "total-and-weighted-part": (
        total_and_weighted_part,
        lambda y, t: total_and_weighted_part(y, t)[-1],
    ),
    "rows-and-mean": (rows_and_mean, mse_loss),
    "perplexity": (lambda y, t: with_perplexity(mse_loss(y, t)), mse_loss),
    "perplexity-by-hand": (lambda y, t: with_perplexity(squares(y, t)), squares),
    "perplexity-of-masked": (lambda y, t: with_perplexity(masked_mean(y, t)), masked_mean),
    "detached-metric": (lambda y, t: (squares(y, t), l1_loss(y, t).detach()), squares),
    "no-grad-metric": (lambda y, t: (torch.no_grad()(l1_loss)(y, t), mse_loss(y, t)), mse_loss),
    "detached-weight": (lambda y, t: mse_loss(y, t) / l1_loss(y, t).detach(),) * 2,
    "only-detached": (lambda y, t: (y, mse_loss(y, t).detach()), mse_loss),
    "one-score": (one_score, lambda y, t: (y.mean() - t[0, 0]) ** 2),
    "one-score-by-hand": (one_score_by_hand, lambda y, t: (y.mean() - t[0, 0]) ** 2),
    "cond": (chosen, mse_loss),
    "mark-and-loss": (
        lambda y, t: (l1_loss(y, t), identity_loss(squares(y, t), "sum")),
        squares,
    ),
    "two-marks": (two_marks, both),
    "field-beside-losses": (lambda y, t: {"aux": l1_loss(y, t), "loss": squares(y, t)}, squares),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("returned", "loss"), RETURNED.values(), ids=list(RETURNED))
def test_the_returned_loss_is_trained_on(returned, loss, monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", "never")
    assert_trains_on(returned, loss)


AMBIGUOUS = {
    "torch-losses": lambda y, t: (mse_loss(y, t), y, l1_loss(y, t)),
    "by-hand": lambda y, t: (squares(y, t), y, y.abs().mean()),
    "one-of-each": lambda y, t: (squares(y, t), y, l1_loss(y, t)),
    "loss-and-sum": lambda y, t: (mse_loss(y, t), y, y.sum()),
    "same-terms": sum_and_difference,
}


@pytest.mark.parametrize("returned", AMBIGUOUS.values(), ids=list(AMBIGUOUS))
def test_independent_losses_are_named_and_refused_in_training_only(returned):
    model, data = Custom(lambda self, x, t: returned(self.fc(x), t)), batch()
    text = r"(?s)Multiple independent losses.*output 0.*test_loss.py.*output 2.*identity_loss"
    with pytest.raises(poptorch.Error, match=text):
        poptorch.trainingModel(model)(*data)
    assert_close(poptorch.inferenceModel(model)(*data), model(*data))


def test_a_total_that_is_only_returned_detached_is_refused():
    with pytest.raises(poptorch.Error, match=r"(?s)only a detached value.*test_loss.py.*detach"):
        assert_trains_on(lambda y, t: penalized(y, t).detach(), penalized)


def test_arithmetic_after_identity_loss_changes_only_the_result_and_warns():
    with pytest.warns(UserWarning, match="bare loss"):
        assert_trains_on(lambda y, t: identity_loss((y - t) ** 2, "mean") * 0.1, mse_loss)


def test_strict_mode_keeps_poptorchs_rule():
    strict = poptorch.Options().strictMode()
    with pytest.warns(UserWarning, match="bare loss"):
        assert_trains_on(penalized, mse_loss, strict)
    for returned, text in ((both, "Multiple independent"), (squares, "Couldn't find a loss")):
        with pytest.raises(poptorch.Error, match=text):
            assert_trains_on(returned, returned, strict)


def test_a_group_added_later_trains_and_the_others_keep_their_state():
    model = normed()
    reference = copy.deepcopy(model)
    ours, theirs = (torch.optim.AdamW(m.net[3].parameters()) for m in (model, reference))
    trainer = poptorch.trainingModel(model, optimizer=ours)
    for step, data in enumerate(batches(4)):
        if step == 2:
            ours.add_param_group({"params": model.net[0].weight, "lr": 0.1})
            theirs.add_param_group({"params": reference.net[0].weight, "lr": 0.1})
        assert_close(trainer(*data), eager_step(reference, theirs, *data))
    assert_close(model.state_dict(), reference.state_dict())


def starts_from_none(self, x):
    self.total = x.mean(0) if self.total is None else (self.total + x.mean(0)) / 2
    return self.total


def grows(self, x):
    self.total = x if self.total is None else torch.cat([self.total, x])
    return self.total.mean(0)


def caches_a_longer_table(self, x):
    self.calls += 1
    if self.total is None or len(self.total) < self.calls:
        self.register_buffer("total", torch.arange(2.0 * self.calls).cos())
    return self.total[self.calls - 1]


def forgets(self, x):
    before, self.total = self.total, x.mean(0) if self.total is None else None
    return 0 if before is None else before


def freezes_once(self, x):
    self.calls += 1
    if self.calls in (2, 4):
        self.fc.weight.requires_grad_(self.calls == 4)
    return 0


@pytest.mark.parametrize(
    "change", [starts_from_none, grows, caches_a_longer_table, forgets, freezes_once]
)
def test_forward_may_replace_a_buffer_and_freeze_a_weight(change, memory):
    model = Custom(lambda self, x, t: mse_loss(self.fc(x + change(self, x)), t))
    model.total, model.calls = None, 0
    assert_trains_as_eager(model, batches(5))


def test_micro_batches_refuse_what_would_change_the_weights_within_a_call():
    options = poptorch.Options().deviceIterations(2)
    for change, text in ((grows, "total is reassigned"), (freezes_once, "requires_grad on fc.w")):
        model = Custom(lambda self, x, t, change=change: mse_loss(self.fc(x + change(self, x)), t))
        model.total, model.calls = None, 2
        model.fc.weight.requires_grad_(False)
        with pytest.raises(poptorch.Error, match=text):
            poptorch.trainingModel(model, options)(*batch())
        assert (model.total, model.calls, model.fc.weight.requires_grad) == (None, 2, False)


def test_a_rebound_buffer_is_an_update():
    def body(self, x, t):
        self.total = self.total + x.mean()
        return mse_loss(self.fc(x) + self.total, t)

    assert_trains_as_eager(Custom(body), batches(3))


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (lambda self, x: setattr(self.fc, "bias", nn.Parameter(x)), "fc.bias is reassigned"),
        (lambda self, x: delattr(self.fc, "bias"), "fc.bias is removed"),
    ],
)
def test_other_rebinding_is_refused_and_undone(body, text):
    model = Custom(body)
    before = model.state_dict()
    with pytest.raises(poptorch.Error, match=rf"(?s){text}.*copy_"):
        poptorch.inferenceModel(model)(torch.ones(2))
    assert_close(model.state_dict(), before)


def test_a_plain_tensor_attribute_keeps_what_forward_writes():
    model = Custom(lambda self, x: x + self.plain.add_(1))
    model.plain = torch.zeros(1)
    scorer = poptorch.inferenceModel(model)
    assert (scorer(torch.zeros(1)), scorer(torch.zeros(1))) == (1, 2)
    assert model.plain == 2


def test_hooks_and_a_custom_backward_are_compiled_in():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, grad: -2 * grad)

    model = Custom(lambda self, x, t: mse_loss(Reverse.apply(self.fc(x)), t))
    model.fc.register_forward_hook(lambda _module, _inputs, output: output.tanh())
    assert_trains_as_eager(model, batches(2))


def test_identity_loss_outranks_a_value_named_loss():
    def body(self, x, t):
        y = self.fc(x)
        return {"loss": y.sum(), "marked": poptorch.identity_loss((y - t).abs(), "mean")}

    model, (x, t) = Custom(body), batch()
    reference = copy.deepcopy(model)
    poptorch.trainingModel(model)(x, t)
    l1_loss(reference.fc(x), t).backward()
    torch.optim.SGD(reference.parameters(), lr=0.01).step()
    assert_close(model.state_dict(), reference.state_dict())


def test_no_grad_stops_the_gradient():
    def body(self, x, t):
        with torch.no_grad():
            gate = self.fc(x)
        return mse_loss(self.fc(x) * gate, t)

    assert_trains_as_eager(Custom(body), batches(2))


SIGNS, LABELS = torch.tensor([1.0, -1, 1]), torch.tensor([2, 0, 1])
ELEMENTWISE = (
    "L1Loss MSELoss SmoothL1Loss HuberLoss PoissonNLLLoss BCELoss BCEWithLogitsLoss SoftMarginLoss "
    "MultiLabelSoftMarginLoss"
)
LOSSES = {
    **{name: getattr(nn, name)() for name in ELEMENTWISE.split()},
    "KLDivLoss": nn.KLDivLoss(reduction="batchmean"),
    "CrossEntropyLoss": lambda y, t: nn.CrossEntropyLoss(t[0])(y, LABELS),
    "NLLLoss": lambda y, t: nn.NLLLoss(t[0], ignore_index=1)(y[None], LABELS[None]),
    "MultiMarginLoss": lambda y, t: nn.MultiMarginLoss()(y, LABELS),
    "MultiLabelMarginLoss": lambda y, t: nn.MultiLabelMarginLoss()(y[0], LABELS - 1),
    "GaussianNLLLoss": lambda y, t: nn.GaussianNLLLoss()(y, t, t + 1),
    "HingeEmbeddingLoss": lambda y, t: nn.HingeEmbeddingLoss()(y, SIGNS),
    "CosineEmbeddingLoss": lambda y, t: nn.CosineEmbeddingLoss()(y, t, SIGNS),
    "MarginRankingLoss": lambda y, t: nn.MarginRankingLoss(1)(y[0], t[0], SIGNS),
    "TripletMarginLoss": lambda y, t: nn.TripletMarginLoss()(y, t, t.T),
    "CTCLoss": lambda y, t: nn.CTCLoss()(y[:, None].log_softmax(2), LABELS[None, :1], [3], [1]),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=list(LOSSES))
def test_every_torch_loss_is_a_mark(loss, monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", "never")
    model = Loss(nn.Sequential(nn.Linear(3, 3), nn.Sigmoid()), loss)
    assert_trains_as_eager(model, [torch.rand(2, 3, 3)])
