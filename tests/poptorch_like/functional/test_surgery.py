"""What all model surgery has in common."""

import copy
import functools
import io
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import functional as cf
from poptorch_like.apex.parallel import DistributedDataParallel
from tests.oracle import Loss, assert_trains_as_eager

SURGERIES = {
    "blurpool": functools.partial(cf.apply_blurpool, min_channels=1),
    "blur-last": functools.partial(cf.apply_blurpool, min_channels=1, blur_first=False),
    "squeeze-excite": functools.partial(cf.apply_squeeze_excite, latent_channels=3, min_channels=1),
    "factorization": functools.partial(
        cf.apply_factorization, min_channels=1, latent_channels=3, min_features=1
    ),
    "ghost": functools.partial(cf.apply_ghost_batchnorm, ghost_batch_size=3),
    "standardization": cf.apply_weight_standardization,
    "channels-last": cf.apply_channels_last,
    "fused-norm": cf.apply_fused_layernorm,
    "low-precision-norm": cf.apply_low_precision_layernorm,
}
each_surgery = pytest.mark.parametrize("surgery", SURGERIES.values(), ids=list(SURGERIES))
factorize = SURGERIES["factorization"]


def network():
    return nn.Sequential(
        *(nn.Conv2d(4, 8, 3, stride=2, padding=1), nn.BatchNorm2d(8), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.LayerNorm(32), nn.Linear(32, 6)),
    )


def batch():
    return torch.randn(8, 4, 8, 8), torch.randn(8, 6)


def anatomy(model):
    tensors = [(name, id(t), t.stride()) for name, t in model.state_dict(keep_vars=True).items()]
    return repr(model), tensors


def members(optimizer):
    return [[id(p) for p in group["params"]] for group in optimizer.param_groups]


def ids(*modules):
    return [id(p) for module in modules for p in module.parameters()]


@each_surgery
def test_the_compiled_model_follows_the_eager_one(surgery):
    model = Loss(network())
    surgery(model)
    assert_trains_as_eager(model, [batch() for _ in range(3)])


@each_surgery
def test_repeating_warns_and_changes_nothing(surgery):
    model = network()
    untouched = anatomy(model)
    surgery(model)
    once = anatomy(model)
    with pytest.warns(cf.NoEffectWarning):
        surgery(model)
    assert anatomy(model) == once != untouched


@each_surgery
def test_dtype_mode_and_frozen_state_carry_over(surgery):
    model = network().double().eval().requires_grad_(False)
    surgery(model)
    assert {t.dtype for t in model.state_dict().values() if t.dim()} == {torch.float64}
    assert not any(module.training for module in model.modules())
    assert not model(batch()[0].double()).requires_grad


@each_surgery
def test_new_tensors_are_on_the_old_device(surgery):
    model = network().to("meta")
    surgery(model)
    assert all(tensor.is_meta for tensor in model.state_dict().values())


@each_surgery
def test_a_wrapped_model_is_refused(surgery):
    model = Loss(network())
    trainer, before = poptorch.trainingModel(model), anatomy(model)
    for wrapped in (trainer, model, poptorch.inferenceModel(network())):
        with pytest.raises(TypeError, match="not wrapped"):
            surgery(wrapped)
    assert anatomy(model) == before
    trainer.destroy()
    surgery(model)


@pytest.mark.parametrize("kind", [nn.parallel.DistributedDataParallel, DistributedDataParallel])
def test_a_distributed_model_is_refused(kind):
    parallel = object.__new__(kind)  # It needs no process group.
    nn.Module.__init__(parallel)
    with pytest.raises(TypeError, match="DistributedDataParallel"):
        cf.apply_blurpool(parallel)


def test_all_of_them_combine_and_the_result_is_saved():
    model = network()
    for name in ("blurpool", "squeeze-excite", "factorization", "ghost"):
        SURGERIES[name](model)
    file, x = io.BytesIO(), batch()[0]
    torch.save(model, file)
    assert_close(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), model(x))
    assert_close(poptorch.inferenceModel(model.eval())(x), model(x))


def test_a_shared_subclass_is_replaced_once_and_the_root_never():
    class Mine(nn.Linear):
        pass

    shared = Mine(8, 8)
    model = factorize(nn.Sequential(shared, shared, nn.Sequential(shared)))
    assert isinstance(model[0], cf.FactorizedLinear)
    assert model[0] is model[1] is model[2][0]
    with pytest.warns(cf.NoEffectWarning):
        assert factorize(shared) is shared


def test_losing_a_forward_is_logged(caplog):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    factorize(nn.Sequential(Doubled(8, 8)))
    assert "Doubled" in caplog.text


@pytest.mark.parametrize("name", ["blurpool", "factorization"])
def test_hooks_and_annotations_move_to_the_replacement(name):
    model, seen = network(), []
    nn.utils.spectral_norm(model[0])
    handle = model[0].register_forward_pre_hook(lambda layer, args: seen.append(layer))
    model[0]._poptorch_note = "kept"
    SURGERIES[name](model)
    model(batch()[0])
    handle.remove()
    model(batch()[0])
    assert seen == [model[0]]
    assert model[0]._poptorch_note == "kept"


def test_vanished_parameters_leave_the_optimizer_with_their_state():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    optimizer = torch.optim.Adam(model.named_parameters())
    model(torch.randn(2, 8)).sum().backward()
    optimizer.step()
    factorize(model, optimizers=optimizer)
    assert members(optimizer) == [ids(model[1], model[0])]
    assert list(map(id, optimizer.state)) == ids(model[1])
    names = ["1.weight", "1.bias", "0.module0.weight", "0.module1.weight", "0.module1.bias"]
    assert optimizer.param_groups[0]["param_names"] == names


def test_new_parameters_join_the_group_of_the_old_weight():
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1))
    biases = [conv.bias for conv in model]
    first = torch.optim.SGD([{"params": biases}, {"params": [model[0].weight]}])
    second = torch.optim.Adam([model[1].weight])
    SURGERIES["squeeze-excite"](model, optimizers=[first, second])
    assert members(first) == [list(map(id, biases)), [id(model[0].conv.weight), *ids(model[0].se)]]
    assert members(second) == [[id(model[1].conv.weight), *ids(model[1].se)]]


@pytest.mark.parametrize("name", ["squeeze-excite", "factorization"])
def test_the_moments_of_later_groups_keep_their_names(name):
    model = Loss(network())
    groups = [{"params": part.parameters()} for part in (model.net[:1], model.net[1:5])]
    optimizer = poptorch.optim.AdamW(groups)
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    trainer(*batch())
    trainer.destroy()
    later = {k: x for k, x in optimizer.state_dict()["ipu_state"].items() if "net.0." not in k}
    SURGERIES[name](model, optimizers=optimizer)
    after = optimizer.state_dict()["ipu_state"]
    assert len(later) == 12
    assert_close({k: x for k, x in after.items() if "net.0." not in k}, later)


def test_a_tied_weight_stays_in_the_optimizer():
    model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8, bias=False))
    model[1].weight = model[0].weight
    optimizer = torch.optim.SGD(model.parameters())
    factorize(model, optimizers=optimizer)
    assert members(optimizer) == [ids(model)]


BAD_CALLS = {
    "latent": (ValueError, cf.apply_factorization, {"latent_features": 0}),
    "ghost": (ValueError, cf.apply_ghost_batchnorm, {"ghost_batch_size": 0}),
    "optimizers": (TypeError, SURGERIES["blurpool"], {"optimizers": "adam"}),
    # These two fail at a later layer, after the first was converted.
    "no-unit": (ValueError, SURGERIES["squeeze-excite"], {"latent_channels": 0.2}),
    "indices": (ValueError, SURGERIES["blur-last"], {}),
}


@pytest.mark.parametrize(("error", "surgery", "arguments"), BAD_CALLS.values(), ids=list(BAD_CALLS))
def test_an_error_leaves_model_and_optimizer_as_they_were(error, surgery, arguments):
    model = nn.Sequential(
        nn.Conv2d(8, 8, 1, stride=2), nn.Conv2d(8, 2, 1), nn.MaxPool2d(2, return_indices=True)
    )
    model[0].register_forward_hook(lambda layer, args, y: 2 * y)
    optimizer, x = torch.optim.SGD(model.parameters()), torch.randn(1, 8, 4, 4)
    before, expected = (anatomy(model), members(optimizer)), copy.deepcopy(model)(x)
    with pytest.raises(error):
        surgery(model, **{"optimizers": optimizer} | arguments)
    assert (anatomy(model), members(optimizer)) == before
    assert_close(model(x), expected)


NEEDS = {
    "torchvision": ("torchvision.models.resnet", cf.apply_stochastic_depth, "ResNetBottleneck"),
    "transformers": ("transformers.models.bert.modeling_bert", cf.apply_alibi, 8),
    "Pillow": ("PIL.Image", lambda _, image: cf.augmix_image(image), torch.rand(3, 4, 4)),
}


@pytest.mark.parametrize("package", NEEDS)
def test_a_missing_package_is_named(package, monkeypatch):
    module, method, argument = NEEDS[package]
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"pip install {package}"):
        method(network(), argument)
