import math
import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import torch_core as tc


def test_tensor():
    assert tc.tensor(1, 2, 3).tolist() == tc.tensor((1, 2, 3)).tolist() == [1, 2, 3]
    assert_close(tc.tensor([]), torch.tensor(0))
    array = np.ones(3)
    assert tc.tensor(tc.tensor(array)).data_ptr() == tc.np_address(array)
    assert tc.np_address(array[1:]) == tc.np_address(array) + 8
    with pytest.warns(UserWarning, match="int32"):
        assert tc.tensor(array.astype(np.int32)).dtype == torch.int64


@pytest.mark.parametrize(
    ("given", "expected"), [(np.float64, torch.float32), (np.uint8, torch.int64), (np.bool_, None)]
)
def test_the_dtype_for_a_model(given, expected):
    assert tc.model_type(given) == expected
    assert_close(tc.np2model_tensor(np.ones(2, given)), torch.ones(2, dtype=expected or torch.bool))


def test_to_numpy():
    array = tc.to_np(torch.tensor([1.5], dtype=torch.bfloat16, requires_grad=True))
    assert (array.dtype, array.tolist()) == (np.float32, [1.5])
    assert tc.tensor__array__(torch.tensor([1.5]), np.int8).tolist() == [1]
    assert tc.tensor__array__(torch.tensor([1.5])).dtype == np.float32


def test_try_int():
    results = [tc.try_int(o) for o in (2.7, np.array(2.7), torch.tensor(2.7), np.float32(2))]
    assert [(type(result), result) for result in results] == [(int, 2)] * 4
    for other in ("2", b"2", [2], np.array([2]), torch.tensor([2]), None, math.nan, math.inf):
        assert tc.try_int(other) is other


def test_indexing():
    x = torch.tensor([[1, 2], [3, 4]])
    assert tc.trange_of("abc").tolist() == [0, 1, 2]
    assert tc.grab_idx(x, 1).tolist() == [3, 4]
    assert [part.tolist() for part in tc.grab_idx((x, -x), 1, False)] == [[2, 4], [-2, -4]]
    assert [part.tolist() for part in tc.flatten_check(x.T, x)] == [[1, 3, 2, 4], [1, 2, 3, 4]]
    with pytest.raises(AssertionError, match=r"4 .* 2"):
        tc.flatten_check(x, x[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_logit_is_finite_at_the_ends(dtype):
    x = torch.tensor([0, 0.25, 0.5, 1], dtype=dtype)
    # The float32 nearest to 1 - 1e-7 is 1 - 2**-23.
    expected = torch.tensor([-math.log(1e7), -math.log(3), 0, math.log(2**23)], dtype=dtype)
    assert_close(tc.logit(x), expected)
    assert_close(poptorch.inferenceModel(tc.logit)(x), expected)
    assert tc.logit_(x) is x
    assert_close(x, expected)


def test_logit_in_place_has_a_gradient():
    x = torch.tensor(0.25, requires_grad=True)
    tc.logit_(x.clone()).backward()
    assert x.grad.item() == pytest.approx(1 / (0.25 * 0.75))


@pytest.mark.parametrize(("convert", "dtype"), [(tc.to_half, "half"), (tc.to_float, "float")])
def test_conversion_descends_and_spares_indices(convert, dtype):
    one, index, flag = torch.ones(1).double(), torch.ones(1).short(), torch.ones(1).bool()
    expected = getattr(one, dtype)()
    for run in (convert, poptorch.inferenceModel(lambda batch: convert(batch))):
        result = run((one, {"index": index, "flag": flag}))
        assert type(result) is list
        assert_close(result, [expected, {"index": index, "flag": expected}])
    assert convert(["text", None]) == ["text", None]


def test_flatten_check_compiles():
    x = torch.tensor([[1.0, 2], [3, 4]])
    run = poptorch.inferenceModel(lambda a, b: torch.sub(*tc.flatten_check(a.T, b)))
    assert run(x, x).tolist() == [0, 1, -1, 0]


def test_moving_batches(monkeypatch):
    x = torch.ones(2, requires_grad=True)
    halved, target = tc.batch_to_half((x, x))
    assert halved.dtype == torch.float16
    assert target is tc.to_cpu({"x": (x,)})["x"][0] is x
    assert not tc.to_detach([x])[0].requires_grad
    assert tc.to_detach(x.to("meta"), cpu=False).is_meta
    monkeypatch.setattr(tc.defaults, "device", "meta")
    assert tc.to_device([x], None)[0].device == tc.defaults.device == torch.device("meta")
    assert tc.to_device(x, "cpu") is x


def test_items_are_collated():
    items = [(tc.ItemBase(torch.full((2,), i)), i) for i in range(2)]
    assert tc.to_data(items)[1][0] is items[1][0].data
    assert [part.tolist() for part in tc.data_collate(items)] == [[[0, 0], [1, 1]], [0, 1]]


def test_single_draws_come_from_pythons_generator():
    random.seed(0)
    twin = random.Random(0)
    assert tc.uniform(2, 4) == 2 + 2 * twin.random()
    assert tc.log_uniform(1, 100) == pytest.approx(100 ** twin.random())
    assert tc.rand_bool(0.5) is (twin.random() < 0.5)
    assert tc.uniform(3) == 3
    assert {tc.uniform_int(1, 3) for _ in range(60)} == {1, 2, 3}
    twin.setstate(random.getstate())
    scorer = poptorch.inferenceModel(lambda x: x * tc.uniform(0, 1))
    for _ in range(2):
        assert scorer(torch.ones(1)).item() == pytest.approx(twin.random())


def test_draws_of_tensors():
    quartiles = torch.tensor([0, 0.25, 0.5, 0.75, 1])
    assert_close(tc.uniform(2, 3, 4000).quantile(quartiles), 2 + quartiles, atol=0.03, rtol=0)
    exponents = tc.log_uniform(1, 10, (40, 100)).log10()
    assert_close(exponents.quantile(quartiles), quartiles, atol=0.03, rtol=0)
    assert tc.rand_bool(0.2, 4000).sum().item() == pytest.approx(800, abs=100)
    assert_close(tc.uniform_int(1, 3, [6, 10]).unique(), torch.tensor([1, 2, 3]))


def test_np_func():
    clipped = tc.np_func(np.clip)(torch.arange(4.0, requires_grad=True), 1, a_max=torch.tensor(2.0))
    assert_close(clipped, torch.tensor([1.0, 1, 2, 2]))


def test_set_all_seed():
    def draws(seed):
        tc.set_all_seed(seed)
        return random.random(), np.random.rand(), torch.rand(()).item()

    assert draws(1) == draws(1)
    assert all(a != b for a, b in zip(draws(1), draws(2), strict=True))
