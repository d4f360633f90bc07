"""What captured code asks about sizes and ranks, and how one case of the proof answers."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import fx

from ..core.expr import Expr, Size, Var, flag, is_symbolic, rank_of, variables_in
from ..core.sizes import Undecidable, Unprovable, span
from ..graph.arithmetic import FUNCTIONS, PORTABLE, Sizes
from ..graph.lineage import TracedSizes
from . import bytecode
from .symbols import Symbol

if TYPE_CHECKING:
    from .record import Recorder

# Real sizes for the variables of a case.
Witness = Callable[[Var], Size]

_DEEPEST_ARITHMETIC = 100


class Answer(NamedTuple):
    question: Size
    truth: bool


class _OwnedByPad(Exception):
    """A pad may be missing from other cases, so no size may be named after one."""


class Questions:
    """Serves one run. A question that the case does not settle splits it, or else refuses."""

    def __init__(self, recorder: Recorder) -> None:
        self.answers: list[Answer] = []  # to all questions about sizes, in order
        self.choices: list[Answer] = []  # to the comparisons that the case did not decide
        self.has_wrong_rank = False  # the run ended on an axis that its tensor lacks
        self.used_sizes: set[Var] = set()
        self.untraceable = False  # torch.fx would fail on what the code did with sizes
        self._recorder, self._shapes, self._case = recorder, recorder.shapes, recorder.case
        kind = TracedSizes if recorder.outlook.traces_sizes else Sizes
        self._sizes = kind(self._shapes, name=self._step_of)
        self._unpinned: tuple[tuple[int, int] | None, str] | None = None

    def mode(self, condition: str) -> bool:
        """Decide a condition, given as source, that sizes do not determine."""
        return self._case.truth(flag(condition))

    def truth(self, expr: Size) -> bool:
        self._ask(expr)
        self.untraceable = True
        try:
            answer = Answer(expr, self._case.truth(expr))
        except Undecidable:
            # Such as `h == w`. Follow both ways; they have to agree or fail.
            self._recorder.sightings.compares_sizes = True
            answer = Answer(expr, self._case.truth(flag(expr)))
            self.choices.append(answer)
        except Unprovable as why:
            return self._recorder.guess(str(why))
        self.answers.append(answer)
        return answer.truth

    def pin(self, expr: Size) -> Size:
        self._ask(expr)
        try:
            value = self._case.constant(expr)
        except Unprovable as why:
            # torch's argument parser tries a size as an integer, then reports the call all the
            # same. So this refuses only if no such report comes from the same instruction.
            self._unpinned = (
                bytecode.current_instruction(),
                f"it needs the value of a size, and {why}",
            )
            return 1
        self.untraceable = True
        self.answers.append(Answer(Expr("eq", (expr, value)), True))
        return value

    def _ask(self, expr: Size) -> None:
        self._recorder.check_context()
        self.mention(expr)

    def settle_unpinned(self) -> None:
        if self._unpinned is not None:
            instruction, reason = self._unpinned
            if instruction is None or instruction != bytecode.current_instruction():
                self._unpinned = None
                self._recorder.refuse(reason)

    def excuse_unpinned(self) -> None:
        """torch has reported a call, so it was torch that asked for the size's value."""
        self.settle_unpinned()
        self._unpinned = None

    def mention(self, expr: Size) -> None:
        self.used_sizes.update(variables_in(expr))

    def note_arithmetic(self, op: str, depth: int = 0) -> None:
        self._recorder.spend(
            1 + depth // 8
        )  # each question about the result goes through all of it
        if depth > _DEEPEST_ARITHMETIC:
            self._recorder.give_up("its arithmetic on sizes is nested too deeply")
        self.untraceable |= op not in PORTABLE

    def size(self, tensor: fx.Node, dim: int) -> Symbol | int:
        self._learn_rank(tensor)
        ranks = self._shapes.ranks(tensor)
        if not ranks or not -ranks[-1] <= dim < ranks[-1]:
            self.has_wrong_rank = True
            raise IndexError("tuple index out of range")
        self._shapes.narrow_ranks(tensor, dim + 1 if dim >= 0 else -dim)
        try:
            with self._recorder.paused():
                return self._number(self._sizes.of(tensor, dim))
        except _OwnedByPad:
            if dim >= 0:
                return self.size(tensor, dim - self.pin_rank(tensor))
            self._recorder.refuse("it reads the size of a pad that it cannot follow")
            return 1

    def rank(self, tensor: fx.Node) -> Symbol | int:
        with self._recorder.paused():
            value = self._shapes.fixed_value(tensor)
            if isinstance(value, torch.Tensor):
                return value.dim()
        return self._shapes.rank(tensor) or self._number(self._rank_var(tensor))

    def pin_rank(self, tensor: fx.Node) -> int:
        rank = operator.index(self.rank(tensor))
        self.assume_rank(tensor, rank)
        return rank

    def assume_rank(self, tensor: fx.Node, rank: int) -> None:
        if rank not in self._shapes.ranks(tensor):
            self.has_wrong_rank = True
            raise ValueError("wrong number of values to unpack")
        self._shapes.narrow_ranks(tensor, rank, rank)

    def rank_is_possible(self, tensor: fx.Node) -> bool:
        """A case may suppose a rank that a later convolution rejects."""
        if self._shapes.family(tensor) not in self._recorder.steps:
            return True
        supposed = span(self._case.region, self._rank_var(tensor))
        allowed = self._shapes.ranks(tensor)
        return any(supposed.member(index) in allowed for index in range(supposed.length or 1))

    def _learn_rank(self, tensor: fx.Node) -> None:
        """Where the case has one rank, axes are named from the back, as in its other ranks."""
        if self._shapes.family(tensor) in self._recorder.steps:
            supposed = span(self._case.region, self._rank_var(tensor))
            if supposed.length == 1 and supposed.start in self._shapes.ranks(tensor):
                self._shapes.narrow_ranks(tensor, supposed.start, supposed.start)
                # The axes in later answers mean what they do only at this rank.
                answer = Answer(Expr("eq", (self._rank_var(tensor), supposed.start)), True)
                if answer not in self.answers:
                    self.answers.append(answer)

    def _rank_var(self, tensor: fx.Node) -> Var:
        return rank_of(self._step_of(self._shapes.family(tensor)))

    def _number(self, expr: Size) -> Symbol | int:
        if not is_symbolic(expr):
            return expr
        witness = self._recorder.witness
        return Symbol(self._recorder, expr) if witness is None else evaluate(expr, witness)

    def _step_of(self, node: fx.Node) -> int:
        if node not in self._recorder.steps:
            raise _OwnedByPad
        return self._recorder.steps[node]


def evaluate(value: object, witness: Witness, memo: dict[int, Size] | None = None) -> Size:
    """What plain Python makes of an expression."""
    if not isinstance(value, Expr):
        return witness(value) if isinstance(value, Var) else value
    memo = {} if memo is None else memo
    if id(value) not in memo:
        if value.op not in FUNCTIONS:
            raise Unprovable("it changes a tensor's shape in place")
        memo[id(value)] = FUNCTIONS[value.op](*(evaluate(a, witness, memo) for a in value.args))
    return memo[id(value)]
