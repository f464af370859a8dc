"""The module in which PopTorch defines its executor. Importing it adds the private attributes."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from poptorch_like.executor.executor import PoplarExecutor

_ATTRIBUTES: dict[str, Callable[[PoplarExecutor], Any]] = {
    "_executable": attrgetter("_latest"),
    "_options": attrgetter("options"),
    "_user_model": attrgetter("_model.root"),
    # Optimum destroys an executor whose inputs are of another size. Here it can take any size.
    "_executable_inputs": lambda executor: None,
}
for _name, _getter in _ATTRIBUTES.items():
    setattr(PoplarExecutor, _name, property(_getter))
