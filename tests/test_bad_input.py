"""Arguments of the wrong kind, and names that look like code or paths."""

import collections
import copy
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.compiler.backends.cpu.c import toolchain
from tests.oracle import Loss, assert_trains_as_eager, sgd

SPOILERS = {
    "another axis": lambda x: x[:, None],
    "a row less": lambda x: x[1:],
    "no rows": lambda x: x[:0],
    "a scalar": lambda x: x.flatten()[0],
    "every other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda x: x[:1].expand_as(x),
    "double": lambda x: x.double(),
    "bool": lambda x: x.bool(),
    "complex": lambda x: x.to(torch.complex64),
    "float8": lambda x: x.to(torch.float8_e5m2),
    "meta": lambda x: x.to("meta"),
    "sparse": lambda x: x.to_sparse(),
    "nested": lambda x: torch.nested.as_nested_tensor(list(x[None])),
    "jagged": lambda x: torch.nested.as_nested_tensor([x, x], layout=torch.jagged),
    "out of range": lambda x: x + 1000,
    "an array": lambda x: x.numpy(),
    "numbers": lambda x: x.tolist(),
    "a list": lambda x: [x],
    "a dict": lambda x: {"x": x},
    "a set": lambda x: {x},
    "a generator": lambda x: (row for row in x),
    "text": str,
    "nothing": lambda x: None,
}
UNSUPPORTED = {"meta", "sparse", "nested", "jagged"}


def batch():
    return [torch.randn(4, 8), torch.randint(3, (4,))]


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return error


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("position", "training"), [(0, True), (1, True), (0, False)])
def test_bad_input_gives_eagers_result_or_an_error_that_loses_nothing(position, training):
    """torch's own error passes only where eager raises too. The faults come in a seeded order."""
    model = Loss(nn.Linear(8, 3), nn.functional.cross_entropy)
    executor = (poptorch.trainingModel if training else poptorch.inferenceModel)(model)
    for name in random.Random(position + 2 * training).sample(list(SPOILERS), len(SPOILERS)):
        reference, data = copy.deepcopy(model), batch()
        data[position] = SPOILERS[name](data[position])
        result, expected = outcome(executor, *data), outcome(reference, *data)
        if isinstance(result, Exception):
            is_torchs = name not in UNSUPPORTED and isinstance(expected, Exception)
            assert isinstance(result, poptorch.Error) or is_torchs, name
            assert "ONNX" not in str(result), name
            assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
        else:
            assert_close(result, expected, msg=name)
        data = batch()
        expected = model(*data)
        assert_close(executor(*data), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_nested_tensor_is_refused_after_repeated_inference():
    executor, x = poptorch.inferenceModel(nn.Linear(8, 3)), torch.ones(4, 8)
    for _ in range(3):
        executor(x)
    with pytest.raises(poptorch.Error, match="nested"):
        executor(SPOILERS["nested"](x))


NAMES = ['"); abort(); /*', "*/\n#error", "/a/b", "next/weight/0", "%s%n\\", "é 名\0", "<scaler>"]


def oddly_named():
    layers = collections.OrderedDict((name, nn.Linear(8, 8)) for name in NAMES)
    model = Loss(nn.Sequential(layers))
    for name, layer in layers.items():
        torch.nn.utils.parametrize.register_parametrization(layer, "bias", nn.Identity())
        layer.parametrizations.bias[0].register_parameter(name, nn.Parameter(torch.ones(1)))
    poptorch.BeginBlock(model.net[3], "../../stage", ipu_id=1)
    return model


@pytest.mark.parametrize("model_name", ["../../escaped", ".."])
def test_no_name_becomes_code_or_leaves_its_folder(model_name, tmp_path, monkeypatch):
    home = tmp_path / "a" / "b"
    home.mkdir(parents=True)
    monkeypatch.chdir(home)
    monkeypatch.setenv("POPTORCH_FUSION", "always")
    sources, build = [], toolchain.build
    monkeypatch.setattr(toolchain, "build", lambda *x: (sources.extend(x[0]), build(*x))[1])
    options = poptorch.Options().modelName(model_name).useDevices(["cpu:0", "cpu:1"])
    options.enableProfiling("profile").enableExecutableCaching("cache")
    data = [(torch.randn(4, 8), torch.randn(4, 8))] * 2
    trainer = assert_trains_as_eager(oddly_named(), data, options=options)
    trainer.summary()
    trainer.exportStep("step")
    trainer.importState("step")
    trainer.save("saved/", export_model=False)
    poptorch.trainingModel(trainer.model, options, sgd(trainer.parameters())).loadExecutable(
        "saved"
    )
    assert sources
    assert not any(name in text for name in (*NAMES, 'stage"', "escaped") for text in sources)
    written = [path.relative_to(home).parts for path in tmp_path.rglob("*") if path.is_file()]
    assert {parts[0] for parts in written} == {"cache", "profile", "saved", "step"}
    assert {len(parts) for parts in written if parts[0] == "profile"} == {3}
