"""What each operation means: lowering rules, decompositions, marks and update rules."""

import importlib
from typing import Any

# PopTorch defines these in its `ops` module, and programs import them from there.
_POPTORCH_NAMES = {
    *("Attribute", "BeginBlock", "Block", "BlockFunction", "CPU", "MultiConv", "NameScope"),
    *("cond", "ctc_beam_search_decoder", "custom_op", "dynamic_slice", "dynamic_update"),
    *("for_loop", "fps", "identity_loss", "ipu_print_tensor", "nearest", "nop"),
    *("recomputationCheckpoint", "removeBlocks", "serializedMatMul", "set_available_memory"),
    *("set_overlap_for_input", "set_overlap_for_output"),
}


def __getattr__(name: str) -> Any:
    if name in _POPTORCH_NAMES:
        return getattr(importlib.import_module("poptorch_like"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
