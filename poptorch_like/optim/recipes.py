"""Reads an optimizer's parameter groups as update rules, flags and hyperparameters."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from poptorch_like.ops.ir import TensorType
from poptorch_like.ops.ir.graph import contiguous_strides
from poptorch_like.ops.optim import updates
from poptorch_like.ops.optim.updates import STEP, Moment, Sparse, Update
from poptorch_like.options.group import require

if TYPE_CHECKING:
    from poptorch_like.runtime.state.zeros import Zeros

Group = Mapping[str, Any]
PAIRS = {
    "betas": ("beta1", "beta2"),
    "eps": ("eps1", "eps2"),
    "etas": ("eta_minus", "eta_plus"),
    "step_sizes": ("min_step_size", "max_step_size"),
}
"""What the rules call the two numbers of a group's entry that holds a pair."""


class Recipe(NamedTuple):
    """How one parameter group is updated: `rule(weight, grad, state, **numbers, **flags)`."""

    rule: Callable[..., tuple[torch.Tensor, dict[str, torch.Tensor]]]
    numbers: Mapping[str, float]
    """The hyperparameters, which may change between calls at no cost."""
    state: Mapping[str, Moment] = {}
    flags: Mapping[str, Any] = {}
    """Fixed in the compiled graph; a change recompiles."""
    shared: tuple[str, ...] = ()
    """More numbers for the rule: "step" counts the group's updates from 1, in `group["step"]`,
    and "grads_norm" is the joint norm of all groups' gradients."""
    before: "Recipe | None" = None
    """A rule without state that returns the gradient to use. Its numbers need their own names."""
    sparse: Sparse = None
    """Lets the rule get just the rows of a sparse gradient. "rows" says that it treats each row
    alone, and leaves one without a gradient as it is. "linear" says that it has no state, and adds
    a multiple of the gradient. "required" is like "rows", and refuses a dense gradient."""

    @property
    def update(self) -> Update:
        state, flags = tuple(self.state.items()), tuple(self.flags.items())
        before = self.before.update if self.before else None
        return Update(
            self.rule, state, flags, tuple(self.numbers), self.shared, before, self.sparse
        )


Reader = Callable[[Any, Group], Recipe]
_READERS: dict[type, Reader] = {}
_STEPS: dict[type, Any] = {}
"""The `step` that each class had when it was given its rule."""
_HARMLESS_WRAPPERS = (
    "torch.optim.optimizer",
    "torch.optim.lr_scheduler",
    "torch._dynamo.eval_frame",
    "poptorch_like.optim.mixed",
)
"""The modules that wrap `step` to run hooks, to count calls, or for a compiled step or graph."""


def register_update_rule(optimizer_type: type) -> Callable[[Reader], Reader]:
    """Decorate `read(optimizer, group) -> Recipe` to let `trainingModel` compile this optimizer.

    The recipe may depend only on the group's entries and the optimizer's public attributes.
    """

    def register(reader: Reader) -> Reader:
        _READERS[optimizer_type] = reader
        _STEPS[optimizer_type] = _unwrapped(getattr(optimizer_type, "step", None))
        return reader

    return register


def reader_for(optimizer: object) -> tuple[type, Reader]:
    """The nearest base class that has a rule, and its reader."""
    for cls in type(optimizer).__mro__:
        if cls in _READERS:
            return cls, _READERS[cls]
    raise AssertionError(
        f"Unsupported optimizer type {type(optimizer).__name__}: it has no update rule. Give it "
        "one with poptorch.register_update_rule."
    )


def has_rule(optimizer: object) -> bool:
    """Whether the optimizer, and the one that it wraps if any, has an update rule."""
    layers = (optimizer, innermost(optimizer))
    return all(any(cls in _READERS for cls in type(layer).__mro__) for layer in layers)


def plain_step(optimizer: Any) -> Any:
    """The function that does the work of `optimizer.step`."""
    return _unwrapped(getattr(optimizer, "step", None))


def steps_by_rule(optimizer: object) -> bool:
    """Whether `optimizer.step` is the function that its rule was written for."""
    return plain_step(optimizer) is _STEPS[reader_for(optimizer)[0]]


def _unwrapped(step: Any) -> Any:
    step = getattr(step, "__func__", step)
    is_harmless = getattr(step, "__globals__", {}).get("__name__") in _HARMLESS_WRAPPERS
    return _unwrapped(step.__wrapped__) if is_harmless and hasattr(step, "__wrapped__") else step


def innermost(optimizer: Any) -> Any:
    """The optimizer that owns the state: a wrapper such as LARC has it as `optim`."""
    return vars(optimizer).get("optim", optimizer)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """The parameters of all groups, in the order in which a state dict numbers them."""
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def hyperparameters(
    group: Group, *always: str, unless_zero: tuple[str, ...] = ()
) -> dict[str, float]:
    """These entries as numbers. A term whose factor is zero is left out of the graph."""
    numbers: dict[str, float] = {}
    for key in (*always, *filter(group.__getitem__, unless_zero)):
        value = group[key]
        # A pair may be any sequence, as one from a config file is. Only Adafactor's `eps` is one.
        if key in PAIRS and (key != "eps" or isinstance(value, tuple)):
            numbers.update(zip(PAIRS[key], map(float, value), strict=True))
        else:
            numbers[key] = float(value)
    return numbers


def _stored(optimizer: object, attribute: str, initial: float = 0.0) -> Moment:
    chosen = vars(optimizer).get(attribute)
    return Moment(initial, chosen if chosen == torch.float16 else None)


def _adam_terms(optimizer: object, group: Group) -> tuple[dict[str, float], dict[str, Moment]]:
    hyper = hyperparameters(group, "lr", "eps", "betas")
    second = _stored(optimizer, "second_order_momentum_accum_type")
    first = _stored(optimizer, "first_order_momentum_accum_type")
    state = {"step": STEP, "exp_avg": first, "exp_avg_sq": second}
    return hyper, state | ({"max_exp_avg_sq": second} if group.get("amsgrad") else {})


def read_sgd(optimizer: object, group: Group, *, dampens_from_start: bool) -> Recipe:
    hyper = hyperparameters(group, "lr", unless_zero=("weight_decay", "momentum", "dampening"))
    state = {}
    if "momentum" in hyper:
        state["momentum_buffer"] = _stored(optimizer, "velocity_accum_type")
    if "dampening" in hyper and not dampens_from_start:
        if state:
            state["step"] = STEP
        else:
            del hyper["dampening"]
    flags = {"maximize": group.get("maximize", False), "nesterov": group["nesterov"]}
    is_linear = not state and "weight_decay" not in hyper
    return Recipe(updates.sgd, hyper, state, flags, sparse="linear" if is_linear else None)


@register_update_rule(torch.optim.SGD)
def _read_torch_sgd(optimizer: object, group: Group) -> Recipe:
    return read_sgd(optimizer, group, dampens_from_start=False)


@register_update_rule(torch.optim.Adam)
@register_update_rule(torch.optim.AdamW)
def read_adam(optimizer: object, group: Group) -> Recipe:
    hyper, state = _adam_terms(optimizer, group)
    flags = {
        "maximize": group.get("maximize", False),
        "decoupled": group.get("decoupled_weight_decay", isinstance(optimizer, torch.optim.AdamW)),
        "bias_correction": vars(optimizer).get("bias_correction", True),
    }
    return Recipe(
        updates.adam, hyper | hyperparameters(group, unless_zero=("weight_decay",)), state, flags
    )


@register_update_rule(torch.optim.RMSprop)
def read_rmsprop(optimizer: torch.optim.Optimizer, group: Group) -> Recipe:
    agree = bool(group["centered"]) == bool(optimizer.param_groups[0]["centered"])
    require(agree, "All of RMSprop's parameter groups must have the same value for 'centered'.")
    tf_variant = vars(optimizer).get("use_tf_variant", False)
    hyper = hyperparameters(group, "lr", "alpha", "eps", unless_zero=("weight_decay", "momentum"))
    second = _stored(optimizer, "second_order_momentum_accum_type", float(tf_variant))
    first = _stored(optimizer, "first_order_momentum_accum_type")
    state = {"step": STEP, "square_avg": second}
    state |= {"grad_avg": first} if group["centered"] else {}
    state |= {"momentum_buffer": first} if "momentum" in hyper else {}
    flags = {"maximize": group.get("maximize", False), "tf_variant": tf_variant}
    return Recipe(updates.rmsprop, hyper, state, flags)


def read_lamb(optimizer: object, group: Group) -> Recipe:
    hyper, state = _adam_terms(optimizer, group)
    hyper |= hyperparameters(group, "weight_decay", "max_weight_norm")
    return Recipe(
        updates.lamb, hyper, state, {"bias_correction": vars(optimizer)["bias_correction"]}
    )


def state_for(
    state: dict[str, Any], weight: torch.Tensor, recipe: Recipe, zeros: "Zeros | None" = None
) -> dict[str, Any]:
    """Complete a weight's entry in `optimizer.state`, and return what `recipe` needs of it."""
    # torch's SGD has no counter: if it has a velocity, it has taken its first step.
    started = state.get("momentum_buffer") is not None
    state_types = recipe.update.state_types(TensorType.of(weight).as_reals)
    with torch.inference_mode(False):
        for key, (dtype, shape) in state_types.items():
            if is_complex := weight.is_complex() and shape == (*weight.shape, 2):
                dtype, shape = dtype.to_complex(), shape[:-1]
            value = state.get(key)
            if value is None:
                initial: Any = float(started) if key == "step" else recipe.state[key].initial
                initial = recipe.numbers[initial] if isinstance(initial, str) else initial
                initial = complex(initial, initial) if is_complex else initial
                # A moment has its weight's strides, which torch's fused steps rely on.
                like = torch.empty((), device="cpu") if recipe.state[key].scalar else weight
                like = like if like.shape == shape else weight.new_empty(shape)
                if zeros and initial == 0 and like.stride() == contiguous_strides(shape):
                    value = zeros.take(dtype, shape, like.device)
                else:
                    value = torch.full_like(like, initial, dtype=dtype)
            elif not isinstance(value, torch.Tensor):
                value = torch.tensor(value, device="cpu")
            # An eager step of SGD leaves a sparse velocity for a sparse gradient.
            state[key] = value.to_dense().to(dtype)
            if state[key].shape != shape:
                raise RuntimeError(
                    f"The optimizer's {key} has shape {list(state[key].shape)}, but {list(shape)} "
                    "is needed. Load the state of an optimizer for this model, or make a new one."
                )
    return {key: state[key] for key in state_types}
