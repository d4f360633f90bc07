"""The length of each tensor at any length of the input, and the lengths that a graph holds for."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from ..chunks.sizes import evaluator, formula_of
from ..core.expr import ENDLESS
from ..core.refusal import Refusal, Refused
from ..graph.nodes.dialects import recorded
from ..modules.size_checks import is_within

_LONGEST_PERIOD = 2**13


class LengthGuard(NamedTuple):
    """A guard of the graph on the input's length."""

    test: CodeType
    words: str


def length_guards_of(gm: fx.GraphModule, may_be_short: bool) -> list[LengthGuard]:
    """The guards that say where the graph stops being the model."""
    values = map(recorded, gm.graph.find_nodes(op="placeholder"))
    length: Any = next((value.node for value in values if isinstance(value, torch.SymInt)), None)
    if length is None:
        return []
    limits = [] if may_be_short else [LengthGuard(formula_of(length.expr >= 2), "n >= 2")]
    for guard in length.shape_env.guards:
        if _limits_the_length(guard, length, may_be_short):
            condition = re.sub(r"\bs\d+\b", "n", str(guard.expr))
            line = str(guard.sloc.maybe_user_loc).replace("  # ", "` in ")
            limits.append(LengthGuard(formula_of(guard.expr), f"{condition}, from `{line}"))
    return limits


def _limits_the_length(guard: Any, length: Any, may_be_short: bool) -> bool:
    """Whether a guard limits the graph. Most only pick a kernel, or reject a short input."""
    test, place = formula_of(guard.expr), str(guard.sloc.framework_loc)
    is_least = evaluator([(str(length.expr), ENDLESS)])(test)
    if f" in {is_within.__name__}" in str(guard.sloc.maybe_user_loc) and not is_least:
        return False  # past the greatest size of a proof, only the model's own floats round
    if re.search(r"fake_impls\.py.* in conv(ert)?>", place):
        return False  # it picks a convolution's kernel or memory format
    if _is_the_models(guard) or isinstance(guard.expr, sympy.Eq) or _recurs(test, length):
        return True
    # A least size can hide a later branch of the model. A slice with a greatest one is a cap.
    return not may_be_short if is_least else "slice" in place


def _is_the_models(guard: Any) -> bool:
    """Whether the model's own code asked. Ops in C++ ask through `run_node` if a size is 1."""
    place = str(guard.sloc.framework_loc)
    is_about_strides = "run_node" in place and isinstance(guard.expr, sympy.Ne)
    return "_dynamo" in place and not is_about_strides


def _recurs(test: CodeType, length: Any) -> bool:
    """Whether a guard fails and then holds again. A shape may then follow a remainder."""
    symbol, first = str(length.expr), length.hint
    verdicts = [evaluator([(symbol, n)])(test) for n in range(first, first + _LONGEST_PERIOD)]
    return False in verdicts and True in verdicts[verdicts.index(False) :]


class Lengths:
    """Evaluates the formulas of one graph, whose only symbol is the input's length."""

    def __init__(self, symbol: str, limits: list[LengthGuard], captured: int) -> None:
        self._symbol, self._limits = symbol, limits
        self._captured = captured  # the length that the graph came from

    def samples(self, with_short_ones: bool = False) -> list[int]:
        """Lengths with every remainder that a model may go by, and a huge one."""
        short = range(1, _LONGEST_PERIOD) if with_short_ones else ()
        first = self._captured
        return [*short, *range(first, first + _LONGEST_PERIOD), ENDLESS // first * first]

    def varies(self, formula: Any) -> bool:
        if isinstance(formula, tuple):
            return any(map(self.varies, formula))
        return isinstance(formula, CodeType) and self._symbol in formula.co_names

    def at(self, length: int) -> Callable[[Any], Any]:
        """A function from a formula to its value."""
        return evaluator([(self._symbol, length)])

    def with_ones(self, formula: Any) -> Any:
        """A number or a shape, with 1 for whatever varies."""
        if isinstance(formula, tuple):
            return tuple(map(self.with_ones, formula))
        return 1 if self.varies(formula) else self.at(1)(formula)

    def failed_guard(self, length: int) -> LengthGuard | None:
        value = self.at(length)
        return next((limit for limit in self._limits if not value(limit.test)), None)

    def least(self, is_rejected: Callable[[int], bool]) -> int:
        """The length from which on the model takes the graph's side of each branch, or raises."""
        least, captured = 1, self._captured
        for limit in self._limits:
            other = self._first_failure(limit, self.samples())
            if other is None:
                least = max(least, (self._first_failure(limit, range(captured, 0, -1)) or 0) + 1)
            elif other > captured + _LONGEST_PERIOD or not is_rejected(other):
                cause = f"it branches on the length n of the whole input: {limit.words}"
                raise Refused(Refusal(cause, "Take that branch out of the part that you stream"))
        return least

    def _first_failure(self, limit: LengthGuard, lengths: Iterable[int]) -> int | None:
        return next((length for length in lengths if not self.at(length)(limit.test)), None)
