import collections
import copy
import io
import math
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import Options
from tests.models import Custom, batch, linear, normed
from tests.oracle import assert_infers_as_eager, assert_trains_as_eager, eager_step, sgd

Point = collections.namedtuple("Point", "x y")
ONE, TWO = torch.ones(2), torch.full((2,), 2.0)


def test_containers_keep_their_types_in_and_out():
    def function(pair, table, point):
        assert (type(pair[1]), type(table), type(point)) == (list, collections.OrderedDict, Point)
        total = pair[0] + pair[1][0] * table["b"]
        return {"z": (total,), "a": [Point(total, point.y), None, "text", 3]}

    table = collections.OrderedDict(a=ONE, b=TWO)
    result = poptorch.inferenceModel(function)((ONE, [TWO]), table, Point(ONE, TWO))
    assert list(result) == ["z", "a"]
    assert (type(result["z"]), type(result["a"][0])) == (tuple, Point)
    assert result["a"][1:] == [None, "text", 3]
    assert_close((result["z"], result["a"][0]), ((5 * ONE,), (5 * ONE, TWO)))


def test_keywords_and_keys_match_by_name(traces):
    scorer = poptorch.inferenceModel(lambda x, d: x - d["a"] / d["b"])
    assert_close(scorer(ONE, {"a": ONE, "b": TWO}), ONE / 2)
    assert_close(scorer(d={"a": TWO, "b": ONE}, x=ONE), -ONE)
    assert len(traces) == 1
    assert_close(scorer(d={"b": ONE, "a": TWO}, x=ONE), -ONE)


def test_a_tensor_default_is_an_input_and_other_values_are_constants(traces):
    scorer = poptorch.inferenceModel(lambda x, y=TWO, gain=1, *, shift=0: x * y * gain + shift)
    assert_close(scorer(ONE), TWO)
    assert_close(scorer(ONE, ONE), ONE)
    assert len(traces) == 1
    assert_close(scorer(ONE, gain=3), 3 * TWO)
    assert_close(scorer(ONE, ONE, 4, shift=1), 5 * ONE)


def test_variadic_arguments():
    scorer = poptorch.inferenceModel(lambda x, *rest, **named: x + sum(rest) * named.get("k", 1))
    assert_close(scorer(ONE, ONE, TWO, k=TWO), 7 * ONE)
    assert_close(scorer(ONE), ONE)


def test_a_custom_parser_serves_subclasses_in_and_out():
    class Box:
        def __init__(self, content):
            self.content = content

    class Crate(Box):
        pass

    class Parser(poptorch.ICustomArgParser):
        def yieldTensors(self, struct):
            yield struct.content

        def reconstruct(self, original_structure, tensor_iterator):
            return Box(next(tensor_iterator))

    with pytest.raises(poptorch.Error, match="ICustomArgParser"):
        poptorch.registerCustomArgParser(Box, object())
    poptorch.registerCustomArgParser(Box, Parser())
    try:
        result = poptorch.inferenceModel(lambda box: Crate(-box.content))(Crate(ONE))
    finally:
        poptorch.registerCustomArgParser(Box, None)
    assert type(result) is Box
    assert_close(result.content, -ONE)


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "text"),
    [
        ((ONE, ONE, ONE), {}, AssertionError, "Too many arguments"),
        ((ONE, ONE), {"z": ONE}, AssertionError, "unexpected keyword argument 'z'"),
        ((ONE, ONE), {"x": ONE}, AssertionError, "multiple values"),
        ((ONE,), {}, poptorch.Error, "Mandatory parameter y"),
    ],
)
def test_wrong_arguments(args, kwargs, error, text):
    with pytest.raises(error, match=text):
        poptorch.inferenceModel(lambda x, y: x + y)(*args, **kwargs)


@pytest.mark.filterwarnings("error")
def test_strided_empty_and_differentiable_inputs_pass_in_silence():
    inputs = torch.randn(3, 2, requires_grad=True).t(), torch.ones(0, 3)
    result = poptorch.inferenceModel(lambda x, empty: (torch.cat([x, empty]), empty + 1))(*inputs)
    assert_close(result, inputs)
    assert not result[0].requires_grad


def test_a_write_to_an_input_reaches_the_caller_slice_by_slice():
    x = torch.arange(4.0)
    options = poptorch.Options().deviceIterations(2).outputMode(poptorch.OutputMode.Final)
    assert poptorch.inferenceModel(lambda x: x.add_(x.sum()).max(), options)(x) == 8
    assert x.tolist() == [1, 2, 7, 8]


def test_a_write_to_inputs_that_share_memory_is_refused_with_several_micro_batches():
    x, options = torch.ones(4), poptorch.Options().deviceIterations(2)
    scorer = poptorch.inferenceModel(lambda a, b: a.add_(1) + b, options)
    with pytest.raises(poptorch.Error, match="a, which shares memory with b"):
        scorer(x[:2], x[1:3])
    assert scorer(x[:2], x[2:]).tolist() == [3, 3]


def test_a_new_shape_recompiles_once_and_keeps_the_state(traces):
    data = [batch(rows) for rows in (6, 4, 6, 4)]
    assert_trains_as_eager(normed(), data, torch.optim.Adam)
    assert len(traces) == 2


def test_strict_mode_names_what_changed():
    scorer = poptorch.inferenceModel(lambda x, d, n: x * n, poptorch.Options().strictMode())
    scorer(ONE, {"a": (ONE,)}, 2)
    changes = {
        "Shape mismatch for x": (torch.ones(3), {"a": (ONE,)}, 2),
        "for x: expected torch.float32 but got torch.int32": (ONE.int(), {"a": (ONE,)}, 2),
        r"Type mismatch for d\['a'\]": (ONE, {"a": [ONE]}, 2),
        "expected 1 elements but got 2": (ONE, {"a": (ONE, ONE)}, 2),
        "Missing arguments.*Unexpected arguments": (ONE, {"b": (ONE,)}, 2),
        "for n: expected 2 but got 3": (ONE, {"a": (ONE,)}, 3),
    }
    for text, args in changes.items():
        with pytest.raises(poptorch.Error, match=text):
            scorer(*args)
    assert_close(scorer(ONE, {"a": (ONE,)}, 2), TWO)


def test_dtypes_are_eagers():
    integers = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
    inputs = [torch.arange(3).to(dtype) for dtype in (*integers, torch.bool, torch.float32)]
    inputs += [torch.tensor([2**40 + 1]), torch.tensor([1 + 2**-40], dtype=torch.float64)]
    assert_infers_as_eager(
        lambda *xs: ([x + x for x in xs], xs[6].argmax()), *inputs, rtol=0, atol=0
    )


def test_int32_serves_for_indices_and_labels():
    table, ids = nn.Embedding(5, 5), torch.tensor([4, 0, 2])

    def loss(ids):
        return nn.functional.cross_entropy(table(ids), ids)

    assert_close(poptorch.inferenceModel(loss)(ids.int()), loss(ids))


def test_anything_may_be_returned_and_is_a_fresh_tensor():
    model = Custom(lambda self, x: (x, x, self.fc.bias, torch.ones(2)))
    expected = copy.deepcopy(model)(TWO)
    scorer = poptorch.inferenceModel(model)
    kept = scorer(TWO)
    for tensor in scorer(ONE):
        tensor.zero_()
    assert_close((kept, scorer(TWO)), (expected, expected))
    assert_close(poptorch.inferenceModel(lambda: torch.arange(3))(), torch.arange(3))
    assert poptorch.inferenceModel(lambda x: None)(ONE) is None


def test_backward_on_an_output_is_refused_and_outputs_save_as_plain_tensors():
    _, loss = poptorch.trainingModel(linear())(*batch())
    for output in (loss, poptorch.inferenceModel(torch.sum)(torch.ones(2))):
        with pytest.raises(poptorch.Error, match="cannot be called explicitly"):
            output.backward()
    file = io.BytesIO()
    torch.save(loss, file)
    file.seek(0)
    assert torch.load(file, weights_only=True) == copy.deepcopy(loss) == loss


def test_an_unused_input_passes_and_a_single_tuple_stays_one():
    result = poptorch.inferenceModel(lambda x, unused: (-x,))(torch.ones(2), [torch.ones(2).long()])
    assert type(result) is tuple
    assert_close(result, (-torch.ones(2),))


def test_strict_mode_refuses_another_count_of_arguments():
    scorer = poptorch.inferenceModel(lambda x, y=None: -x, Options().strictMode())
    scorer(torch.ones(2))
    with pytest.raises(poptorch.Error, match=r"Unexpected arguments.*y"):
        scorer(torch.ones(2), torch.ones(2))


class Node:
    """Refers to its parent, strongly and weakly, as the parts of a graph's batch do."""

    __hash__ = None

    def __init__(self, value, parent=None):
        self.value, self.parent, self.children = value, parent, []
        if parent is not None:
            self.root = weakref.ref(parent)
            parent.children.append(self)


def family(value):
    parent = Node(value)
    Node(None, parent)
    return parent


def test_an_object_that_refers_to_itself_is_rebuilt_in_and_out(traces, tmp_path):
    def function(node):
        return family(node.children[0].parent.value + node.children[0].root().value)

    scorer = poptorch.inferenceModel(function)
    scorer(family(ONE))
    result = scorer(family(TWO))
    assert result.children[0].parent is result.children[0].root() is result
    assert_close(result.value, 2 * TWO)
    assert len(traces) == 1
    scorer.save(tmp_path, export_model=False)
    loaded = poptorch.inferenceModel(function)
    loaded.loadExecutable(tmp_path)
    assert_close(loaded(family(ONE)).children[0].root().value, TWO)
    assert len(traces) == 2


def test_a_container_that_is_passed_twice_is_one():
    def function(a, b):
        a["x"] = a["x"] + 1
        return b["x"] * 2

    scorer, table = poptorch.inferenceModel(function), {"x": ONE}
    assert_close(scorer(table, table), 2 * TWO)
    assert_close(scorer({"x": ONE}, {"x": ONE}), TWO)


def test_a_container_that_is_returned_is_the_callers_own():
    def function(state, log):
        state["total"] = state["total"] + 1
        log.append("called")
        return state, types.SimpleNamespace(log=log)

    scorer = poptorch.inferenceModel(function)
    for start in (ONE, TWO):
        state, log = {"total": start}, []
        result = scorer(state, log)
        assert result[0] is state and result[1].log is log and log == ["called"]
        assert_close(state["total"], start + 1)


def test_the_loss_may_be_returned_in_the_batch():
    def forward(self, sample):
        sample["error"] = self.fc(sample["x"]).square().mean()
        return sample

    model, x = Custom(forward), batch()[0]
    reference = copy.deepcopy(model)
    trainer = poptorch.trainingModel(model, optimizer=sgd(model.parameters()))
    expected = eager_step(lambda: reference({"x": x})["error"], sgd(reference.parameters()))
    assert_close(trainer({"x": x})["error"], expected)
    assert_close(model.state_dict(), reference.state_dict())


def test_a_size_that_is_stored_in_an_argument_stays_symbolic(traces):
    def function(state, x):
        state["rows"] += x.shape[0]
        return x * state["rows"]

    scorer, state = poptorch.inferenceModel(function), {"rows": 2}
    for rows, total in ((3, 5), (4, 9), (7, 16), (2, 18)):
        assert_close(scorer(state, torch.ones(rows)), torch.full((rows,), float(total)))
        assert type(state["rows"]) is int and state["rows"] == total
    assert len(traces) == 2


class Scaled(list):
    scale = 1.0


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


def scaled(scale):
    items = Scaled([ONE])
    items.scale = scale
    return items


def test_a_sequence_of_another_class_keeps_its_attributes():
    compiled = poptorch.inferenceModel(lambda items: items[0] * items.scale * len(items))
    for scale in (2.0, 3.0, 4.0, TWO):
        assert_close(compiled(scaled(scale)), ONE * scale)
    assert_close(compiled(Scaled([ONE])), ONE)


def test_sequences_of_other_classes_go_in_and_out_and_into_a_file(tmp_path):
    def function(pair, items):
        return Pair(pair[1] * items.scale, scaled(pair[0] + 2))

    first, second = (poptorch.inferenceModel(function) for _ in range(2))
    first(Pair(ONE, TWO), scaled(3.0))
    first.save(tmp_path / "model", export_model=False)
    second.loadExecutable(tmp_path / "model")
    for executor in (first, second):
        result = executor(Pair(ONE, TWO), scaled(3.0))
        assert (type(result), type(result[1])) == (Pair, Scaled)
        assert_close([result[0], result[1].scale], [3 * TWO, 3 * ONE])


@pytest.mark.parametrize("kind", [np.float32, np.float64, complex])
def test_the_sign_of_a_zero_counts(kind):
    compiled = poptorch.inferenceModel(lambda x, zero: x * math.copysign(1, zero.real))
    for sign in (1, -1, 1):
        assert_close(compiled(ONE, kind(sign * 0.0)), sign * ONE)
