"""Gives the blocks that a trace opens their stage, IPU and phase."""

from poptorch_like.ops import context
from poptorch_like.ops.ir import Site
from poptorch_like.options.enums import AutoStage
from poptorch_like.options.errors import Error, SourceLine
from poptorch_like.options.group import require
from poptorch_like.options.parallel import ParallelSettings
from poptorch_like.options.strategies import Mode


class Sites:
    def __init__(self, settings: ParallelSettings) -> None:
        self._settings, self._strategy = settings, settings.strategy
        self._site = Site()
        self._known: dict[str, Site] = {}
        self._noted = False

    def here(self, source: SourceLine | None, in_model: bool) -> Site:
        """The site of an operation of the forward pass."""
        blocks = context.blocks() or context.Blocks()
        for block, ipu in blocks.opened[self._site.visit :]:
            site = self._known[block] = self._resolve(block, ipu, source)
            self._site = site._replace(visit=self._site.visit + 1)
        if blocks.is_closed and in_model and not self._noted:
            self._noted = True
            self._settings.note_portability(
                f"No active Block: an operation follows the end of block {self._site.block!r}.",
                "Move it into a block.",
                source,
            )
        return self._site

    def _resolve(self, block: str, ipu: int | None, source: SourceLine | None) -> Site:
        earlier = self._known.get(block)
        if ipu is None and earlier is not None:
            return earlier
        if self._strategy.stages:
            return self._listed(block, ipu, source)
        if self._strategy.auto_stage == AutoStage.AutoIncrement:
            stage = earlier.stage if earlier else len(self._known) + 1
            return Site(0, block, stage, stage if ipu is None else ipu)
        require(
            ipu is not None,
            f"Block {block!r} has no ipu_id, which AutoStage.SameAsIpu needs. Give it one, or use "
            "setExecutionStrategy(PipelinedExecution(AutoStage.AutoIncrement)).",
        )
        return Site(0, block, ipu or 0, ipu or 0)

    def _listed(self, block: str, ipu: int | None, source: SourceLine | None) -> Site:
        numbers = {
            name: i for i, stage in enumerate(self._strategy.stages) for name in stage.blocks
        }
        require(block in numbers, f"Unknown Block {block!r}; the strategy lists {list(numbers)}")
        stage = self._strategy.stages[numbers[block]]
        ipu = next(choice for choice in (stage.ipu, ipu, numbers[block]) if choice is not None)
        if self._strategy.mode == Mode.PARALLEL_PHASES and (ipu - stage.phase) % 2:
            raise Error(
                f"Block {block!r} of phase {stage.phase} is on IPU {ipu}, but even phases must run "
                "on even IPUs, and odd phases on odd ones.",
                source,
                f"Choose its IPU with strategy.phase({stage.phase}).ipus(...).",
            )
        return Site(0, block, numbers[block], ipu, stage.phase)
