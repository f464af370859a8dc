"""What a model's bytecode shows that running it once does not."""

import dis
import functools
from collections.abc import Iterator
from types import CodeType, FrameType

_BEFORE_JUMP = ("PRECALL", "CALL", "CALL_KW", "TO_BOOL", "EXTENDED_ARG")
"""What may lie between the read of a tensor, as by `item()`, and the branch on it."""
_LEAVES = ("RETURN", "YIELD", "JUMP_BACKWARD")


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def with_nested(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def global_names(code: CodeType) -> set[str]:
    return {step.argval for step in _instructions(code) if step.opname == "LOAD_GLOBAL"}


def carries_over(code: CodeType, attribute: str) -> bool:
    """Whether `code` reads the attribute and then assigns it, so the next call depends on it."""
    if attribute not in code.co_names:
        return False
    uses = [step.opname for step in _instructions(code) if step.argval == attribute]
    return "STORE_ATTR" in uses and uses[0] != "STORE_ATTR"


def answer_that_does_not_raise(frame: FrameType) -> bool | None:
    """If `frame` is at the test of an `assert` or of an `if ...: raise`, the answer that passes."""
    steps = _instructions(frame.f_code)
    ahead = (s for s in steps if s.offset >= frame.f_lasti and s.opname not in _BEFORE_JUMP)
    jump = next(ahead)
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("TRUE", "FALSE"))):
        return None
    raises_after_jump = _raises(steps, jump.argval)
    if raises_after_jump == _raises(steps, jump.offset + 1):
        return None
    return jump.opname.endswith("TRUE") != raises_after_jump


def _raises(steps: list[dis.Instruction], offset: int) -> bool:
    """Whether the code from `offset` on leads straight to a `raise`."""
    for step in steps:
        if step.offset < offset:
            continue
        if step.opname == "JUMP_FORWARD":
            offset = step.argval
        elif step.opname == "RAISE_VARARGS":
            return True
        elif step.opcode in dis.hasjrel or step.opname.startswith(_LEAVES):
            break
    return False
