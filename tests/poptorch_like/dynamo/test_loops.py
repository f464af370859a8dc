"""Whole training loops follow eager when the one line that compiles the model is added."""

import copy
import functools

import pytest
import torch
from torch import distributed, nn
from torch.nn import functional
from torch.testing import assert_close

from tests.poptorch_like.dynamo.compiling import Wrapped, compiled, products, torch_operators


def classifier():
    return nn.Sequential(nn.Linear(6, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 3))


def batches(count=4, rows=8):
    generator = torch.Generator().manual_seed(1)
    points = torch.randn(count, rows, 6, generator=generator)
    return [(x, x[:, :3].argmax(1)) for x in points]


def assert_follows_eager(train, *models, **tolerances):
    """`train(wrap, *models)` returns what it has seen. On a second run, torch has no product."""
    copies = copy.deepcopy(models)
    seen, expected = train(compiled, *models), train(lambda model: model, *copies)
    assert_close(seen, expected, **tolerances)
    assert_close([x.state_dict() for x in models], [x.state_dict() for x in copies], **tolerances)
    with torch_operators() as operators:
        train(compiled, *models)
    assert not products(operators)


def test_a_plain_loop_with_clipping_accumulation_and_evaluation():
    def train(wrap, net):
        model, optimizer, seen = wrap(net), torch.optim.RMSprop(net.parameters(), eps=1e-3), []
        for i, (x, labels) in enumerate(batches(6)):
            functional.cross_entropy(model(x), labels).backward()
            if i % 2:
                seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
                optimizer.step()
                optimizer.zero_grad(set_to_none=i == 1)
        optimizer.zero_grad()
        with torch.no_grad():
            return seen, model(x)

    assert_follows_eager(train, classifier())


def test_a_gan():
    def train(wrap, *nets):
        generator, critic = map(wrap, nets)
        steps = [torch.optim.SGD(net.parameters(), 0.05, 0.5) for net in nets]
        data, seen = torch.Generator().manual_seed(1), []
        for _ in range(3):
            real, noise = (torch.randn(4, *s, generator=data) for s in ((1, 4, 4), (3, 1, 1)))
            fake = generator(noise)
            steps[1].zero_grad()
            seen.append(functional.softplus(critic(fake.detach()) - critic(real)).mean())
            seen[-1].backward()
            steps[1].step()
            steps[0].zero_grad()
            seen.append(functional.softplus(-critic(fake)).mean())
            seen[-1].backward()
            steps[0].step()
        return seen

    generator = nn.Sequential(
        *(nn.ConvTranspose2d(3, 4, 2, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
        *(nn.ConvTranspose2d(4, 1, 4, 2, 1), nn.Tanh()),
    )
    critic = nn.Sequential(
        nn.utils.spectral_norm(nn.Conv2d(1, 4, 4, 2, 1)),
        *(nn.LeakyReLU(0.2, inplace=True), nn.Flatten(), nn.Linear(16, 1)),
    )
    assert_follows_eager(train, generator, critic)


def test_a_scaler_skips_the_same_steps_under_autocast():
    def train(wrap, net):
        model, optimizer, seen = wrap(net), torch.optim.SGD(net.parameters(), 0.1), []
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40, backoff_factor=2.0**-15)
        for x, labels in batches():
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = functional.cross_entropy(model(x), labels)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            seen.append((loss, scaler.get_scale()))
        assert [scale for _, scale in seen] == [2.0**25, 2.0**10, 2.0**10, 2.0**10]
        return seen

    # float16 has eleven bits, and a fused kernel rounds less often than eager.
    assert_follows_eager(train, classifier(), rtol=2e-3, atol=5e-4)


@pytest.mark.slow
def test_a_whole_step_may_be_compiled():
    def train(wrap, net):
        optimizer = torch.optim.SGD(net.parameters(), 0.1, 0.9)

        def step(x, labels):
            loss = functional.cross_entropy(net(x), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        return [wrap(step)(*batch) for batch in batches(3)]

    assert_follows_eager(train, classifier())


def _train_in_parallel(rank, size, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)

    @functools.cache
    def parallel(net):
        # The model fills several buckets, and Dynamo hands over a graph for each.
        return nn.parallel.DistributedDataParallel(Wrapped(net), bucket_cap_mb=1)

    def train(wrap, net):
        model, optimizer = wrap(parallel(net)), torch.optim.SGD(net.parameters(), 0.1)
        for x, labels in batches(2 * size)[rank::size]:
            with model.no_sync():
                functional.cross_entropy(model(x[:4]), labels[:4]).backward()
            functional.cross_entropy(model(x[4:]), labels[4:]).backward()
            optimizer.step()
            optimizer.zero_grad()

    try:
        torch.manual_seed(0)
        wide = nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 600), nn.Tanh()
        assert_follows_eager(train, nn.Sequential(nn.Linear(6, 600), *wide, nn.Linear(600, 3)))
    finally:
        distributed.destroy_process_group()


@pytest.mark.slow
def test_distributed_data_parallel(tmp_path, log):
    _train_in_parallel(0, 1, tmp_path)
    assert log.compilations > 1 and not log.left_to_torch


@pytest.mark.slow
def test_distributed_data_parallel_in_two_processes(tmp_path):
    torch.multiprocessing.spawn(_train_in_parallel, (2, tmp_path), nprocs=2)
