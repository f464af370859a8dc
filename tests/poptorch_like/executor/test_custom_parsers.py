"""Containers that are taught with `registerCustomArgParser`."""

import dataclasses

import pytest
import torch
from torch.testing import assert_close

import poptorch_like as poptorch
from poptorch_like import Options

ONE = torch.ones(2)


@dataclasses.dataclass
class Box:
    content: torch.Tensor
    gain: int = 1
    label: str = ""


class BoxParser(poptorch.ICustomArgParser):
    """Passes the gain on, and leaves the label out."""

    def yieldTensors(self, struct):
        yield struct.content

    def reconstruct(self, original_structure, tensor_iterator):
        return Box(next(tensor_iterator), original_structure.gain)


@pytest.fixture
def boxes():
    poptorch.registerCustomArgParser(Box, BoxParser())
    yield
    poptorch.registerCustomArgParser(Box, None)


def unbox(box):
    return box.content * box.gain


@pytest.mark.usefixtures("boxes")
def test_a_constant_that_a_parser_passes_on_is_followed(traces):
    scorer = poptorch.inferenceModel(unbox)
    for box in (Box(ONE, 2, "a"), Box(-ONE, 2, "b"), Box(ONE, 3), Box(ONE, 2)):
        assert_close(scorer(box), unbox(box))
    assert len(traces) == 2
    strict = poptorch.inferenceModel(unbox, Options().strictMode())
    strict(Box(ONE, 2))
    with pytest.raises(poptorch.Error, match=r"box.*gain.*expected 2 but got 3"):
        strict(Box(ONE, 3))


@pytest.mark.usefixtures("boxes")
def test_a_registered_type_is_loaded_ahead_and_rebatched():
    source = [Box(rows, 2) for rows in torch.arange(6).view(3, 2)]
    accessor = poptorch.AsynchronousDataAccessor(source, rebatched_size=3)
    assert [unbox(box).tolist() for box in accessor] == [[0, 2, 4], [6, 8, 10]]
