"""Where the code that a proof runs stands at this moment, and where it raised an error."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType

from ..core.refusal import Location
from ..introspection.liveness import call_site

# A place in a function that is finer than a line.
Position = tuple[CodeType, int]


class ProofGlobals(dict[str, object]):
    """The globals of a function that a proof runs. They mark its frames."""

    is_library = False


def _is_proved(frame: FrameType) -> bool:
    return isinstance(frame.f_globals, ProofGlobals)


def _is_users(frame: FrameType) -> bool:
    return isinstance(frame.f_globals, ProofGlobals) and not frame.f_globals.is_library


def _stack() -> Iterator[FrameType]:
    """Yield the frames that the proof runs, the innermost first."""
    return filter(_is_proved, (frame for frame, _ in traceback.walk_stack(sys._getframe(1))))


def caller_position() -> Position | None:
    """Return where the proved code called the function that asks; None if other code did."""
    frame = sys._getframe(2)
    return (frame.f_code, frame.f_lasti) if _is_proved(frame) else None


def current_position() -> Position | None:
    return next(iter(positions()), None)


def current_location() -> Location | None:
    frames = filter(_is_users, _stack())
    return next((Location(frame.f_code.co_filename, frame.f_lineno) for frame in frames), None)


def handlers() -> tuple[Position, ...]:
    """Return the positions of the frames that may catch an error which is raised now."""
    return tuple((code, offset) for code, offset in positions() if code.co_exceptiontable)


def positions() -> list[Position]:
    return [(frame.f_code, frame.f_lasti) for frame in _stack()]


def variables() -> list[tuple[Position, dict[str, object]]]:
    return [((frame.f_code, frame.f_lasti), dict(frame.f_locals)) for frame in _stack()]


def live_values() -> Iterator[object]:
    """Yield the value of each variable that may be read again after the present call."""
    for position, values in variables():
        site = call_site(*position)
        yield from (values[name] for name in values.keys() - (site.dead if site else ()))


def super_arguments() -> tuple[object, object]:
    """Return the class and the receiver that a bare `super()` stands for."""
    frame = next(_stack())
    return frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]


def location_of(error: BaseException) -> Location | None:
    """Return the last line of the user's code that the error went through."""
    lines = [(f, line) for f, line in traceback.walk_tb(error.__traceback__) if _is_users(f)]
    return Location(lines[-1][0].f_code.co_filename, lines[-1][1]) if lines else None


def _origin(error: BaseException) -> Position | None:
    """Return where the proved code itself raised the error; None if a function of ours did."""
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    return (trace.tb_frame.f_code, trace.tb_lasti) if trace and _is_proved(trace.tb_frame) else None


def is_rejection(error: BaseException) -> bool:
    """Whether the error says that the code rejects its input, and not that a proxy failed it."""
    if isinstance(error, LookupError | ValueError | ZeroDivisionError | AssertionError):
        return True
    is_about_types = isinstance(error, TypeError | AttributeError | NameError)
    return _origin(error) is not None and not is_about_types


def targets_wanted(error: BaseException | None, position: Position) -> int | None:
    """Return how many targets `a, b = ...` has at `position`, if the error is its complaint."""
    wanted = re.match(r"not enough values to unpack \(expected (\d+),", str(error))
    return int(wanted[1]) if wanted and error and _origin(error) == position else None
