"""The casting policy: which operations run in which precision. Every autocast API builds one."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

Entry = str | type[nn.Module]
"""An operation's name, or a module class."""

_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "pow": "pow", "matmul": "matmul"}
_ARITHMETIC |= {"div": "div", "truediv": "div"}
_SPELLINGS = {
    **{f"__{side}{op}__": name for op, name in _ARITHMETIC.items() for side in ("", "r")},
    **{f"__i{op}__": f"{name}_" for op, name in _ARITHMETIC.items()},
    **{f"__{op}__": op for op in ("eq", "ne", "lt", "le", "gt", "ge")},
    **dict.fromkeys(("rsub", "subtract"), "sub"),
    **dict.fromkeys(("divide", "true_divide"), "div"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    **dict.fromkeys(("linalg_norm", "linalg_vector_norm"), "norm"),
    "multiply": "mul",
    "linalg_matmul": "matmul",
    "linalg_cross": "cross",
    "vdot": "dot",
}
_ALSO_COUNTS_AS = {"linear": ("addmm", "matmul")}
_LISTS = ("fp16", "fp32", "promote", "demote")


def op_name(function: object) -> str:
    """One name for all spellings of an operation: `torch.mul`, `Tensor.mul` and `*` are "mul"."""
    name = getattr(function, "__name__", "").partition(".")[0].removeprefix("special_")
    return _SPELLINGS.get(name, name)


@dataclass(frozen=True)
class Casting:
    """A policy, frozen."""

    dtypes: tuple[tuple[Entry, torch.dtype], ...] = ()
    """What these always run in."""
    if_mixed: tuple[tuple[Entry, torch.dtype], ...] = ()
    """What these run in when their inputs differ."""
    low: torch.dtype = torch.float16
    refused: tuple[str, ...] = ()
    """Operations that are an error on a half tensor."""

    @functools.cached_property
    def _tables(self) -> tuple[dict[Entry, torch.dtype], dict[Entry, torch.dtype]]:
        return dict(self.if_mixed), dict(self.dtypes)

    @functools.cached_property
    def classes(self) -> tuple[type[nn.Module], ...]:
        return tuple(key for table in self._tables for key in table if not isinstance(key, str))

    def dtype_for(self, name: str, inside: Iterable[Entry], mixed: bool) -> torch.dtype | None:
        """The dtype of operation `name`, called `inside` modules of these listed classes."""
        for entry in (name, *_ALSO_COUNTS_AS.get(name, ()), *inside):
            for table in self._tables[not mixed :]:
                if entry in table:
                    return table[entry]
        return None


class Policy:
    """Four lists of torch functions and module classes, and the half dtype that `fp16` means.

    `fp16` and `fp32` entries always get inputs of that precision. `promote` entries widen mixed
    inputs and `demote` entries narrow them. `dtypes` gives single entries a dtype of their own.
    """

    def __init__(
        self,
        fp16: Iterable[Any] | None = None,
        fp32: Iterable[Any] | None = None,
        promote: Iterable[Any] | None = None,
        demote: Iterable[Any] | None = None,
        *,
        dtype: torch.dtype = torch.float16,
        dtypes: Mapping[Any, torch.dtype] | None = None,
    ) -> None:
        self.fp16, self.fp32 = _listed("fp16", fp16), _listed("fp32", fp32)
        self.promote, self.demote = _listed("promote", promote), _listed("demote", demote)
        self.dtype, self.dtypes = dtype, dict(dtypes or {})
        self.frozen()

    def frozen(self) -> Casting:
        """The lists as they are now, validated."""
        halves = (torch.float16, torch.bfloat16)
        if self.dtype not in halves:
            raise ValueError(f"A policy's dtype is {self.dtype}: use torch.float16 or bfloat16.")
        if wrong := set(self.dtypes.values()) - {*halves, torch.float32}:
            raise ValueError(f"A policy's dtypes has {wrong}: use float16, bfloat16 or float32.")
        always = self._table(fp16=self.dtype, fp32=torch.float32)
        always |= {_entry("dtypes", item): dtype for item, dtype in self.dtypes.items()}
        if_mixed = self._table(promote=torch.float32, demote=self.dtype)
        return Casting(tuple(always.items()), tuple(if_mixed.items()), self.dtype)

    def __repr__(self) -> str:
        sizes = (f"{len(getattr(self, key))} {key}" for key in _LISTS)
        return f"<Policy for {self.dtype}: {', '.join(sizes)}>"

    def __getstate__(self) -> dict[str, Any]:
        """Many torch functions cannot be pickled, but their names can."""
        named = {key: [_entry(key, item) for item in getattr(self, key)] for key in _LISTS}
        dtypes = {_entry("dtypes", item): dtype for item, dtype in self.dtypes.items()}
        return vars(self) | named | {"dtypes": dtypes}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Policy":
        lists = (self.fp16, self.fp32, self.promote, self.demote)
        return Policy(*lists, dtype=self.dtype, dtypes=self.dtypes)

    def _table(self, **lists: torch.dtype) -> dict[Entry, torch.dtype]:
        table: dict[Entry, torch.dtype] = {}
        for key, dtype in lists.items():
            for entry in (_entry(key, item) for item in getattr(self, key)):
                if table.setdefault(entry, dtype) != dtype:
                    raise ValueError(f"{entry} is in both {' and '.join(lists)}: keep it in one.")
        return table


def _listed(key: str, items: Iterable[Any] | None) -> list[Any]:
    if items is not None and (isinstance(items, str) or not isinstance(items, Iterable)):
        raise ValueError(f"A policy's {key} must be a list: write {key}=[...], not {items!r}.")
    return list(items or ())


def is_torch_function(item: object) -> bool:
    owner = getattr(item, "__objclass__", item)
    in_torch = (getattr(owner, "__module__", None) or "").partition(".")[0] == "torch"
    return in_torch and callable(item) and not isinstance(item, type | nn.Module)


def _entry(key: str, item: Any) -> Entry:
    if isinstance(item, type) and issubclass(item, nn.Module):
        return item
    if is_torch_function(item):
        return op_name(item)
    spaces = (torch, torch.Tensor, nn.functional, torch.ops.aten)
    if isinstance(item, str) and any(hasattr(space, item) for space in spaces):
        return _SPELLINGS.get(item, item)
    raise ValueError(
        f"{item!r} cannot be in a policy's {key}. List torch functions, such as torch.matmul, or "
        "module classes, such as nn.Linear. For a function of your own, use amp.half_function."
    )


def _of_torch(names: str) -> list[Any]:
    return [getattr(torch, name) for name in names.split()]


CONVOLUTIONS = "conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d"
MATMULS = "addbmm addmm addmv addr baddbmm bmm matmul mm mv"
RECURRENT = "lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell"

default_fp16 = [*_of_torch(f"{MATMULS} chain_matmul {CONVOLUTIONS} convolution"), nn.Conv2d]
default_fp32: list[Any] = []
default_promote = _of_torch(
    "addcdiv addcmul atan2 bilinear cat cross dot equal index_put stack tensordot"
)
default_demote: list[Any] = []
default = Policy(default_fp16, default_fp32, default_promote, default_demote)
"""PopTorch's preset."""

O1_MATHS = (
    "acos asin cosh sinh tan erfinv exp expm1 log log2 log10 reciprocal rsqrt pow cumprod cumsum "
    "dist norm renorm prod std sum var"
)
_O1_LAYERS = (
    "softmax log_softmax softmin softplus gelu layer_norm group_norm rms_norm local_response_norm "
    "normalize cosine_similarity interpolate grid_sample cross_entropy kl_div "
    "binary_cross_entropy binary_cross_entropy_with_logits"
)
_O1_LOSSES = (
    "nll poisson_nll l1 smooth_l1 mse ctc cosine_embedding hinge_embedding margin_ranking "
    "multi_margin multilabel_margin multilabel_soft_margin soft_margin triplet_margin"
)


def o1_policy() -> Policy:
    """Apex's preset."""
    low = f"{CONVOLUTIONS} {MATMULS} {RECURRENT} linear prelu scaled_dot_product_attention einsum"
    return Policy(
        fp16=low.split(),
        fp32=[*f"{O1_MATHS} {_O1_LAYERS}".split(), *(f"{x}_loss" for x in _O1_LOSSES.split())],
        promote=[
            *("add", "sub", "mul", "div", "addcdiv", "addcmul", "atan2", "cross", "bilinear"),
            *("dot", "eq", "ne", "lt", "le", "gt", "ge", "equal", "cat", "stack"),
        ],
    )
