"""Values in the arguments force no new trace unless `forward` reads them."""

import contextlib
import re
import string

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torch.testing import assert_close
from torch_geometric import nn as graph_nn
from torch_geometric.data import Batch, Data, HeteroData

import poptorch_like as poptorch
from tests.oracle import assert_trains_as_eager

FIRST, OTHER = "first", "other"


def sample(n):
    notes = {"path": f"{n}.png", "weight": n / 3, "box": np.arange(n)}
    return {"x": torch.randn(n, 2), "ids": [n % 2, n] * n, "texts": ["a"] * n, **notes}


def test_texts_ids_and_arrays_ride_along(traces):
    def function(batch):
        moved = {k: x.to("cpu") if isinstance(x, torch.Tensor) else x for k, x in batch.items()}
        return moved["x"].sum(0), moved["ids"]

    scorer = poptorch.inferenceModel(function)
    for batch in map(sample, (3, 4, 7, 2, 9)):
        total, ids = scorer(batch)
        assert ids is batch["ids"]
        assert_close(total, batch["x"].sum(0))
    assert len(traces) == 2


def caught(value):
    with contextlib.suppress(BaseException):
        return len(value)


def matched(value):
    match value:
        case [_, _]:
            return 1
    return 0


READS = {
    "length": (len, [["a"], ["a", "b"], []]),
    "comparison": (lambda value: value == "c", ["a", "b", "c"]),
    "arithmetic": (lambda value: value, [0.5, 1.5, 2.5]),
    "identity": (lambda value: value is FIRST, ["a", OTHER, FIRST]),
    "type": (lambda value: value if type(value) is float else 0, [0.5, 1.5, 2.5]),
    "pattern": (matched, [["a"], ["b"], ["a", "b"]]),
    "in C": (lambda value: bool(re.compile("c").match(value)), ["a", "b", "c"]),
    "by torch": (lambda value: torch.tensor(value).sum(), [[1, 2], [3, 4], [5, 6, 7]]),
    "array": (lambda value: torch.from_numpy(value).sum(), [np.ones(n) for n in (1, 2, 3)]),
    "caught": (caught, ["a", "bb", "ccc"]),
}


@pytest.mark.parametrize(("read", "values"), READS.values(), ids=READS)
def test_a_value_that_is_read_is_followed(read, values):
    def function(batch):
        return batch["x"] + read(batch["value"])

    scorer = poptorch.inferenceModel(function)
    for value in values:
        batch = {"x": torch.ones(2), "value": value}
        assert_close(scorer(batch), function(batch))


class Logs(nn.Module):
    def __init__(self):
        super().__init__()
        self.is_on, self.paths = False, []

    def forward(self, batch):
        if self.is_on:
            self.paths.append(batch["path"])
        return batch["x"] * (len(batch["texts"]) if self.is_on else 1)


def test_a_model_may_start_to_read():
    model = Logs()
    scorer = poptorch.inferenceModel(model)
    for model.is_on, n in ((False, 2), (False, 3), (True, 4), (True, 5)):
        batch = sample(n)
        assert_close(scorer(batch), batch["x"] * (n if model.is_on else 1))
    assert {type(path) for path in model.paths} == {str}


def test_an_error_of_the_models_is_its_own_and_is_forgotten(traces):
    scorer = poptorch.inferenceModel(lambda batch: batch["x"] @ torch.ones(2))
    scorer(sample(2))
    with pytest.raises(RuntimeError):
        scorer(sample(2) | {"x": torch.ones(2, 3), "path": "bad"})
    scorer(sample(3))
    traces.clear()
    scorer(sample(3) | {"path": "good"})
    assert not traces


def test_saving_keeps_the_latest_values(tmp_path):
    scorer = poptorch.inferenceModel(lambda batch: (-batch["x"], batch["path"]))
    for path in "ab":
        scorer({"x": torch.ones(2), "path": path})
    scorer.save(tmp_path, export_model=False)
    assert scorer({"x": torch.ones(2), "path": "c"})[1] == "c"


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(30, 4)

    def forward(self, batch):
        batch = batch.to(self.table.weight.device)
        return (self.table(batch.input_ids) * batch["attention_mask"][..., None]).square().mean()


def tokenized():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *string.ascii_lowercase]
    tokenizer = hf.DistilBertTokenizer(vocab={word: i for i, word in enumerate(words)})
    texts = (["a b", "z " * n] for n in (3, 5, 4, 9, 3))
    return [tokenizer(each, padding=True, return_tensors="pt") for each in texts]


def test_a_tokenizers_batch(traces):
    assert_trains_as_eager(Bag(), [(batch,) for batch in tokenized()])
    assert len(traces) == 2


class Lookup(nn.Embedding):
    def forward(self, batch):
        return super().forward(batch["input_ids"]).square().mean()


@pytest.mark.parametrize("calls", [1, 3])
@pytest.mark.parametrize("make", [Bag, lambda: Lookup(30, 4)])
def test_a_trainer_of_a_tokenizers_batches_resumes_from_a_file(tmp_path, make, calls):
    trainer, batches = poptorch.trainingModel(make()), tokenized()
    for batch in batches[:calls]:
        trainer(batch)
    trainer.save(tmp_path)
    loaded = poptorch.load(tmp_path)
    for batch in batches[3:]:
        assert_close(loaded(batch), trainer(batch))


def test_a_file_serves_other_values_than_those_that_it_cannot_hold(tmp_path):
    model, batches = Lookup(30, 4), tokenized()
    poptorch.inferenceModel(model).compileAndExport(tmp_path, batches[0])
    fresh = poptorch.inferenceModel(model)
    fresh.loadExecutable(tmp_path)
    poptorch.load(tmp_path).save(tmp_path)
    for scorer in (fresh, poptorch.load(tmp_path)):
        assert_close(scorer(batches[4]), model(batches[4]))
        assert "model.poptorch\nDevices" in scorer.summary()


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda batch: batch["x"] * len(batch["ids"]), "reads a value in its argument batch"),
        (lambda batch: (-batch["x"], batch["ids"]), "returns a value of its arguments"),
    ],
)
def test_a_value_that_no_file_can_hold_is_refused_if_it_is_used(tmp_path, forward, message):
    scorer, batch = poptorch.inferenceModel(forward), {"x": torch.ones(2), "ids": np.arange(2)}
    scorer(batch)
    with pytest.raises(poptorch.Error, match=message):
        scorer.save(tmp_path, export_model=False)
    assert_close(scorer(batch), forward(batch))


def test_a_model_that_reads_what_a_file_left_out_is_refused(tmp_path):
    batch = {"x": torch.ones(2), "ids": np.arange(2)}
    saver = poptorch.inferenceModel(lambda batch: -batch["x"])
    saver.compileAndExport(tmp_path, batch, export_model=False)
    reader = poptorch.inferenceModel(lambda batch: batch["x"] * len(batch["ids"]))
    with pytest.raises(poptorch.Error, match="reads a value of its arguments"):
        reader.loadExecutable(tmp_path)


class GraphNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = graph_nn.SAGEConv(3, 2)

    def forward(self, data):
        nodes = self.layer(data.x, data.edge_index)
        pooled = graph_nn.global_mean_pool(nodes, data.batch, data.num_graphs)
        return nn.functional.cross_entropy(pooled, data.y)


def graph(nodes):
    edges = torch.randint(nodes, (2, 2 * nodes + 1))
    return Data(torch.randn(nodes, 3), edges, y=torch.randint(2, (1,)), name=f"graph {nodes}")


def test_batches_of_graphs(traces):
    batches = [(Batch.from_data_list([graph(n), graph(3)]),) for n in (4, 9, 6, 20, 5)]
    assert_trains_as_eager(GraphNetwork(), batches)
    assert len(traces) == 2


def test_a_graph_of_several_kinds_is_changed_and_returned(traces):
    def function(data):
        data["paper"].h = data["paper"].x[data["cites"].edge_index[0]] / data["paper"].num_nodes
        return data

    scorer = poptorch.inferenceModel(function)
    for n in (4, 6, 11):
        data, each = HeteroData(), graph(n)
        data["paper"].x, data["paper", "cites", "paper"].edge_index = each.x, each.edge_index
        assert scorer(data) is data
        assert_close(data["paper"].h, each.x[each.edge_index[0]] / n)
    assert len(traces) == 2
