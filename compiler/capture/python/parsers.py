"""The parsers by which users teach `flatten` containers of their own."""

import abc
from collections.abc import Iterator
from typing import Any

import torch

from poptorch_like.options.errors import Error


class ICustomArgParser(abc.ABC):
    """Teaches the wrappers a container of your own. See `registerCustomArgParser`."""

    @abc.abstractmethod
    def yieldTensors(self, struct: Any) -> Iterator[torch.Tensor]:
        """Yield each tensor in `struct`, always in the same order."""

    @abc.abstractmethod
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[torch.Tensor]) -> Any:
        """A container like `original_structure` that holds the next tensors instead."""


_parsers: dict[type, ICustomArgParser] = {}


def registerCustomArgParser(arg_data_type: type, parser: ICustomArgParser | None) -> None:
    """Use `parser` for this type and its subclasses. None unregisters it."""
    if parser is None:
        _parsers.pop(arg_data_type, None)
    elif isinstance(parser, ICustomArgParser):
        _parsers[arg_data_type] = parser
    else:
        raise Error(f"The parser must be an instance of ICustomArgParser, got {parser!r}.")


def parser_for(kind: type) -> ICustomArgParser | None:
    """The parser of this class, or else of the nearest base that has one."""
    if not _parsers:  # Every call asks this for each container in its arguments.
        return None
    return next((_parsers[base] for base in kind.__mro__ if base in _parsers), None)
