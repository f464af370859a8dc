"""The part of `Options` that concerns looking into a step: anchors, profiles and logs."""

import json
import os
from typing import Any, Self

from poptorch_like.options.enums import OutputMode
from poptorch_like.options.errors import Error
from poptorch_like.options.group import OptionGroup, checked, hint, positive
from poptorch_like.options.settings import Anchor

Folder = str | os.PathLike[str]


def json_variable(name: str) -> dict[str, Any]:
    """The JSON object in an environment variable; empty if it is unset."""
    text = os.environ.get(name, "").strip() or "{}"
    try:
        found = json.loads(text)
    except ValueError:
        found = None
    if not isinstance(found, dict):
        raise Error(f"{name} holds {text!r}.", fix='Give a JSON object, as in {"key": "value"}.')
    return found


def is_on(value: object) -> bool:
    """Whether a switch in such an object is on. Poplar spells it as a string."""
    return str(value).lower() == "true"


class DebuggingOptions(OptionGroup):
    """A base of `Options`."""

    def __init__(self, **defaults: Any) -> None:
        super().__init__(
            **defaults,
            anchored_tensors={},
            log_cycle_count=False,
            log_dir=".",
            max_repeat_logs=4,
            module_namescope=True,
            show_compilation_progress_bar=True,
            source_location_excludes=[],
            synthetic_data=False,
        )

    def anchorTensor(
        self,
        short_name: str,
        long_name: str,
        output_mode: OutputMode | None = None,
        output_return_period: int = 1,
        *,
        anchor_mode: OutputMode | None = None,
        anchor_return_period: int | None = None,
    ) -> Self:
        """Keep the tensor `long_name` for `getAnchoredTensor(short_name)`.

        It follows the model's output mode unless given its own. `anchor_mode` and
        `anchor_return_period` are PopTorch 2.3's names for the two arguments before them.
        """
        checked("anchorTensor's short name", short_name, str)
        checked("anchorTensor's long name", long_name, str)
        mode = output_mode if anchor_mode is None else anchor_mode
        checked("anchorTensor's output mode", mode, OutputMode, type(None))
        period = output_return_period if anchor_return_period is None else anchor_return_period
        period = positive("The EveryN return period", period) if mode == OutputMode.EveryN else 1
        entry = [long_name, mode is None, mode, period]
        return self._store(anchored_tensors=self.anchored_tensors | {short_name: entry})

    def enableProfiling(self, profile_dir: Folder | None = None) -> Self:
        """Write a profile and the ONNX programs to `<profile_dir>/<model name>/`."""
        checked("enableProfiling", profile_dir, str, os.PathLike, type(None))
        return self._store(profile_dir=os.fspath(profile_dir or "."))

    def modelName(self, name: str) -> Self:
        """Name the profile's folder. The default is "training" or "inference"."""
        return self._store(model_name=checked("modelName", name, str))

    def enableSyntheticData(self, enabled: bool) -> Self:
        """Feed noise instead of the inputs, to time a step without its transfers."""
        return self._store(synthetic_data=checked("enableSyntheticData", enabled, bool))

    def logCycleCount(self, log_cycle_count: bool) -> Self:
        """Time each run, for `cycleCount`."""
        return self._store(log_cycle_count=checked("logCycleCount", log_cycle_count, bool))

    def showCompilationProgressBar(self, show: bool = True) -> Self:
        """Show a compile's steps: as a bar on a terminal, and elsewhere once it proves slow."""
        checked("showCompilationProgressBar", show, bool)
        return self._store(show_compilation_progress_bar=show)

    def disableModuleNamescope(self) -> Self:
        """Leave the module's path out of the names of nodes and tensors."""
        return self._store(module_namescope=False)

    def sourceLocationExcludes(self, excludes: list[str]) -> Self:
        """Skip files whose path holds one of these when an error names the user's line."""
        checked("sourceLocationExcludes", excludes, list, tuple)
        parts = [checked("sourceLocationExcludes", part, str) for part in excludes]
        return self._store(source_location_excludes=parts)

    def appendToLocationExcludes(self, *excludes: str) -> Self:
        """Add to `sourceLocationExcludes`."""
        return self.sourceLocationExcludes([*self.source_location_excludes, *excludes])

    @hint
    def logDir(self, log_dir: Folder) -> Self:
        """Where PopTorch's backend writes its logs."""
        return self._store(log_dir=os.fspath(checked("logDir", log_dir, str, os.PathLike)))

    @hint
    def maxRepeatLogs(self, max_lines: int | None) -> Self:
        """How often PopTorch repeats a log line. None is without limit."""
        return self._store(max_repeat_logs=checked("maxRepeatLogs", max_lines, int, type(None)))

    def _anchors(self, model_mode: OutputMode, model_period: int) -> tuple[Anchor, ...]:
        return tuple(
            Anchor(short, name, model_mode, model_period)
            if mode in (None, OutputMode.Default)
            else Anchor(short, name, mode, period)
            for short, (name, _, mode, period) in self.anchored_tensors.items()
        )

    def _profile_dir(self) -> str | None:
        """The environment outranks `enableProfiling`."""
        engine = json_variable("POPLAR_ENGINE_OPTIONS")
        if not (self.exists("profile_dir") or is_on(engine.get("autoReport.all"))):
            return None
        return str(engine.get("autoReport.directory", self._values.get("profile_dir", ".")))
