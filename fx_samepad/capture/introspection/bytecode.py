"""The one file that reads opcodes and frames. Both change with each release of Python.

`steps` turns the opcodes of Python 3.11 to 3.14 into a few `Action`s, and the rest reads those.
"""

from __future__ import annotations

import bisect
import dis
import enum
import functools
import itertools
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ...core.refusal import Location


class Action(enum.Enum):
    LOAD = enum.auto()  # of a local or an enclosed variable
    STORE = enum.auto()
    LOAD_GLOBAL = enum.auto()
    STORE_GLOBAL = enum.auto()
    LOAD_ATTRIBUTE = enum.auto()
    STORE_ATTRIBUTE = enum.auto()
    CONSTANT = enum.auto()
    IMPORT = enum.auto()
    IS = enum.auto()
    IS_NONE = enum.auto()
    MATCH_TYPE = enum.auto()
    UNPACK = enum.auto()
    SLICE = enum.auto()
    LOOP = enum.auto()
    NOTHING = enum.auto()  # it computes no value
    RAISE = enum.auto()
    HANDLE = enum.auto()  # the start of an `except` clause, or of the exit from a `with`
    OTHER = enum.auto()


_OPCODES = {
    Action.LOAD: "LOAD_DEREF LOAD_CLOSURE",
    Action.STORE: "STORE_DEREF",
    Action.LOAD_GLOBAL: "LOAD_GLOBAL LOAD_NAME",
    Action.STORE_GLOBAL: "STORE_GLOBAL DELETE_GLOBAL",
    Action.LOAD_ATTRIBUTE: "LOAD_ATTR LOAD_METHOD",
    Action.STORE_ATTRIBUTE: "STORE_ATTR",
    Action.CONSTANT: "LOAD_CONST LOAD_SMALL_INT RETURN_CONST",
    Action.IMPORT: "IMPORT_NAME",
    Action.IS: "IS_OP",
    Action.MATCH_TYPE: "MATCH_CLASS MATCH_SEQUENCE MATCH_MAPPING",
    Action.UNPACK: "UNPACK_SEQUENCE",
    Action.SLICE: "BUILD_SLICE BINARY_SLICE",
    Action.LOOP: "FOR_ITER",
    Action.NOTHING: "NOP PUSH_NULL EXTENDED_ARG LOAD_SUPER_ATTR",
    Action.RAISE: "RAISE_VARARGS",
    Action.HANDLE: "PUSH_EXC_INFO",
}
_ACTIONS = {name: action for action, names in _OPCODES.items() for name in names.split()}
_LOADS = (Action.LOAD, Action.LOAD_GLOBAL, Action.LOAD_ATTRIBUTE, Action.CONSTANT, Action.NOTHING)
_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})
_NO_FALL_THROUGH = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_VALUE", "RETURN_CONST", "RAISE", "RER")
# Python 3.14 turns `any(... for ...)` into a loop, behind a test that `any` is still the builtin.
_COMPILERS_OWN_TEST = ["COPY", "LOAD_COMMON_CONSTANT", "IS_OP"]


class Instruction(NamedTuple):
    action: Action
    value: Any  # a name, a constant or a count
    offset: int
    line: int | None
    is_joined: bool  # a jump leads here, so the step before need not have run
    jumps_to: int | None
    falls_through: bool


@functools.lru_cache(maxsize=4096)
def steps(code: CodeType) -> tuple[Instruction, ...]:
    found = []
    listed = list(dis.get_instructions(code))
    for index, instruction in enumerate(listed):
        name = instruction.opname
        if [earlier.opname for earlier in listed[index - 2 : index + 1]] == _COMPILERS_OWN_TEST:
            name = "NOP"
        if name == "EXTENDED_ARG" and not instruction.is_jump_target:
            continue
        line = instruction.positions.lineno if instruction.positions else None
        target = instruction.argval if instruction.opcode in _JUMPS else None
        falls_through = not name.startswith(_NO_FALL_THROUGH)
        is_joined = instruction.is_jump_target
        for action, value in _actions(name, instruction.argval):
            found.append(
                Instruction(
                    action, value, instruction.offset, line, is_joined, target, falls_through
                )
            )
            is_joined = False
    return tuple(found)


def _actions(opname: str, value: Any) -> list[tuple[Action, object]]:
    # From Python 3.13 one opcode may move two locals, as STORE_FAST_LOAD_FAST does.
    if moves := re.findall("(LOAD|STORE)_FAST", opname):
        names = value if len(moves) > 1 else [value]
        return [(Action[move], name) for move, name in zip(moves, names, strict=True)]
    if opname.endswith("_NONE"):
        return [(Action.IS_NONE, None)]
    indices = value if type(value) is tuple else [value]
    if any(type(index) is slice for index in indices):  # Python 3.14 keeps `1:2` as a constant
        return [(Action.SLICE, None)]
    return [(_ACTIONS.get(opname, Action.OTHER), value)]


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


# What a function's code says.


class Access(NamedTuple):
    """`....holder.attribute`. The holder is None where the code keeps it in a variable."""

    attribute: str
    holder: str | None


@dataclass
class Summary:
    """What a function mentions, with the functions and comprehensions inside it."""

    names: set[str] = field(default_factory=set)  # of attributes and globals
    globals: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)  # those that it reads
    maybe_none: set[str] = field(default_factory=set)  # those that it compares with None
    strings: set[str] = field(default_factory=set)
    numbers: set[int] = field(default_factory=set)
    keywords: set[str] = field(default_factory=set)  # those that it may pass in a call
    reads: set[Access] = field(default_factory=set)  # of objects other than its own `self`
    writes: set[Access] = field(default_factory=set)
    own_writes: set[str] = field(default_factory=set)
    writes_globals: bool = False
    slices: bool = False
    tests_identity: bool = False


@functools.lru_cache(maxsize=4096)
def summarize(function: CodeType) -> Summary:
    summary = Summary()
    is_method = "." in function.co_qualname.rpartition("<locals>.")[2]
    receiver = function.co_varnames[:1] if is_method else ()
    for code in _codes_in(function):
        summary.names.update(code.co_names)
        for constant in code.co_consts:
            if isinstance(constant, str):
                summary.strings.add(constant)
            elif isinstance(constant, tuple):
                summary.keywords.update(name for name in constant if isinstance(name, str))
        for before, step in itertools.pairwise(steps(code)):
            is_own = before.action is Action.LOAD and before.value in receiver
            _note(summary, step, before, is_own)
        for test in identity_tests(code):
            summary.tests_identity = True
            if test.constant is None and test.operands[0].is_bare:
                summary.maybe_none.add(test.operands[0].variable)
    return summary


def _note(summary: Summary, step: Instruction, before: Instruction, is_own: bool) -> None:
    holder = before.value if before.action is Action.LOAD_ATTRIBUTE else None
    match step.action:
        case Action.LOAD:
            summary.variables.add(step.value)
        case Action.LOAD_GLOBAL:
            summary.globals.add(step.value)
        case Action.STORE_GLOBAL:
            summary.writes_globals = True
        case Action.CONSTANT if type(step.value) is int:
            summary.numbers.add(step.value)
        case Action.IMPORT:
            summary.imports.add(step.value)
        case Action.SLICE:
            summary.slices = True
        case Action.LOAD_ATTRIBUTE if not is_own:
            summary.reads.add(Access(step.value, holder))
        case Action.STORE_ATTRIBUTE if is_own:
            summary.own_writes.add(step.value)
        case Action.STORE_ATTRIBUTE:
            summary.writes.add(Access(step.value, holder))


class Operand(NamedTuple):
    """`variable.attributes`. There is no variable if the value is computed on the spot."""

    variable: str = ""
    attributes: tuple[str, ...] = ()

    @property
    def is_bare(self) -> bool:
        return bool(self.variable) and not self.attributes


class IdentityTest(NamedTuple):
    """`a is b` or a `match` on a type. Python lets no object know that it is tested in this way."""

    file: str
    line: int | None
    operands: tuple[Operand, ...]  # those that are neither constants nor globals
    constant: object  # what a lone operand is compared with; `...` if that is no literal


@functools.lru_cache(maxsize=4096)
def identity_tests(code: CodeType) -> tuple[IdentityTest, ...]:
    listed = steps(code)
    arity = {Action.IS: 2, Action.IS_NONE: 1}
    tests = []
    for index, step in enumerate(listed):
        if step.action is Action.MATCH_TYPE:
            tests.append(IdentityTest(code.co_filename, step.line, (Operand(),), ...))
        elif step.action in arity:
            tests.append(_identity_test(code, index, arity[step.action]))
    return tuple(test for test in tests if test.operands)


def _identity_test(code: CodeType, index: int, arity: int) -> IdentityTest:
    """Read the operands backwards from the test, for as long as they are plain loads."""
    listed = steps(code)
    line, constant = listed[index].line, None if arity == 1 else ...
    stored = {step.value for step in listed if step.action is Action.STORE and step.line == line}
    operands: list[Operand] = []
    for remaining in range(arity, 0, -1):
        attributes: tuple[str, ...] = ()
        while not listed[index].is_joined and listed[index - 1].action is Action.LOAD_ATTRIBUTE:
            index -= 1
            attributes = (listed[index].value, *attributes)
        action = None if listed[index].is_joined else listed[index - 1].action
        index -= 1
        root = listed[index]
        if action is Action.CONSTANT and not attributes:
            constant = root.value
        elif action is Action.LOAD and root.line == line and root.value not in stored:
            operands.append(Operand(root.value, attributes))
        elif action is not Action.LOAD_GLOBAL:
            operands += [Operand()] * remaining
            break
    return IdentityTest(code.co_filename, line, tuple(operands), constant)


@functools.lru_cache(maxsize=4096)
def has_handler(code: CodeType) -> bool:
    """Whether the function has a `try` or a `with`."""
    return any(step.action is Action.HANDLE for step in steps(code))


@functools.lru_cache(maxsize=1024)
def _live_after(code: CodeType) -> list[frozenset[str]]:
    """For each step, the variables that a later one may read before it assigns them."""
    listed = steps(code)
    first_at = {step.offset: index for index, step in reversed(list(enumerate(listed)))}
    before: list[frozenset[str]] = [frozenset()] * (len(listed) + 1)
    after = before[:-1]
    changed = True
    while changed:
        changed = False
        for index, step in reversed(list(enumerate(listed))):
            live = before[index + 1] if step.falls_through else frozenset()
            if step.jumps_to is not None:
                live |= before[first_at[step.jumps_to]]
            after[index] = live
            if step.action is Action.STORE:
                live -= {step.value}
            elif step.action is Action.LOAD:
                live |= {step.value}
            changed |= live != before[index]
            before[index] = live
    # An inner function may read these at any time.
    return [live.union(code.co_cellvars, code.co_freevars) for live in after]


class OnTheStack(NamedTuple):
    """What lies on Python's own stack during a call, as `a` does in `a * conv(x)`."""

    variables: frozenset[str]  # those that it was made from
    is_computed: bool  # it is more than those variables, their attributes and constants


@functools.lru_cache(maxsize=1024)
def _depths(code: CodeType) -> dict[int, int]:
    """The height of the stack before each instruction, by its offset."""
    listed = list(dis.get_instructions(code))
    depths = {listed[0].offset: 0}
    for instruction, following in itertools.pairwise(listed):
        if instruction.offset in depths:
            targets = [(instruction.argval, True)] if instruction.opcode in _JUMPS else []
            if not instruction.opname.startswith(_NO_FALL_THROUGH):
                targets.append((following.offset, False))
            for offset, jump in targets:
                effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)
                depths.setdefault(offset, depths[instruction.offset] + effect)
    return depths


@functools.lru_cache(maxsize=4096)
def _waiting(code: CodeType, index: int) -> OnTheStack:
    """The steps before the call's own expression, back to its statement's start, put it there."""
    listed, depths = steps(code), _depths(code)
    after = next((step for step in listed[index:] if step.offset > listed[index].offset), None)
    if after is None or after.offset not in depths:
        return OnTheStack(frozenset(code.co_varnames), is_computed=True)
    end = index
    while end > 0 and depths.get(listed[end].offset, 0) >= depths[after.offset]:
        end -= 1
    loop_ends = [step.jumps_to or 0 for step in listed[:end] if step.action is Action.LOOP]
    iterators = sum(offset > listed[end].offset for offset in loop_ends)
    start = end
    while start > 0 and depths.get(listed[start].offset, 0) > iterators:
        start -= 1
    made_by = listed[start : end + 1]
    is_computed = any(step.action not in _LOADS for step in made_by[:-1])
    is_computed |= any(step.is_joined for step in made_by[1:])
    names = [step.value for step in made_by[:-1] if step.action in (Action.LOAD, Action.STORE)]
    return OnTheStack(frozenset(names), is_computed)


# What the running code is doing.


class CapturedGlobals(dict[str, object]):
    """The globals of a function that runs under capture. They mark its frames as the user's."""


class Position(NamedTuple):
    """Where one frame stands, and the variables that it may yet read."""

    code: CodeType
    offset: int
    live: dict[str, object]
    hides_values: bool  # on Python's own stack, which cannot be read


def _captured_frames() -> Iterator[FrameType]:
    """Innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if isinstance(frame.f_globals, CapturedGlobals):
            yield frame
        frame = frame.f_back


def receivers_of(method: str) -> Iterator[object]:
    """The `self` of each running call of a method with this name, the innermost first."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name == method:
            yield frame.f_locals.get("self")


def _index_at(code: CodeType, offset: int) -> int:
    return bisect.bisect_right(steps(code), offset, key=lambda step: step.offset) - 1


def caller_is_captured() -> bool:
    """Whether the function that asks was called by the user's code itself."""
    return isinstance(sys._getframe(2).f_globals, CapturedGlobals)


def caller_package() -> str:
    """The top-level package of the code that called the function that asks."""
    return str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0]


def caller_unpacks() -> int | None:
    """The number of targets, if the function that asks was called for `a, b = ...`."""
    frame = sys._getframe(2)
    step = steps(frame.f_code)[_index_at(frame.f_code, frame.f_lasti)]
    return step.value if step.action is Action.UNPACK else None


def current_instruction() -> tuple[int, int] | None:
    """Equal for two calls only if the user's code has not moved on between them."""
    frame = next(_captured_frames(), None)
    return None if frame is None else (id(frame), frame.f_lasti)


def inside_handler() -> bool:
    """Whether the user's code might catch an exception that was raised now."""
    return any(has_handler(frame.f_code) for frame in _captured_frames())


def super_arguments() -> tuple[object, object]:
    """The class and the receiver that a bare `super()` in the user's code stands for."""
    frame = next(_captured_frames())
    return frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]


def positions() -> list[Position]:
    found = []
    for frame in _captured_frames():
        code = frame.f_code
        index = _index_at(code, frame.f_lasti)
        waiting = _waiting(code, index)
        names = _live_after(code)[index] | waiting.variables
        live = {name: value for name, value in frame.f_locals.items() if name in names}
        found.append(Position(code, steps(code)[index].offset, live, waiting.is_computed))
    return found


def was_raised_on_purpose(error: BaseException) -> bool:
    """Whether a `raise` or an `assert` raised the error."""
    trace = error.__traceback__
    assert trace is not None
    while trace.tb_next is not None:
        trace = trace.tb_next
    code = trace.tb_frame.f_code
    return steps(code)[_index_at(code, trace.tb_lasti)].action is Action.RAISE


def current_location() -> Location | None:
    """The innermost line of the user's code that is running under capture."""
    frame = next(_captured_frames(), None)
    return None if frame is None else Location(frame.f_code.co_filename, frame.f_lineno)


def location_of(error: BaseException) -> Location | None:
    """The last line of the user's code that the error went through."""
    location = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        if isinstance(frame.f_globals, CapturedGlobals):
            location = Location(frame.f_code.co_filename, line)
    return location


class IdentityWatch:
    """Calls `check` for each identity test on a line that the user's code has run.

    `check` gets the variables as they were when the line began. Tracing lines is slow, so it
    starts only when code with such a test is about to run. It is on this thread alone.
    """

    def __init__(self, check: Callable[[IdentityTest, Mapping[str, object]], None]) -> None:
        self._check = check
        self._debugger = sys.gettrace()
        self._is_on = False

    def expect(self, function: CodeType) -> None:
        if not self._is_on and summarize(function).tests_identity:
            self._is_on = True
            sys.settrace(self._on_call)

    def close(self) -> None:
        if self._is_on:
            sys.settrace(self._debugger)

    def _on_call(self, frame: FrameType, _event: str, _argument: object) -> Any:
        if not isinstance(frame.f_globals, CapturedGlobals):
            return None
        tests = identity_tests(frame.f_code)
        pending: list[tuple[IdentityTest, dict[str, object]]] = []

        def on_line(frame: FrameType, event: str, _argument: object) -> Any:
            while pending:
                self._check(*pending.pop())
            for test in tests:
                if event == "line" and test.line == frame.f_lineno:
                    pending.append((test, dict(frame.f_locals)))
            return on_line

        return on_line if tests else None
