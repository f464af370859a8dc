"""`Options`: what a user asks of an executor, in PopTorch's chainable spelling."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import torch

from poptorch_like.options import config
from poptorch_like.options.debugging import DebuggingOptions, json_variable
from poptorch_like.options.enums import (
    ConnectionType,
    MeanReductionStrategy,
    OutputMode,
    SyncPattern,
)
from poptorch_like.options.errors import Error
from poptorch_like.options.group import checked, hint, positive, require
from poptorch_like.options.hints import JitOptions, PopartOptions, TensorLocationOptions
from poptorch_like.options.parallel import ParallelOptions, ReplicaGroups
from poptorch_like.options.precision import PrecisionOptions
from poptorch_like.options.settings import Settings
from poptorch_like.options.training import TrainingOptions

_OLD_NAMES = {"anchor_mode": "output_mode", "anchor_return_period": "output_return_period"}


class Options(DebuggingOptions, ParallelOptions):
    """Settings for `trainingModel`, `inferenceModel` and `DataLoader`. Setters chain."""

    _SETTERS: ClassVar = {
        "cache_dir": "enableExecutableCaching",
        "device_iterations": "deviceIterations",
        "execution_strategy": "setExecutionStrategy",
        "ipu_id": "useIpuId",
        "max_repeat_logs": "maxRepeatLogs",
        "model_name": "modelName",
        "random_seed": "randomSeed",
        "replication_factor": "replicationFactor",
        "use_model": "useIpuModel",
    }

    def __init__(self) -> None:
        super().__init__(
            device_iterations=1,
            replication_factor=1,
            output_mode=OutputMode.Default,
            output_return_period=1,
            connection_type=ConnectionType.Always,
            broadcast_buffers=True,
            strict=False,
            relax_optimizer_checks=False,
            auto_round_num_ipus=False,
            available_memory_proportion={},
            sync_pattern=SyncPattern.Full,
        )
        self.Jit = JitOptions()
        self.TensorLocations = TensorLocationOptions()
        self._Popart = PopartOptions()
        self.Training = TrainingOptions()
        self.Precision = PrecisionOptions()
        self.enableExecutableCaching(os.environ.get("POPTORCH_CACHE_DIR") or None)
        try:
            config.load_json(self, json_variable("POPTORCH_DEFAULT_OPTIONS"))
        except (AssertionError, AttributeError, TypeError, ValueError) as error:
            raise Error(f"POPTORCH_DEFAULT_OPTIONS holds a mistake: {error}") from None

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(_OLD_NAMES.get(name, name))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(_OLD_NAMES.get(name, name), value)

    def exists(self, name: str) -> bool:
        """Whether the option `name` has a value."""
        return super().exists(_OLD_NAMES.get(name, name))

    def set(self, **values: Any) -> Self:
        """Change options by the names of their attributes."""
        return super().set(**{_OLD_NAMES.get(name, name): value for name, value in values.items()})

    def loadFromFile(self, filepath: str | os.PathLike[str]) -> Self:
        """Apply a config file: one call on each line, such as `deviceIterations(4)`."""
        self._refuse_if_frozen()
        config.load_file(self, checked("loadFromFile", filepath, str, os.PathLike))
        return self

    def from_json(self, string: str) -> Self:
        """Apply a JSON object of setters, such as `{"Training.gradientAccumulation": 4}`."""
        config.load_json(self, checked("from_json", json.loads(string), dict))
        return self

    def deviceIterations(self, device_iterations: int) -> Self:
        """Run this many steps in each call."""
        return self._store(device_iterations=positive("deviceIterations", device_iterations))

    def replicationFactor(self, replication_factor: int) -> Self:
        """Run this many copies of the model, each on its own micro-batch."""
        return self._store(replication_factor=positive("replicationFactor", replication_factor))

    def outputMode(self, output_mode: OutputMode, output_return_period: int | None = None) -> Self:
        """Choose the micro-batches whose outputs a call returns."""
        checked("outputMode", output_mode, OutputMode)
        period = 1
        if output_mode == OutputMode.EveryN:
            require(output_return_period, "EveryN needs a return period above 0")
            period = positive("The EveryN return period", output_return_period or 0)
        return self._store(output_mode=output_mode, output_return_period=period)

    def returnOnly(self, *names: str | int) -> Self:
        """Return only these keys, fields or positions of the result, and compute no others.

        With `returnOnly("loss")`, a language model's logits never exist in full.
        """
        require(names, "returnOnly needs at least one name or position, such as 'loss'")
        return self._store(outputs=[checked("returnOnly", name, str, int) for name in names])

    def anchorMode(self, anchor_mode: OutputMode, anchor_return_period: int | None = None) -> Self:
        """PopTorch 2.3's name for `outputMode`."""
        return self.outputMode(anchor_mode, anchor_return_period)

    def defaultOutputMode(self) -> bool:
        """Whether the output mode is left to the wrapper."""
        return bool(self.output_mode == OutputMode.Default)

    defaultAnchorMode = defaultOutputMode

    def randomSeed(self, random_seed: int) -> Self:
        """Seed the compiled model's random draws, and torch's own at once."""
        fits = -(2**63) <= checked("randomSeed", random_seed, int) < 2**64
        require(fits, f"randomSeed must fit in 64 bits, got {random_seed}")
        self._store(random_seed=random_seed)
        torch.manual_seed(random_seed)
        return self

    def useDevices(self, names: Sequence[str]) -> Self:
        """Run on these devices, such as `["cuda:0", "cuda:1"]` or `["cpu"]`."""
        is_one = isinstance(names, str) or not isinstance(names, Iterable)
        listed: list[object] = [names] if is_one else list(names)
        require(listed, "useDevices needs at least one device, such as ['cpu']")
        names = [str(checked("useDevices", name, str, torch.device)) for name in listed]
        return self._store(devices=names)

    def enableExecutableCaching(self, path: str | os.PathLike[str] | None) -> Self:
        """Keep compiled executables in this folder. None turns the cache off."""
        checked("enableExecutableCaching", path, str, os.PathLike, type(None))
        return self._store(cache_dir=None if path is None else os.fspath(path))

    def useIpuModel(self, use_model: bool) -> Self:
        """True runs on the CPU, whatever the environment says."""
        return self._store(use_model=checked("useIpuModel", use_model, bool))

    def connectionType(self, connection_type: ConnectionType) -> Self:
        """Attach at compile time, at the first run, or never."""
        checked("connectionType", connection_type, ConnectionType)
        return self._store(connection_type=connection_type)

    def useOfflineIpuTarget(self, ipu_version: int = 2) -> Self:
        """Compile and export, but never run. Every `ipu_version` gives the same programs."""
        checked("useOfflineIpuTarget", ipu_version, int)
        return self._store(connection_type=ConnectionType.Never, ipu_version=ipu_version)

    def useIpuId(self, ipu_id: int) -> Self:
        """Run on the GPU of this number, if there is one. `useDevices` outranks it."""
        require(checked("useIpuId", ipu_id, int) >= 0, f"useIpuId counts from 0, got {ipu_id}")
        return self._store(ipu_id=ipu_id)

    def broadcastBuffers(self, broadcast_buffers: bool = True) -> Self:
        """Either way each replica keeps its own buffers, and the host sees replica 0's."""
        return self._store(broadcast_buffers=checked("broadcastBuffers", broadcast_buffers, bool))

    def updatableNamedBuffers(self, buffers: list[str]) -> Self:
        """Name the buffers that `copyNamedBuffersToDevice` uploads."""
        checked("updatableNamedBuffers", buffers, list, tuple)
        names = [checked("updatableNamedBuffers", name, str) for name in buffers]
        return self._store(updatable_named_buffers=names)

    def varyingDimensions(self, **arguments: int | Sequence[int] | Mapping[int, str]) -> Self:
        """Say which dimensions of which arguments vary, which saves the first static compilation.

        `varyingDimensions(x=1, mask={0: "batch", 1: "length"})`: dimensions that have the same
        name, or have none and are equal in the first call, are taken to stay equal.
        """
        found = {}
        for name, given in arguments.items():
            dims = checked("varyingDimensions", given, int, list, tuple, dict)
            dims = [dims] if isinstance(dims, int) else dims
            labels = dims if isinstance(dims, dict) else dict.fromkeys(dims)
            found[name] = {checked("varyingDimensions", dim, int): labels[dim] for dim in labels}
        return self._store(varying_dimensions=found)

    def strictMode(self, strict: bool = True) -> Self:
        """Raise where PopTorch would: changed arguments are an error, not a recompile."""
        return self._store(strict=checked("strictMode", strict, bool))

    def relaxOptimizerAttributesChecks(self, relax: bool = True) -> Self:
        """Log unexpected optimizer attributes at debug level instead of warning."""
        checked("relaxOptimizerAttributesChecks", relax, bool)
        return self._store(relax_optimizer_checks=relax)

    @hint
    def autoRoundNumIPUs(self, auto_round_num_ipus: bool = True) -> Self:
        """Reserve a power of two of IPUs."""
        checked("autoRoundNumIPUs", auto_round_num_ipus, bool)
        return self._store(auto_round_num_ipus=auto_round_num_ipus)

    @hint
    def setAvailableMemoryProportion(self, available_memory_proportion: dict[str, float]) -> Self:
        """Limit the scratch memory of each IPU, as in `{"IPU0": 0.3}`."""
        name, shares = "setAvailableMemoryProportion", {}
        for key, share in checked(name, available_memory_proportion, dict).items():
            require(re.fullmatch(r"IPU\d+", str(key)), f"{name} needs keys like IPU0, got {key!r}")
            shares[int(key.removeprefix("IPU"))] = checked(name, share, float, int)
        return self._store(available_memory_proportion=shares)

    @hint
    def syncPattern(self, sync_pattern: SyncPattern) -> Self:
        """How IPUs synchronise."""
        return self._store(sync_pattern=checked("syncPattern", sync_pattern, SyncPattern))

    @hint
    def enableStableNorm(self, enabled: bool) -> Self:
        """Norms are always computed in the stable way."""
        return self._store(stable_norm=checked("enableStableNorm", enabled, bool))

    def _resolved(
        self,
        training: bool,
        running_mean: bool = False,
        replica_groups: ReplicaGroups | None = None,
    ) -> Self:
        """A frozen copy whose output mode and name are the wrapper's defaults, unless chosen.

        An optimizer may force a `running_mean`, and `replica_groups` come from the executor.
        """
        resolved = self.clone()
        if replica_groups or self._replica_groups():
            resolved._store(replica_groups=replica_groups or {})
        if running_mean:
            resolved.Training.setMeanAccumulationAndReplicationReductionStrategy(
                MeanReductionStrategy.Running
            )
        if resolved.defaultOutputMode():
            resolved.outputMode(OutputMode.Final if training else OutputMode.All)
        if not resolved.exists("model_name"):
            resolved.modelName("training" if training else "inference")
        return resolved._freeze()

    def _check_wrapper(self, training: bool) -> None:
        if not training and self.Training.gradient_accumulation != 1:
            raise Error(
                "Gradient accumulation is for training only, but inferenceModel was given "
                f"Training.gradientAccumulation({self.Training.gradient_accumulation}).",
                fix="Use deviceIterations to run several micro-batches in one inference call.",
            )

    def _settings(self, training: bool) -> Settings:
        """The snapshot of resolved options, checked against each other."""
        self._check_wrapper(training)
        iterations = self.device_iterations
        period = self.output_return_period if self.output_mode == OutputMode.EveryN else 1
        anchors = self._anchors(self.output_mode, period)
        for each in (period, *(anchor.output_period for anchor in anchors)):
            if iterations % positive("The EveryN return period", each):
                raise Error(
                    f"The EveryN period {each} does not divide deviceIterations({iterations}).",
                    fix="Choose a period that divides it.",
                )
        group = self.Training
        return Settings(
            training=training,
            device_iterations=iterations,
            gradient_accumulation=group.gradient_accumulation,
            replication_factor=self.replication_factor,
            output_mode=self.output_mode,
            output_period=period,
            reduction=group.accumulation_and_replication_reduction_type,
            mean_strategy=group.meanAccumulationAndReplicationReductionStrategy,
            devices=self._device_names(),
            source_excludes=tuple(self.source_location_excludes),
            outputs=tuple(self.outputs) if self.exists("outputs") else (),
            precision=self.Precision._settings(group),
            parallel=self._parallel_settings(),
            anchors=anchors,
            synthetic_data=self.synthetic_data,
            module_namescope=self.module_namescope,
            records_gradient_norm=training and group._values.get("record_gradient_norm", False),
            sharded_from=self.TensorLocations._sharded_from() if training else None,
            cache_dir=self.cache_dir,
            profile_dir=self._profile_dir(),
            model_name=self.model_name,
            hints=tuple(self._hint_names()),
        )

    def _hint_names(self) -> list[str]:
        """`useIpuId` is a hint unless it chose a GPU."""
        if self.exists("ipu_id") and self._device_names() != (f"cuda:{self.ipu_id}",):
            return ["useIpuId", *super()._hint_names()]
        return super()._hint_names()

    def _device_names(self) -> tuple[str, ...] | None:
        if self.exists("devices"):
            return tuple(self.devices)
        switches = ("POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL")
        if self._values.get("use_model", any(os.environ.get(name) == "1" for name in switches)):
            return ("cpu",)
        if self.exists("ipu_id") and self.ipu_id < torch.cuda.device_count():
            return (f"cuda:{self.ipu_id}",)
        listed = os.environ.get("POPTORCH_DEVICES", "").replace(",", " ").split()
        return tuple(listed) or None
