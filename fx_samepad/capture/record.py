"""One run of a `forward` on stand-ins, recorded as a graph. No tensor op is executed.

A refusal does not end the run. It is noted, and the run goes on with a guess, because the report
has to know whether any pad reaches a convolution at all.
"""

from __future__ import annotations

import contextlib
import numbers
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import fx, nn
from torch.fx.node import Target
from torch.overrides import TorchFunctionMode

from ..core.expr import flag, is_symbolic, value_of
from ..core.sizes import Case
from ..graph.dialects import PAD_OPS, WINDOW_OPS, WITH_SYMBOLS, read_call, read_pad
from ..graph.shapes import Shapes
from . import bytecode
from .integers import Held, Integers, held_by
from .library import path_of
from .outlook import Outlook
from .questions import Questions, Witness
from .sightings import Sightings
from .symbols import Opaque, Shape, Symbol
from .tokens import Certainty, Guess, Meaning, Token

TOO_MANY_CASES = "its proof needs too many cases"
HOLDS_DATA = "it uses an integer tensor as data"

_MEASURES = frozenset("shape size dim ndim ndimension __len__".split())
# What a run goes on with when its code reads a tensor's values. None stands for a yes or a no.
_READS_DATA: dict[str, object] = {
    **dict.fromkeys("__bool__ __contains__ is_nonzero equal allclose".split()),
    **{"__int__": 1, "__index__": 1, "item": 1, "__float__": 1.0, "__complex__": 1j},
    **dict.fromkeys("__array__ tolist numpy".split(), (1,)),
}
_AS_NUMBER: dict[str, Callable[[Any], object]] = {
    "item": lambda number: number,
    "__bool__": bool,
    "__int__": int,
    "__index__": operator.index,
    "__float__": float,
}
_TAKE_SIZES = frozenset("narrow view reshape expand".split())
_OP_UNITS = 5
_MOST_GUESSES = 8
_TENSOR_PROPERTIES = ("T", "mT", "H", "mH", "data", "real", "imag")
_CONSTANTS = (type(None), bool, int, float, str, type(...), torch.dtype, torch.device)
_CONSTANTS += (torch.memory_format, torch.layout)  # type: ignore[assignment]


class Stop(BaseException):
    """The run cannot go on. It is no `Exception`, so that the user's code does not catch it."""


class Budget:
    """Work is counted and not timed, so that a model converts alike on every machine."""

    def __init__(self, units: int) -> None:
        self.units, self.spent = units, 0

    @property
    def is_spent(self) -> bool:
        return self.spent > self.units


class Recorder(TorchFunctionMode):
    """With a `witness`, sizes are real numbers, and the run checks one that had symbols."""

    def __init__(
        self,
        module: nn.Module,
        case: Case,
        sightings: Sightings,
        budget: Budget,
        outlook: Outlook,
        witness: Witness | None = None,
        replayed: Sequence[fx.Node] = (),
    ) -> None:
        """With a `witness` the run has real sizes, and should take the steps in `replayed`."""
        super().__init__()
        self.graph = fx.Graph()
        self.shapes = Shapes(module, self.graph)
        self.steps: dict[fx.Node, int] = {}  # all nodes but pads and plain attributes
        self.case, self.witness, self.sightings = case, witness, sightings
        self.outlook = outlook
        self.refusal = ""
        self.inspected: set[fx.Node] = set()  # the values whose size or type was asked for
        self.has_wildcards = False  # there is a stand-in whose value may be None
        self.on_attribute_use: Callable[[Meaning], None] = lambda meaning: None
        self._module, self._budget = module, budget
        self.questions, self.integers = Questions(self), Integers(self)
        self._replayed = replayed
        self._guesses = 0
        self._paused = False

    # Refusals.

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason
        self.spend()

    def spend(self, units: int = 1) -> None:
        self._budget.spent += units
        if self._budget.is_spent:
            self.give_up(TOO_MANY_CASES)
        if self.refusal and self.sightings.feeds_window:
            raise Stop  # there is nothing more to learn

    def give_up(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason
        self.sightings.missed_code = True
        raise Stop

    def guess(self, reason: str) -> bool:
        """Refuse, and answer a question one way. A later run takes the other."""
        self.refuse(reason)
        self._guesses += 1
        # A loop on a tensor's value has to end.
        return self._guesses <= _MOST_GUESSES and self.case.truth(flag(self._guesses))

    def guess_value(self, reason: str, *operands: object) -> Guess:
        """Refuse, and give a value that anything can be done with."""
        self.refuse(reason)
        tokens = tuple(value for value in operands if isinstance(value, Token))
        node = self._add("call_method", "guess", tokens)
        return self.token(Meaning(self, node, Certainty.ANYTHING), Guess)

    def check_context(self) -> None:
        """The ops are not run, so the errors that a handler is there for never come."""
        self.spend()
        self.questions.settle_unpinned()
        if bytecode.inside_handler():
            self.refuse("it uses `try` or `with`")

    # The graph.

    def argument(self, name: str) -> Token:
        return self.token(Meaning(self, self._add("placeholder", name), Certainty.TENSOR))

    def number(self, name: str, example: float) -> Symbol | float:
        """An argument of the same type as `example`, with any value."""
        value = value_of(self.steps[self._add("placeholder", name)])
        return example if self.witness else Symbol(self, value, type(example))

    def call(
        self,
        op: str,
        target: Target,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
        certainty: Certainty | None = None,
    ) -> Token:
        self.check_context()
        self.spend(_OP_UNITS)
        with self.paused():
            computed = self.integers.compute(op, target, args, kwargs or {})
            if computed is not NotImplemented:
                return computed
            args, kwargs = self._with_integers(op, target, args, kwargs or {})
        node = self._add(op, target, args, kwargs)
        with self.paused():
            window = read_call(self._module, node)
        if window and self.witness is None and not self.questions.rank_is_possible(node):
            raise Stop
        if certainty is None:
            gives_tensor = window and not window.arguments.get("return_indices")
            certainty = Certainty.TENSOR if gives_tensor or node not in self.steps else None
        return self.token(Meaning(self, node, certainty or _least_certain(args)))

    def _with_integers(
        self, op: str, target: Target, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[Sequence[object], Mapping[str, object]]:
        """Numbers in place of integer tensors, in the ops whose further arguments are sizes."""
        name = target if op == "call_method" else getattr(target, "__name__", "")
        if target is operator.getitem and not any(map(held_by, _indices(args[1]))):
            name = "narrow"  # only the ends of its slices are tensors
        if target not in PAD_OPS and target not in WINDOW_OPS and name not in _TAKE_SIZES:
            return args, kwargs
        as_numbers = self.integers.as_numbers
        args = [*args[:1], *map(as_numbers, args[1:])]
        return args, {key: as_numbers(value) for key, value in kwargs.items()}

    def computed_attribute(self, path: str) -> Token:
        """A parametrized tensor, each read of which runs code and so is a step."""
        node = self._add("get_attr", path)
        self.steps[node] = len(self.steps)
        return self.token(Meaning(self, node, Certainty.TENSOR))

    def finish(self, result: object) -> None:
        self._add("output", "output", (result,))

    def token(self, meaning: Meaning, kind: type[Any] = Token) -> Any:
        with self.paused():
            # torch's argument parser takes only the right kind of tensor for an integer.
            like = meaning.held.example if meaning.held else torch.empty(0)
            token = torch.empty_like(like, device="meta").as_subclass(kind)
        vars(token)["samepad"] = meaning
        self.has_wildcards |= meaning.certainty is Certainty.ANYTHING
        return token

    def _add(
        self,
        op: str,
        target: Target,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> fx.Node:
        with self.paused():
            plain_args, plain_kwargs = self._plain(tuple(args)), self._plain(dict(kwargs or {}))
            node = self.graph.create_node(op, target, plain_args, plain_kwargs)
            is_pad = op == "call_function" and read_pad(self._module, node)
            if not is_pad and op != "get_attr":
                self._recall_symbols(node)
                self.steps[node] = len(self.steps)
            self.shapes.update()
            self.sightings.see(node, self.shapes)
        return node

    def _recall_symbols(self, node: fx.Node) -> None:
        """A replay's sizes are plain numbers, which a reshape would seem to fix for every input."""
        for original in self._replayed[len(self.steps) :][:1]:
            operands: list[object] = []
            fx.node.map_aggregate((original.args, original.kwargs), operands.append)
            if any(map(is_symbolic, operands)):
                node.meta[WITH_SYMBOLS] = original.args

    def _why_read(self, value: object) -> str:
        """An argument with no annotation is taken for a tensor, though it may be a number."""
        pending = [value.samepad.node] if isinstance(value, Token) else []
        seen: set[fx.Node] = set()
        while pending:
            node = pending.pop()
            if isinstance(node, fx.Node) and node not in seen:
                seen.add(node)
                pending += node.all_input_nodes
        arguments = self.graph.find_nodes(op="placeholder")
        read = [argument for argument in arguments if argument in seen]
        if len(read) == 1 and read[0] is not arguments[0]:
            return f"it branches on the value of its argument `{read[0].target}`"
        return "it reads a tensor's values into Python"

    def _plain(self, value: Any) -> Any:
        """An operand as the graph holds it: with nodes for tensors, and `Expr`s for sizes."""
        kind = type(value)
        if isinstance(value, Token):
            return self._node_of(value.samepad)
        if kind in (tuple, list, torch.Size):
            items = [self._plain(item) for item in value]
            return items if kind is list else tuple(items)
        if kind is dict and all(type(key) in (str, int) for key in value):
            return {key: self._plain(item) for key, item in value.items()}
        if kind is slice:
            return slice(*map(self._plain, (value.start, value.stop, value.step)))
        if kind is Shape:
            whole = self._add("call_function", getattr, (value.tensor, "shape"))
            part = slice(value.start, value.stop)
            return self._add("call_function", operator.getitem, (whole, part))
        if kind is Symbol:
            self.questions.mention(value.expr)
            return value.expr
        if kind is Opaque:
            return value.node
        if kind in _CONSTANTS or kind is fx.Node:
            return value
        if issubclass(kind, numbers.Real):
            return int(value) if issubclass(kind, numbers.Integral) else float(value)
        self.refuse(f"it passes on or returns a {kind.__name__}")
        return None

    def _node_of(self, meaning: Meaning) -> fx.Node:
        if isinstance(meaning.node, fx.Node):
            return meaning.node
        if meaning.held:
            self._use_as_data(meaning.held)
        if meaning.node is None:
            reason = "it uses a tensor that is not an attribute of the module"
            return self._node_of(self.guess_value(reason).samepad)
        self.on_attribute_use(meaning)
        return self._add("get_attr", meaning.node)

    # What torch reports.

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return func(*args, **kwargs)
        self.questions.excuse_unpinned()
        name = getattr(func, "__name__", "")
        is_property = name == "__get__"
        name = func.__self__.__name__ if is_property else name
        held = held_by(args[0]) if args else None
        if held and (name in _MEASURES or name in _READS_DATA or is_property):
            return self._read_held(held, name, func, args, kwargs)
        if name in _MEASURES:
            return self._measure(name, *args, **kwargs)
        if func is torch._assert and args and isinstance(args[0], Symbol | bool):
            return self._assert(*args, **kwargs)
        if name in _READS_DATA:
            answer = self.guess(self._why_read(args[0]))
            return _READS_DATA[name] or answer
        if is_property:
            return self._property(args[0], name)
        if path_of(func):
            return self.call("call_function", func, args, kwargs)
        if args and hasattr(torch.Tensor, name):
            return self.call("call_method", name, args, kwargs)
        return self.guess_value(f"it calls {name}, which is not one of torch's ops", *args)

    def _read_held(self, held: Held, name: str, func: Any, args: Any, kwargs: Any) -> object:
        self.check_context()
        if name in _AS_NUMBER and len(held.items) == 1:
            return _AS_NUMBER[name](*self.integers.numbers(held))
        if name == "tolist":
            numbers = self.integers.numbers(held)
            return numbers if held.example.dim() else numbers[0]
        if name in _MEASURES or name == "dtype":
            held.on_use()
            with self.paused():
                return func(held.example, *args[1:], **kwargs)
        path = args[0].samepad.node
        if name == "device" and isinstance(path, str):
            stored = self._add("get_attr", path)
            return Opaque(self, self._add("call_function", getattr, (stored, name)), name)
        self._use_as_data(held)

    def _use_as_data(self, held: Held) -> NoReturn:
        """The next attempt at the proof takes those tensors as any others."""
        self.sightings.as_data |= held.origins
        self.give_up(HOLDS_DATA)

    def _assert(self, condition: Symbol | bool, message: str) -> None:
        """An assertion on sizes like any other, except that it does not stop tracing."""
        before = self.questions.untraceable
        holds = bool(condition)
        self.questions.untraceable = before
        if not holds:
            raise AssertionError(message)

    def _measure(self, name: str, token: Token, dim: Symbol | int | None = None) -> object:
        self.check_context()
        tensor = self._node_of(token.samepad)
        self.inspected.add(tensor)
        if name == "__len__":
            return operator.index(self.length(token))
        if name not in ("shape", "size"):
            return self.questions.rank(tensor)
        return (
            Shape(self, tensor) if dim is None else self.questions.size(tensor, operator.index(dim))
        )

    def length(self, token: Token) -> Symbol | int:
        if token.samepad.held:
            return len(token)
        if token.samepad.certainty is not Certainty.TENSOR:
            self.refuse("it takes the length of what may not be a tensor")
        tensor = self._node_of(token.samepad)
        self.inspected.add(tensor)
        return self.questions.size(tensor, 0)

    def _property(self, token: Token, name: str) -> Token | Opaque:
        if name in _TENSOR_PROPERTIES:
            return self.call("call_function", getattr, (token, name))
        self.has_wildcards = True  # `x.grad` may be None
        return Opaque(self, self._add("call_function", getattr, (token, name)), name)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Let this package's own calls of torch through."""
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before


def _indices(index: object) -> Sequence[object]:
    return index if type(index) is tuple else [index]


def _least_certain(operands: Sequence[object]) -> Certainty:
    """An item or a method's result of an unknown object is as unknown."""
    first = operands[0] if operands else None
    if isinstance(first, Token) and first.samepad.certainty is Certainty.ANYTHING:
        return Certainty.ANYTHING
    return Certainty.SOMETHING
