"""`MixedPrecisionTrainer`: holds a loss scaler, and chooses a precision for each kind of work."""

import enum
from dataclasses import dataclass
from typing import Self

import torch

from poptorch_like._executors import is_compiled
from poptorch_like.optim.scaler import LossScaler
from poptorch_like.options import policy
from poptorch_like.options.errors import Error
from poptorch_like.options.log import warn

TensorCorePrecision = enum.Enum("TensorCorePrecision", ["FP16", "BF16", "TF32", "FP8"])
TensorCoreOperationType = enum.Enum("TensorCoreOperationType", ["GEMM", "Convolution", "Attention"])

_PEAK_RATES = {(9, 0): 1000e12, (8, 0): 312e12, (7, 5): 130e12, (7, 0): 125e12}
_OPERATIONS = {
    TensorCoreOperationType.GEMM: f"{policy.MATMULS} {policy.RECURRENT} linear einsum",
    TensorCoreOperationType.Convolution: policy.CONVOLUTIONS,
    TensorCoreOperationType.Attention: "scaled_dot_product_attention",
}
_DTYPES = {
    TensorCorePrecision.FP16: torch.float16,
    TensorCorePrecision.BF16: torch.bfloat16,
    TensorCorePrecision.TF32: torch.float32,
    TensorCorePrecision.FP8: torch.bfloat16,
}


@dataclass(frozen=True)
class TensorCoreInfo:
    """What a GPU's tensor cores can do. A field left at None follows the compute capability."""

    compute_capability: tuple[int, int] = (0, 0)
    supports_fp16: bool | None = None
    supports_int8: bool | None = None
    supports_bf16: bool | None = None
    supports_tf32: bool | None = None
    supports_sparse: bool | None = None
    supports_fp8: bool | None = None
    max_tensor_ops_per_second: float | None = None

    def __post_init__(self) -> None:
        level = tuple(self.compute_capability)
        since = {"fp16": (7, 0), "int8": (7, 5), "fp8": (9, 0)}
        since |= dict.fromkeys(("bf16", "tf32", "sparse"), (8, 0))
        derived: dict[str, float] = {f"supports_{k}": level >= first for k, first in since.items()}
        rates = (rate for first, rate in _PEAK_RATES.items() if level >= first)
        derived["max_tensor_ops_per_second"] = next(rates, 0.0)
        vars(self).update({k: value for k, value in derived.items() if vars(self)[k] is None})

    @classmethod
    def detect(cls) -> Self:
        """That of torch's current GPU, or of none."""
        return cls(torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0))


@dataclass
class TensorCoreConfig:
    """Only `auto_layout_optimization` acts: it switches precision selection. The rest are hints."""

    use_volta_cores: bool = True
    use_turing_cores: bool = True
    use_ampere_cores: bool = True
    use_hopper_cores: bool = False
    wmma_tile_m: int = 16
    wmma_tile_n: int = 16
    wmma_tile_k: int = 16
    auto_layout_optimization: bool = True
    use_tf32: bool = True
    sparsity_ratio: float = 0.0
    async_execution: bool = True


@dataclass(frozen=True)
class MixedPrecisionStats:
    current_loss_scale: float
    step_count: int
    successful_steps: int
    """The clean steps since the last overflow or growth interval."""
    average_loss_scale: float
    loss_scale_updates: int


class MixedPrecisionTrainer:
    """A controller, which runs no loop. `scaler` and `policy` go wherever those are accepted."""

    def __init__(
        self, tensor_core_info: TensorCoreInfo | None = None, config: TensorCoreConfig | None = None
    ) -> None:
        self.tensor_core_info = tensor_core_info or TensorCoreInfo.detect()
        self.config = config or TensorCoreConfig()
        self.scaler = LossScaler(65536.0, min_scale=1.0, max_scale=65536.0)
        self._has_warned = False

    def update_loss_scale(self, has_overflow: bool) -> None:
        """Report one step of an eager loop."""
        if is_compiled(self.scaler):
            raise Error(
                "The compiled step updates this trainer's loss scale itself.",
                fix="Remove the call to update_loss_scale, and read get_statistics().",
            )
        self.scaler.update(has_overflow)

    def get_loss_scale(self) -> float:
        return self.scaler.scale

    def get_statistics(self) -> MixedPrecisionStats:
        state, scale = self.scaler.state, self.scaler.scale
        steps = int(state["steps"])
        average = float(state["scale_sum"]) / steps if steps else scale
        return MixedPrecisionStats(scale, steps, int(state["good_steps"]), average, steps)

    def select_optimal_precision(
        self, operation_type: TensorCoreOperationType
    ) -> TensorCorePrecision:
        if not isinstance(operation_type, TensorCoreOperationType):
            raise ValueError(f"Pass a poptorch.TensorCoreOperationType, not {operation_type!r}.")
        preferred, fallback = {
            "GEMM": (("BF16", "FP16"), "TF32"),
            "Convolution": (("TF32",), "FP16"),
            "Attention": (("FP8", "BF16"), "FP16"),
        }[operation_type.name]
        if not self.config.auto_layout_optimization:
            return TensorCorePrecision.FP16
        info = self.tensor_core_info
        supported = (name for name in preferred if getattr(info, f"supports_{name.lower()}"))
        return TensorCorePrecision[next(supported, fallback)]

    @property
    def policy(self) -> policy.Policy:
        """Apex's O1 preset, with each kind of operation in its selected precision."""
        chosen = {kind: self.select_optimal_precision(kind) for kind in TensorCoreOperationType}
        if TensorCorePrecision.FP8 in chosen.values() and not self._has_warned:
            self._has_warned = True
            warn("There are no FP8 kernels here, so attention runs in BF16.")
        preset = policy.o1_policy()
        dtypes = {op: _DTYPES[chosen[k]] for k, ops in _OPERATIONS.items() for op in ops.split()}
        return policy.Policy(fp32=preset.fp32, promote=preset.promote, dtypes=dtypes)
