"""The hand-written product, at each size where it changes its way."""

import pytest
import torch

import poptorch_like as poptorch

SIZES = {
    "each height": [(rows, 7, 19) for rows in range(1, 21)],
    "each depth": [(rows, depth, 33) for depth in range(2, 10) for rows in (1, 2, 6)],
    "several blocks": [
        (97, 321, 70),
        (203, 645, 130),
        (200, 2, 129),
        (192, 13, 1),
        (101, 512, 520),
    ],
}


@pytest.mark.parametrize("is_turned", [False, True])
@pytest.mark.parametrize("sizes", SIZES.values(), ids=list(SIZES))
def test_products_of_whole_numbers_are_exact(sizes, is_turned):
    def products(pairs):
        return [(a.mT if is_turned else a) @ b for a, b in pairs]

    def whole(*shape):
        return torch.randint(-4, 5, (2, *shape)).float()

    pairs = [(whole(k, m) if is_turned else whole(m, k), whole(k, n)) for m, k, n in sizes]
    found = poptorch.inferenceModel(products)(pairs)
    torch.testing.assert_close(found, products(pairs), rtol=0, atol=0)
