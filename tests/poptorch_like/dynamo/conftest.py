import logging

import pytest
import torch

from poptorch_like.dynamo import region
from poptorch_like.options.log import logger


@pytest.fixture(autouse=True)
def _one_thread():
    """On such small tensors, further OpenMP threads would only spin beside other tests."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def _forgetful_dynamo():
    """Dynamo remembers a function's sizes and counts its compilations, whoever called it."""
    torch.compiler.reset()
    region._log_once.cache_clear()


class _Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())

    def starting(self, text):
        return [line for line in self.lines if line.startswith(text)]

    @property
    def compilations(self):
        return len(self.starting("Compiled the graph"))

    @property
    def left_to_torch(self):
        return self.starting("torch runs")


@pytest.fixture
def log():
    handler, level = _Lines(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield handler
    logger.removeHandler(handler)
    logger.setLevel(level)
