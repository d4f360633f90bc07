"""Stand-ins for tensors. An operation on one is recorded, and not run."""

from __future__ import annotations

import enum
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import fx

from .bytecode import caller_is_captured, caller_unpacks

if TYPE_CHECKING:
    from .integers import Held
    from .record import Recorder

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
_OTHER_OPERATORS = "lt le gt ge eq ne neg pos invert abs getitem setitem".split()

# torch's parser takes a symbol in `x.expand(n, -1)` for the whole list, and rejects the rest.
_TAKE_LOOSE_SIZES = "expand repeat tile new_zeros new_ones new_empty".split()


class Certainty(enum.Enum):
    """What is known of the value that a token stands for."""

    TENSOR = enum.auto()
    SOMETHING = enum.auto()  # an op's result: it may be a tuple or a number, but is not None
    ANYTHING = enum.auto()  # the result of code that the proof did not see


class Meaning(NamedTuple):
    """A token stands for a node or, where that is a string, for the attribute at that path."""

    recorder: Recorder
    node: fx.Node | str | None  # None: a tensor that generated code could not name
    certainty: Certainty
    holder: object = None  # the module of an attribute
    held: Held | None = None  # its numbers, if it may hold sizes


def unpacked(iterable: Iterable[object], count: int) -> tuple[object, ...]:
    """The op for `a, b = iterable`. Indexing would differ for a generator or a mapping."""
    return tuple(itertools.islice(iterable, count))


class Token(torch.Tensor):
    """torch's functions and methods reach the recorder through its mode, and operators from here.

    torch would report `a * b` as `a.mul(b)`, which is no good if `a` turns out to be a number.
    """

    samepad: Meaning

    def __getattr__(self, name: str) -> Any:
        if not caller_is_captured() or name.startswith("__"):
            raise AttributeError(name)
        return self.samepad.recorder.guess_value(f"it reads .{name} of what may be a tensor", self)

    def __setattr__(self, name: str, value: object) -> None:
        self.samepad.recorder.refuse("it sets an attribute of a tensor")

    def __iter__(self) -> Iterator[Any]:
        count, recorder = caller_unpacks(), self.samepad.recorder
        items, held = self, self.samepad.held
        if held:
            count = len(self)
        elif count is None:
            recorder.refuse("it loops over a tensor")
        elif self.samepad.certainty is Certainty.ANYTHING:
            items = recorder.call("call_function", unpacked, (self, count))
        return iter([items[index] for index in range(count or 1)])

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return "a tensor"

    def __format__(self, _spec: str) -> str:
        return repr(self)


class Guess(Token):
    """What a run goes on with after a refusal, to see whether a pad reaches a convolution."""

    def __call__(self, *args: object, **kwargs: object) -> Guess:
        return self.samepad.recorder.guess_value("", self, *args)

    def __enter__(self) -> Guess:
        return self

    def __exit__(self, *_error: object) -> None:
        pass


def _recording(function: Callable[..., object], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Token, *others: object) -> Token:
        operands = (*others, self) if reflected else (self, *others)
        return self.samepad.recorder.call("call_function", function, operands)

    return method


def _recording_method(name: str) -> Callable[..., Any]:
    def method(self: Token, *args: object, **kwargs: object) -> Token:
        recorder = self.samepad.recorder
        if len(args) > 1:
            # Under torch.fx a buffer is a real tensor, whose parser does the same with a proxy.
            is_stored = isinstance(self.samepad.node, str)
            recorder.questions.untraceable |= is_stored and not isinstance(args[0], int)
            args = (list(args),)
        return recorder.call("call_method", name, (self, *args), kwargs)

    return method


for _name in _TAKE_LOOSE_SIZES:
    setattr(Token, _name, _recording_method(_name))
for _name in (*_ARITHMETIC, *(f"i{name}" for name in _ARITHMETIC), *_OTHER_OPERATORS):
    setattr(Token, f"__{_name}__", _recording(getattr(operator, f"__{_name}__")))
for _name in _ARITHMETIC:
    setattr(Token, f"__r{_name}__", _recording(getattr(operator, f"__{_name}__"), reflected=True))
