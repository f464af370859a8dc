"""What a model's bytecode shows that running it once does not."""

import dis
import enum
import functools
import itertools
from types import CodeType, FrameType
from typing import NamedTuple

_BEFORE_JUMP = ("PRECALL", "CALL", "CALL_KW", "TO_BOOL", "EXTENDED_ARG")
"""What may lie between the read of a tensor, as by `item()`, and the branch on it."""
_EXITS = ("RETURN", "YIELD", "JUMP_BACKWARD")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_SIMPLE_LOADS = (*_CONSTANTS, "LOAD_FAST", "LOAD_DEREF")
_NAME_TAKERS = frozenset({"getattr", "hasattr", "setattr", "delattr"})
_WHOLE_READERS = frozenset({"vars", "globals", "dir", "eval", "__dict__", "attrgetter"})


class Use(enum.IntEnum):
    """What code does with a name. Each use covers those before it."""

    NONE = 0
    ASSIGNED = 1
    UPDATED = 2
    """It counts the value up or appends to it, and so learns nothing from it."""
    READ = 3


class Names(NamedTuple):
    attributes: dict[str, Use]
    globals: dict[str, Use]
    cells: dict[str, Use]
    imports: set[str]
    lines: dict[str, int]
    """For each name, a line that writes it, or else the first that reads it."""
    are_computed: bool
    """Whether the code can also reach attributes that it does not spell, as `vars` does."""


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """The names that `code` itself mentions. A function inside it has its own."""
    steps = [s for s in dis.get_instructions(code) if s.opname != "EXTENDED_ARG"]
    names = Names({}, {}, {}, set(), {}, _computes_names(steps))
    for i, step in enumerate(steps):
        verb, _, scope = step.opname.partition("_")
        if step.opname == "IMPORT_NAME":
            names.imports.add(step.argval)
        elif step.opname == "MATCH_CLASS":  # The step before loads the pattern's keywords.
            names.attributes.update(dict.fromkeys(steps[i - 1].argval, Use.READ))
        if scope.startswith(("ATTR", "METHOD", "SUPER_ATTR")) or step.opname == "IMPORT_FROM":
            table = names.attributes
        elif scope == "GLOBAL":
            table = names.globals
        elif scope.startswith(("DEREF", "CLOSURE", "FAST")) and step.argval in code.co_freevars:
            table = names.cells
        else:
            continue
        use = Use.ASSIGNED if verb in ("STORE", "DELETE") else _use_of_load(steps[i + 1 : i + 6])
        table[step.argval] = max(use, table.get(step.argval, use))
        if step.positions and step.positions.lineno:
            note = names.lines.setdefault if use is Use.READ else names.lines.__setitem__
            note(step.argval, step.positions.lineno)
    if not _NAME_TAKERS.isdisjoint(code.co_names):
        strings = (c for c in code.co_consts if isinstance(c, str) and c.isidentifier())
        names.attributes.update(dict.fromkeys(strings, Use.READ))
    return names


def may_be_used_again(frame: FrameType, name: str) -> bool:
    """Whether the running code, or its caller, may still use the value of this local variable."""
    code, start = frame.f_code, frame.f_lasti
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    if name in (*arguments, *code.co_cellvars, *code.co_freevars):
        return True
    steps = _instructions(code)
    for step in reversed(steps):
        if step.offset >= start and step.opcode in dis.hasjrel:
            start = min(start, step.argval)  # A loop runs earlier code again.
    # Some instructions load two variables.
    later = (x.argrepr.split(", ") for x in steps if x.offset >= start and "LOAD_FAST" in x.opname)
    return any(name in names for names in later)


def _use_of_load(following: list[dis.Instruction]) -> Use:
    """Whether a loaded value is read, or only serves `x += 1`, `x.append` or `x[key].append`."""
    if len(following) < 2:
        return Use.READ
    first, second = following[:2]
    if type(first.argval) is int and first.opname in _CONSTANTS and second.argrepr == "+=":
        return Use.UPDATED
    is_item = second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"
    if is_item and first.opname.startswith(_SIMPLE_LOADS) and len(following) > 2:
        first = following[2]
    appends = first.opname in ("LOAD_METHOD", "LOAD_ATTR") and first.argval in ("append", "extend")
    return Use.UPDATED if appends else Use.READ


def _computes_names(steps: list[dis.Instruction]) -> bool:
    for i, step in enumerate(steps):
        if step.opname == "MATCH_CLASS" and step.arg:  # A positional pattern spells no name.
            return True
        if step.opname.startswith("LOAD") and step.opcode in dis.hasname:
            if step.argval in _WHOLE_READERS:
                return True
            if step.argval in _NAME_TAKERS and not _has_plain_name(steps[i + 1 :]):
                return True
    return False


def _has_plain_name(arguments: list[dis.Instruction]) -> bool:
    """Whether the second argument of the call that these steps prepare is a literal or a local."""
    depth, last = 0, None
    for step in arguments:
        depth += dis.stack_effect(step.opcode, step.arg, jump=False)
        if depth <= 0 and step.opname != "PUSH_NULL":
            break
        last = step if depth == 2 else last
    return last is not None and last.opname.startswith(_SIMPLE_LOADS)


def locals_compared_by_identity(code: CodeType) -> set[str]:
    """The local variables that `code` compares with each other, as in `a is b`."""
    found: set[str] = set()
    loaded: list[str] = []
    for step in _instructions(code):
        if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
            loaded += step.argval if isinstance(step.argval, tuple) else [step.argval]
            continue
        if step.opname == "IS_OP" and len(loaded) > 1:
            found.update(loaded[-2:])
        loaded = []
    return found


def tests_identity(code: CodeType) -> bool:
    """Whether `code` may ask which object or which exact class it has, unseen by that object."""
    steps = _instructions(code)
    return any(
        step.opname in ("MATCH_SEQUENCE", "MATCH_MAPPING")
        or (step.opname == "IS_OP" and before.opname not in _CONSTANTS)
        or (step.opname == "LOAD_GLOBAL" and step.argval in ("type", "id"))
        for before, step in itertools.pairwise(steps)
    )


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
        elif step.opcode in dis.hasjrel or step.opname.startswith(_EXITS):
            break
    return False
