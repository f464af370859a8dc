"""Marks the gaps that only the oldest supported torch has."""

import pytest
import torch


def fails_on_oldest_torch(reason):
    return pytest.mark.xfail(torch.__version__ < "2.12", reason=reason, raises=AssertionError)


def recompiling_on_oldest_torch(*values, **keywords):
    """A case whose results are right there, but which compiles more often."""
    mark = fails_on_oldest_torch("torch 2.11 fixes a size that later versions leave free")
    return pytest.param(*values, marks=mark, **keywords)
