"""The operators of `torch.ops.poptorch` that programs call themselves."""

import torch
from torch import Tensor

from poptorch_like.options.errors import Error

_TYPES = {"FLOAT": torch.float32, "FLOAT16": torch.float16}


def push_name_scope(name: str) -> None:
    from poptorch_like.operations import NameScope  # It loads the compiler.

    NameScope(name).__enter__()


def pop_name_scope() -> None:
    from poptorch_like.operations import NameScope

    NameScope("").__exit__()


def internal_cast(self: Tensor, dtype: str) -> Tensor:
    if dtype not in _TYPES:
        raise Error(f"internal_cast takes one of {list(_TYPES)}, got {dtype!r}.")
    return self.to(_TYPES[dtype], copy=True)


_library = torch.library.Library("poptorch", "FRAGMENT")
for _function, _schema in {
    push_name_scope: "(str name) -> ()",
    pop_name_scope: "() -> ()",
    internal_cast: "(Tensor self, str dtype) -> Tensor",
}.items():
    _library.define(_function.__name__ + _schema)
    _library.impl(_function.__name__, _function, "CompositeImplicitAutograd")
