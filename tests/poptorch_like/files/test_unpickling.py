"""`load` rebuilds ordinary models, and runs nothing else that a file names unless it is trusted."""

import argparse
import collections
import dataclasses
import enum
import functools
import io
import math
import os
import pathlib
import pickle
import subprocess

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like.files.unpickling import RestrictedUnpickler, UntrustedError

X = torch.ones(2, 4)


def make_folder(path):
    os.mkdir(path)


class Call:
    """Unpickling it calls `function(*arguments)`."""

    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


class Restoring:
    def __init__(self, path):
        self.path = path

    def __setstate__(self, state):
        os.mkdir(state["path"])


class Constructing(nn.Module):
    def __init__(self, path):
        os.mkdir(path)


def nested_pickle(path):
    buffer = io.BytesIO()
    torch.save(Call(os.mkdir, path), buffer, _use_new_zipfile_serialization=False)
    return Call(torch.storage._load_from_bytes, buffer.getvalue())


def file_with(note, folder):
    model = nn.Linear(4, 4)
    model.note = note
    poptorch.inferenceModel(model).compileAndExport(folder / "file", X)
    return folder / "file"


RUNNING = {
    "a function of Python's": lambda path: Call(os.mkdir, path),
    "a function of the program's": lambda path: Call(make_folder, path),
    "a function's result": lambda path: Call(eval, f"__import__('os').mkdir({path!r})"),
    "a method": lambda path: Call(pathlib.Path(path).mkdir),
    "a constructor": lambda path: Call(Constructing, path),
    "__setstate__": Restoring,
    "a pickle in a storage": nested_pickle,
    "a tensor's rebuilder": lambda path: Call(
        torch._tensor._rebuild_from_type_v2, make_folder, torch.Tensor, (path,), {}
    ),
}


@pytest.mark.parametrize("name", RUNNING)
def test_code_in_a_file_is_not_run(name, tmp_path):
    file = file_with(RUNNING[name](str(tmp_path / "made")), tmp_path)
    with pytest.raises(poptorch.Error, match="trusted=True"):
        poptorch.load(file)
    assert not (tmp_path / "made").exists()


def test_a_trusted_file_may_run_code(tmp_path):
    loaded = poptorch.load(file_with(Call(make_folder, tmp_path / "made"), tmp_path), trusted=True)
    assert (tmp_path / "made").exists()
    assert_close(loaded(X), loaded.model(X))


def unpickled(value):
    return RestrictedUnpickler(io.BytesIO(pickle.dumps(value, 4))).load()


@pytest.mark.parametrize(
    "function",
    [os.system, subprocess.Popen, exec, torch.load, torch.from_file, np.load, poptorch.load],
    ids=lambda function: function.__name__,
)
def test_what_no_model_is_made_of_cannot_come_back_as_a_hook(function):
    with pytest.raises(UntrustedError, match="refers to"):
        unpickled(functools.partial(function, "anything"))


def test_a_method_that_loading_calls_cannot_be_replaced():
    layer = nn.Linear(1, 1)
    layer.named_modules = functools.partial(make_folder, "made")
    with pytest.raises(UntrustedError, match="replaces the method named_modules"):
        unpickled(layer)


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    width: int
    mode: Mode


Pair = collections.namedtuple("Pair", "first second")


def doubled(x):
    return 2 * x


def test_plain_data_and_functions_of_tensors_come_back():
    data = [Config(3, Mode.FAST), Pair(1, {2}), argparse.Namespace(a=range(3)), pathlib.Path("a")]
    data += [collections.defaultdict(list, a=[1]), torch.float16, torch.Size([2]), np.float32(2)]
    data += [torch.tanh, torch.Tensor.relu, F.relu, F.gelu, torch.special.expit, math.sqrt, doubled]
    data += [nn.ReLU, poptorch.identity_loss, torch.device("cpu"), torch.channels_last, ...]
    assert unpickled(data) == data
    arrays = [np.arange(3), torch.arange(3), nn.Parameter(torch.ones(2)), torch.eye(2).to_sparse()]
    assert_close(unpickled(arrays), arrays)


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(4, 2, 8, activation="gelu")
        self.rnn, self.head = nn.LSTM(4, 4), nn.utils.spectral_norm(nn.Linear(4, 4))
        self.table, self.mean = torch.randn(4), functools.partial(torch.mean, dim=0)
        self.activation = doubled
        self.head.register_forward_hook(self.shifted)

    def shifted(self, module, inputs, output):
        return output + self.table

    def forward(self, x):
        return self.mean(self.activation(self.head(self.rnn(self.encoder(x))[0])))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_ordinary_model_needs_no_trust(tmp_path):
    model = Assorted().eval()
    poptorch.inferenceModel(model).compileAndExport(tmp_path, X)
    loaded = poptorch.load(tmp_path)
    assert_close((loaded(X), loaded.model(X)), (model(X), model(X)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Bert", "GPT2", "Llama"])
def test_a_hugging_face_model_needs_no_trust(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
    config = getattr(transformers, f"{name}Config")(**sizes)
    model, tokens = getattr(transformers, f"{name}Model")(config).eval(), torch.tensor([[1, 2]])
    assert_close(unpickled(model)(tokens)[0], model(tokens)[0])
