"""The names of an executable's slots. A program's inputs and outputs are named after them."""

from poptorch_like.ops.aten.rng import POSITION, RANDOM

__all__ = ["FAULT", "LOSS_SCALE", "MAX_GRAD_NORM", "POSITION", "RANDOM"]

FAULT = "fault"
"""0, or the number of the first check that failed since the host last cleared it."""
INPUT = "input/"
WRITTEN = "written/"
HAS_GRADIENTS = "gradient/<flags>"
"""Tells the backward program of a region which outputs have gradients."""
ACTIVATION = "activation/"
"""Starts the names of the slots through which a micro-batch's programs hand values on."""
LOSS_SCALE = "hyper/loss_scaling"
MAX_GRAD_NORM = "hyper/max_grad_norm"
CLIP_THRESHOLD = "hyper/clip_threshold"
SMOOTHING = "hyper/smoothing"
MASTER, AVERAGE = "<master>", "<average>"
"""The keys of the moments that are a weight's float32 master and its moving average."""
STARTED = "<started>"
"""The key of the flag that a weight has been updated, if only a branch of `cond` uses it."""
APPLIES = "applies"
"""Tells the host whether an update is due: no check has failed, and no gradient overflowed."""
GRADIENT_NORM = "gradient_norm"
"""The joint norm of the last update's gradients, before they were clipped."""
COUNTS = "counts"
"""For each size that depends on the data: its value, whether it broke an assumption, its unit."""
GRADIENT, UPDATED = "Gradient___", "UpdatedVar___"
"""What PopTorch puts before a tensor's name."""


def input_(index: int) -> str:
    return f"{INPUT}{index}"


def output(index: int) -> str:
    return f"output/{index}"


def true_shape(slot: str) -> str:
    """The shape of a result whose sizes depend on the data."""
    return f"shape/{slot}"


def written_input(index: int) -> str:
    """An input after forward wrote to it."""
    return f"{WRITTEN}{index}"


def stored(index: int) -> str:
    """A tensor that forward puts into Python's state."""
    return f"stored/{index}"


def anchor(index: int) -> str:
    return f"anchor/{index}"


def printed(index: int) -> str:
    return f"print/{index}"


def host_step(index: int) -> str:
    """A call of Python. The names of its slots start with this."""
    return f"host/{index}"


def activation(name: str) -> str:
    """The output of a trace that an anchor asks for by `name`."""
    return f"tensor/{name}"


def spellings(name: str) -> tuple[str, str]:
    """A tensor's name as given, and without the `model.` that PopTorch 2.3 adds."""
    prefix = next((each for each in (GRADIENT, UPDATED) if name.startswith(each)), "")
    return name, prefix + name.removeprefix(prefix).removeprefix("model.")


def weight(name: str) -> str:
    """A parameter or a buffer."""
    return f"weight/{name}"


def working(name: str) -> str:
    """A weight after forward wrote to it, until the update commits it."""
    return f"working/{name}"


def gradient(name: str) -> str:
    return f"gradient/{name}"


def output_gradient(index: int) -> str:
    return gradient(output(index))


def is_of_backward(slot: str) -> bool:
    """Whether only the backward program of a region has this slot."""
    return slot.startswith(gradient(""))


def uses(name: str) -> str:
    """Accumulates like a gradient: 1 for each micro-batch whose branches of `cond` use a weight."""
    return gradient(f"<uses>/{name}")


def lookups(name: str) -> str:
    """Accumulates like a gradient: how often each row of a sparse embedding is looked up."""
    return gradient(f"<lookups>/{name}")


def sparse_indices(name: str) -> str:
    """With `sparse_rows`, one micro-batch's gradient of a sparse embedding."""
    return f"sparse_indices/{name}"


def sparse_rows(name: str) -> str:
    return f"sparse_rows/{name}"


def final_indices(name: str) -> str:
    """If the final gradient is sparse: for each of its rows the weight's, or -1 for none."""
    return f"final_indices/{name}"


def final_gradient(name: str) -> str:
    """A gradient as the optimizer's own step gets it: averaged, unscaled and clipped."""
    return f"final/{name}"


def has_gradient(name: str) -> str:
    """Whether the final gradient counts, for a weight that only a branch of `cond` uses."""
    return f"has_gradient/{name}"


def moment(name: str, key: str) -> str:
    """One tensor of a parameter's optimizer state."""
    return f"optimizer/{name}/{key}"


def shard(slot: str) -> str:
    """One process's part of a moment."""
    return f"shard/{slot}"


def scaler(key: str) -> str:
    """One tensor of the loss scaler's state."""
    return moment("<scaler>", key)


def group_step(group: int) -> str:
    """How many updates a parameter group has had."""
    return moment(f"<group {group}>", "step")


def hyper(group: int, key: str) -> str:
    return f"hyper/{group}/{key}"


def of_micro_batch(slot: str, position: int) -> str:
    """Where a micro-batch leaves what the update needs of each. The first uses the slot itself."""
    return f"micro_batch{position}/{slot}" if position else slot


def of_replica(slot: str, replica: int) -> str:
    """A replica's own copy of a slot. Replica 0 uses the slot itself."""
    return f"replica{replica}/{slot}" if replica else slot
