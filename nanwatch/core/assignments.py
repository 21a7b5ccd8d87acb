"""Reads from the bytecode under which name the program stored the result of a call, after its frames have ended."""

from __future__ import annotations

import dis
from types import CodeType

from .sites import Stack, calls_in

_STORES = ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF")
_LOADS = ("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF")
_INSTRUCTIONS_READ = 3


def assigned_name(stack: Stack) -> str | None:
    """Return the variable or the constant key that took the result of the innermost call.

    A result that a function only returns is followed to that function's caller.
    """
    for code, offset in calls_in(stack):
        following = _instructions_after(code, offset)
        if not following:
            return None
        if _returns_result(following):
            continue
        if following[0].opname in _STORES:
            return str(following[0].argval)
        return _stored_key(following)
    return None


def _instructions_after(code: CodeType, offset: int) -> list[dis.Instruction]:
    instructions = [each for each in dis.get_instructions(code) if each.offset >= offset]
    if instructions and instructions[0].offset == offset:
        running = instructions.pop(0)
        if running.opname == "PRECALL":  # Python 3.11 makes a call with two instructions
            instructions.pop(0)
    return [each for each in instructions if each.opname != "EXTENDED_ARG"][:_INSTRUCTIONS_READ]


def _returns_result(following: list[dis.Instruction]) -> bool:
    """Recognize `return f()`, and `result = f()` with `return result` after it."""
    names = [each.opname for each in following]
    if names == ["STORE_FAST", "LOAD_FAST", "RETURN_VALUE"]:
        return following[0].argval == following[1].argval
    return names[0] == "RETURN_VALUE"


def _stored_key(following: list[dis.Instruction]) -> str | None:
    """Recognize `losses["key"] = f()`."""
    names = [each.opname for each in following]
    if names[0] in _LOADS and names[1:] == ["LOAD_CONST", "STORE_SUBSCR"] and isinstance(following[1].argval, str):
        return following[1].argval
    return None
