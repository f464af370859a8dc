"""Optimizers without a rule, with a `step` of their own or with hooks follow an eager loop."""

import copy
import signal
import threading
import types

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim import SGD, Adagrad, Adam, AdamW
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close

import poptorch_like as poptorch
import poptorch_like.functional as cf
from poptorch_like.apex import amp
from poptorch_like.apex.parallel import LARC
from tests.oracle import Loss


@pytest.fixture(autouse=True)
def _unfused(monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", "never")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh())
        self.head = nn.Linear(4, 2)

    def forward(self, x, y):
        return mse_loss(self.head(self.body(x)), y)


class Run:
    """A trainer beside an eager loop. `both` makes a change to the two of them."""

    def __init__(self, make, model=None, options=None, iterations=1, accumulation=1):
        self.model, self.iterations, self.accumulation = model or Net(), iterations, accumulation
        self.reference = copy.deepcopy(self.model)
        self.ours, self.theirs = make(self.model), make(self.reference)
        options = (options or poptorch.Options()).deviceIterations(iterations)
        options.Training.gradientAccumulation(accumulation // options.replication_factor)
        self.trainer = poptorch.trainingModel(self.model, options, self.ours)
        self.before_step = lambda: None

    def both(self, change):
        return change(self.model, self.ours), change(self.reference, self.theirs)

    def batch(self):
        rows = 4 * self.iterations * self.accumulation
        return torch.randn(rows, 3), torch.randn(rows, 2)

    def eager(self, x, y, updates=None):
        micro_batches = zip(x.split(4), y.split(4), strict=True)
        for _ in range(updates or self.iterations):
            self.reference.zero_grad()
            for _ in range(self.accumulation):
                (self.reference(*next(micro_batches)) / self.accumulation).backward()
            self.before_step()
            for optimizer in listed(self.theirs):
                optimizer.step()

    def step(self, count=2, data=None):
        for _ in range(count):
            batch = data or self.batch()
            self.trainer(*batch)
            self.eager(*batch)
            self.check()

    def check(self):
        assert_close(self.model.state_dict(), self.reference.state_dict(), rtol=1e-4, atol=1e-5)
        for pair in zip(listed(self.ours), listed(self.theirs), strict=True):
            states = (optimizer.state_dict()["state"] for optimizer in pair)
            of_weights = ({k: v for k, v in x.items() if type(k) is int} for x in states)
            assert_close(*of_weights, rtol=1e-4, atol=1e-5)
        assert all(weight.grad is None for weight in self.model.parameters())


def listed(optimizers):
    return optimizers if isinstance(optimizers, list) else [optimizers]


def clip(optimizer, *_):
    nn.utils.clip_grad_value_(optimizer.param_groups[0]["params"], 0.01)


class Clipping(SGD):
    def step(self):
        clip(self)
        super().step()


class Rebinding(torch.optim.Optimizer):
    """Written in the old style, with `.data` and a counter that is a Python number."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self):
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            state["count"] = state.get("count", 0) + 1
            earlier, state["grad"] = state.get("grad", 0), weight.grad
            state["weight"] = weight.data
            weight.data = weight.data - 0.1 * (weight.grad + earlier) / state["count"]


class Lion(torch.optim.Optimizer):
    """Steps by the sign of a blend of the gradient and its average."""

    def __init__(self, parameters, lr=0.01, weight_decay=0.1):
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                average = self.state[weight].setdefault("exp_avg", torch.zeros_like(weight))
                weight *= 1 - group["lr"] * group["weight_decay"]
                weight -= group["lr"] * average.lerp(weight.grad, 0.1).sign()
                average.lerp_(weight.grad, 0.01)


class ScheduleFree(torch.optim.Optimizer):
    """Trains between SGD's iterate `z` and its average. `eval` moves the weights to the average."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "count": 0})

    def _move(self, share):
        for weight, state in self.state.items():
            weight.data.lerp_(state["z"], share)

    def train(self):
        self._move(0.1)

    def eval(self):
        self._move(1 - 1 / 0.9)

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["count"] += 1
        for weight in group["params"]:
            z = self.state[weight].setdefault("z", weight.detach().clone())
            weight.lerp_(z, 1 / group["count"])
            weight -= group["lr"] * (1 - 0.9 * (1 - 1 / group["count"])) * weight.grad
            z -= group["lr"] * weight.grad


class OwnAdagrad(Adagrad):
    def step(self):
        super().step()


def adagrad(model):
    return OwnAdagrad(model.parameters(), lr=0.1, initial_accumulator_value=0.1)


def patched(model):
    optimizer = SGD(model.parameters(), lr=0.1, momentum=0.9)
    optimizer.step = types.MethodType(lambda self: (clip(self), SGD.step(self)), optimizer)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    return optimizer


def twice(model):
    with pytest.warns(UserWarning, match="duplicate"):
        return SGD([*model.parameters(), model.head.weight], lr=0.1, momentum=0.5)


def hooked(model):
    optimizer = poptorch.optim.SGD(model.parameters(), 1, max_grad_norm=0.01)
    optimizer.register_step_pre_hook(clip)
    return optimizer


OPTIMIZERS = {
    "OwnAdagrad has its own step()": adagrad,
    "Rebinding has no update rule": lambda m: Rebinding(m.parameters()),
    "Lion has no update rule": lambda m: LARC(Lion(m.parameters())),
    "Clipping has its own step()": lambda m: Clipping(m.parameters(), lr=0.1, momentum=0.9),
    "SGD has its own step()": patched,
    "SGD lists a parameter twice": twice,
    "SGD has step hooks": hooked,
    "OwnAdagrad has its own": lambda m: [SGD(m.head.parameters(), lr=0.1), adagrad(m.body)],
    "two optimizers share a parameter": lambda m: [SGD(m.parameters()), Adam(m.head.parameters())],
    "SGD takes the norm of its own gradients": lambda m: [
        Adam(m.head.parameters()),
        poptorch.optim.SGD(m.body.parameters(), 1, max_grad_norm=0.01),
    ],
}


@pytest.mark.usefixtures("memory")
@pytest.mark.parametrize(("reason", "make"), OPTIMIZERS.items(), ids=list(OPTIMIZERS))
def test_the_optimizers_own_step_runs_once_for_each_update(reason, make, tmp_path):
    run = Run(make, iterations=2, accumulation=3)
    run.step()
    assert f"own step() runs in Python, since {reason}" in run.trainer.summary()
    for write in (run.trainer.save, run.trainer.exportStep):
        with pytest.raises(poptorch.Error) as refusal:
            write(tmp_path / "step")
        assert reason in str(refusal.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("memory")
@pytest.mark.parametrize("cls", [Lion, ScheduleFree])
def test_published_kinds_of_optimizer_train_with_a_scheduler(cls):
    run = Run(lambda model: cls(model.parameters()), accumulation=2)
    schedulers = run.both(lambda _, own: torch.optim.lr_scheduler.StepLR(own, 1, 0.8))
    for _ in range(4):
        run.step(5)
        for scheduler in schedulers:
            scheduler.step()
        if cls is ScheduleFree:
            run.both(lambda _, own: own.eval())
            run.check()
            run.both(lambda _, own: own.train())


def test_a_plain_subclass_a_scheduler_and_amp_leave_the_update_compiled(caplog):
    class Mine(AdamW):
        pass

    run = Run(lambda model: Mine(model.parameters()))
    run.both(lambda _, optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1))
    run.step()
    model = Net()
    model, optimizer = amp.initialize(model, Adam(model.parameters()), opt_level="O0", verbosity=0)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    trainer(*run.batch())
    assert "own step" not in run.trainer.summary() + trainer.summary() + caplog.text


def shrink(optimizer, *_):
    optimizer.param_groups[0]["params"][0].data.mul_(0.5)


def clamp(weight):
    weight.grad.clamp_(-0.02, 0.02)


def step_in_backward(weight):
    weight -= 0.1 * weight.grad
    weight.grad = None


def clip_globally(_, own):
    return register_optimizer_step_pre_hook(lambda each, *_: clip(each) if each is own else None)


HOOKS = {
    "pre": lambda _, optimizer: optimizer.register_step_pre_hook(clip),
    "post": lambda _, optimizer: optimizer.register_step_post_hook(shrink),
    "global": clip_globally,
    "accumulated": lambda m, _: m.head.weight.register_post_accumulate_grad_hook(clamp),
    "in-backward": lambda m, _: m.head.bias.register_post_accumulate_grad_hook(step_in_backward),
}


@pytest.mark.usefixtures("memory")
@pytest.mark.parametrize("register", HOOKS.values(), ids=list(HOOKS))
def test_hooks_come_and_go_at_any_time(register):
    run = Run(lambda model: AdamW(model.parameters(), lr=0.01), iterations=2, accumulation=2)
    run.step(3)
    for _ in range(2):
        first, second = run.both(register)
        with first, second:
            run.step()
        run.step()
        assert not run.trainer._latest.executable.host_steps


def test_a_class_whose_step_is_patched_later(monkeypatch):
    run = Run(lambda model: SGD(model.parameters(), lr=0.1))
    run.step(3)
    plain = SGD.step
    monkeypatch.setattr(SGD, "step", lambda self: (clip(self), plain(self)))
    run.step()


@pytest.mark.parametrize("running", [False, True])
def test_hooks_and_the_step_see_true_gradients_under_loss_scaling(running):
    options = poptorch.Options()
    options.Training.setAutomaticLossScaling(True)
    strategy = poptorch.MeanReductionStrategy["Running" if running else "Post"]
    options.Training.setMeanAccumulationAndReplicationReductionStrategy(strategy)
    run, seen = Run(adagrad, options=options, accumulation=3), ([], [])
    run.both(HOOKS["accumulated"])
    for model, sums in zip((run.model, run.reference), seen, strict=True):
        record = lambda weight, sums=sums: sums.append(weight.grad.sum().item())  # noqa: E731
        model.head.bias.register_post_accumulate_grad_hook(record)
    run.step()
    assert_close(*seen, rtol=1e-4, atol=1e-5)
    x, y = run.batch()
    before = copy.deepcopy(dict(run.model.named_parameters()))
    run.trainer(x, y * torch.inf)
    assert_close(dict(run.model.named_parameters()), before)
    assert run.ours.state[run.model.head.bias]["step"] == 2


def test_clipping_averages_and_anchors_go_around_the_step():
    options = poptorch.Options().anchorTensor("bias", "UpdatedVar___head.bias")
    run = Run(adagrad, options=options)
    cf.apply_gradient_clipping(run.trainer, "norm", 0.1)
    run.before_step = lambda: nn.utils.clip_grad_norm_(run.reference.parameters(), 0.1)
    link = run.trainer._state.optimizer
    link.average_weights(0.75)
    average = run.reference.head.bias.detach().clone()
    for _ in range(2):
        run.step(1)
        average.lerp_(run.reference.head.bias.detach(), 0.25)
    assert_close(link.averages()["head.bias"], average)
    assert_close(run.trainer.getAnchoredTensor("bias"), run.reference.head.bias.detach())


@pytest.mark.usefixtures("memory")
def test_amps_masters_are_stepped():
    def make():
        torch.manual_seed(0)
        model = Net()
        return amp.initialize(model, adagrad(model), opt_level="O2", loss_scale=128.0, verbosity=0)

    (model, ours), (reference, theirs) = make(), make()
    trainer = poptorch.trainingModel(model, optimizer=ours)
    for x, y in zip(torch.randn(3, 4, 3), torch.randn(3, 4, 2), strict=True):
        trainer(x, y)
        theirs.zero_grad()
        with amp.scale_loss(reference(x, y), theirs) as loss:
            loss.backward()
        theirs.step()
    assert_close(*(list(amp.master_params(x)) for x in (ours, theirs)), rtol=0, atol=2e-3)
    assert_close(model.head.weight, list(amp.master_params(ours))[-2].half(), rtol=0, atol=0)


def test_float32_moments_of_half_weights_go_on_in_torchs_step():
    model = Net().bfloat16()
    optimizer, calls = Adam(model.parameters()), []
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    data = torch.randn(4, 3).bfloat16(), torch.randn(4, 2).bfloat16()
    trainer(*data)
    with optimizer.register_step_post_hook(lambda *_: calls.append(1)):
        trainer(*data)
    trainer(*data)
    assert (calls, optimizer.state[model.head.bias]["step"]) == ([1], 3)


@pytest.mark.usefixtures("memory")
@pytest.mark.parametrize("strategy", ["PipelinedExecution", "ShardedExecution", "replicas"])
def test_stages_and_replicas_on_several_devices(strategy):
    model, options = Net(), poptorch.Options().useDevices(["cpu:0", "cpu:1"])
    model.body[1] = nn.LayerNorm(4)
    if strategy == "replicas":
        options.replicationFactor(2)
    else:
        options.setExecutionStrategy(getattr(poptorch, strategy)())
        poptorch.BeginBlock(model.body, ipu_id=0)
        poptorch.BeginBlock(model.head, ipu_id=1)
    run, threads = Run(adagrad, model, options, iterations=2, accumulation=4), set()
    run.ours.register_step_pre_hook(lambda *_: threads.add(threading.current_thread()))
    if strategy != "replicas":
        run.both(HOOKS["accumulated"])
    run.step()
    assert threads == {threading.main_thread()}


def test_a_fault_or_an_interrupt_leaves_a_whole_update():
    class Checked(Net):
        def forward(self, x, y):
            return super().forward(x, y.gather(1, (y > 100).long() * 2))

    run = Run(lambda model: Lion(model.parameters()), Checked(), iterations=2)
    x, y = run.batch()
    y[-1] = 1000
    with pytest.raises(IndexError):
        run.trainer(x, y)
    run.eager(x, y, updates=1)
    run.check()
    x, y = run.batch()
    interrupts = run.ours.register_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    with interrupts, pytest.raises(KeyboardInterrupt):
        run.trainer(x, y)
    run.eager(x, y, updates=1)
    run.check()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    run.step()


def test_errors_of_the_step_are_its_own_and_a_closure_is_refused():
    def fail(*_):
        raise RuntimeError("mine")

    run = Run(adagrad)
    run.ours.register_step_pre_hook(fail)
    with pytest.raises(RuntimeError, match=r"^mine"):
        run.trainer(*run.batch())
    with pytest.raises(poptorch.Error, match=r"LBFGS.step\(\) needs arguments.*closure"):
        run.trainer.setOptimizer(torch.optim.LBFGS(run.model.parameters()))
    with pytest.raises(AssertionError, match="Unsupported optimizer type type"):
        run.trainer.setOptimizer(SGD)


class Choice(nn.Module):
    """The sign of a micro-batch's first number chooses its layer."""

    def __init__(self):
        super().__init__()
        self.shared, self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 2), nn.Linear(3, 2)

    def forward(self, x, y):
        hidden = [self.shared(x)]
        return mse_loss(poptorch.cond(x[0, 0] > 0, self.first, hidden, self.second, hidden)[0], y)


@pytest.mark.usefixtures("memory")
@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("cls", [AdamW, torch.optim.ASGD, Lion])
def test_a_branch_that_is_not_taken_gets_no_update_and_no_state(cls, replicas):
    options = poptorch.Options().useDevices(["cpu:0", "cpu:1"]).replicationFactor(replicas)
    run = Run(lambda m: cls(m.parameters(), 0.01, weight_decay=0.5), Choice(), options, 1, 2)
    for signs in ([1, 1], [1, 1], [1, -1], [-1, -1], [-1, 1], [1, 1]):
        x, y = run.batch()
        x[::4, 0] = torch.tensor(signs)
        run.step(1, (x, y))
    assert ("own step" in run.trainer.summary()) == (cls is Lion)


def test_a_saved_step_keeps_track_of_the_weights_that_have_no_state_yet(tmp_path):
    run = Run(lambda model: AdamW(model.parameters(), 0.01, weight_decay=0.5), Choice())
    x, y = run.batch()
    run.step(1, (x.abs(), y))
    run.trainer.exportStep(tmp_path)
    run.trainer.importState(tmp_path)
    run.check()
    run.step(1, (-x.abs(), y))


def test_a_file_that_is_loaded_under_a_global_hook_runs_it(tmp_path):
    model, calls, data = Loss(nn.Linear(3, 3)), [], torch.randn(2, 4, 3).unbind()
    trainer = poptorch.trainingModel(model, optimizer=Adam(model.parameters()))
    trainer(*data)
    trainer.save(tmp_path / "step")
    with register_optimizer_step_pre_hook(lambda *_: calls.append(1)):
        loaded = poptorch.load(tmp_path / "step")
        loaded(*data)
    trainer(*data)
    assert calls == [1]
    assert_close(loaded.state_dict(), trainer.state_dict())


def test_moments_have_their_weights_strides():
    model = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    model.register_forward_hook(lambda _module, _inputs, y: y.square().mean())
    optimizer = Adam(model.parameters())
    poptorch.trainingModel(model, optimizer=optimizer)(torch.randn(1, 2, 3, 3))
    assert optimizer.state[model.weight]["exp_avg"].stride() == model.weight.stride()
