"""The symbolic sizes of one run, and the branches that its code takes on them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import fx

from ...core.expr import Expr, Size, Var, flag, is_symbolic, rank_of, variables_in
from ...core.refusal import Refused
from ...core.sizes import Undecidable, Unprovable, span
from ...graph.finding.cats import cat_operands
from ...graph.nodes.dialects import read_call
from ...graph.sizes.arithmetic import FUNCTIONS, PORTABLE, Sizes
from ...graph.sizes.propagation import PropagatedSizes
from ...graph.sizes.shapes import Shapes
from .. import frames, refusals
from .state import RunState

# A real size for each symbolic one.
SizeHints = Callable[[Var], Size]

_DEEPEST_ARITHMETIC = 100


class BranchTaken(NamedTuple):
    """Which way a run went at a condition on sizes."""

    condition: Size
    truth: bool


class _OwnedByPad(Exception):
    """A pad may be missing from other runs, so no size may be named after one."""


class ShapeEnv:
    """A condition that the run's region of sizes leaves open splits that region, or refuses."""

    def __init__(
        self, state: RunState, shapes: Shapes, steps: Mapping[fx.Node, int], hints: SizeHints | None
    ) -> None:
        self.hints = hints
        self.branches: list[BranchTaken] = []  # all of them, in order
        self.unproved: list[BranchTaken] = []  # those that the region does not imply
        self.has_wrong_rank = False  # the run ended on an axis that its tensor lacks
        self.branched_at: set[frames.Position] = set()  # where each frame stood at each branch
        self.windows_passed = 0  # the convolutions and pools that the run has called
        self.used_sizes: dict[Var, set[int]] = {}  # each with `windows_passed` at its uses
        self.empty_axes: set[tuple[fx.Node, int]] = set()  # of the arguments, from the end
        self.untraceable = False  # torch.fx would fail on what the code did with sizes
        self._has_just_branched = False
        self._sliced: set[fx.Node] = set()  # see `has_axes`
        self._state, self._shapes, self._steps = state, shapes, steps
        kind = PropagatedSizes if state.config.propagates_sizes else Sizes
        self._sizes = kind(shapes, name=self._step_of, may_be_empty=self._may_be_empty)

    # Branches.

    def decide(self, condition: Size) -> bool:
        self.check_context()
        self.note_use(condition)
        self.branched_at.update(frames.positions())
        self._has_just_branched = True
        prover = self._state.prover
        try:
            branch = BranchTaken(condition, prover.truth(condition))
        except Undecidable:
            # Such as `h == w`. Follow both ways; they have to agree or fail.
            self._state.usage.compares_sizes = True
            branch = BranchTaken(condition, prover.truth(flag(condition)))
            self.unproved.append(branch)
        except Unprovable as why:
            return self._state.guess(refusals.endless_branching(why))
        self.branches.append(branch)
        return branch.truth

    def specialize(self, expr: Size) -> Size:
        """The value of `expr` as a number. Other values get runs of their own."""
        self.check_context()
        self.note_use(expr)
        self.branched_at.update(frames.positions())
        try:
            value = self._state.prover.constant(expr)
        except Unprovable as why:
            self._state.doubt(refusals.needs_concrete_size(why))
            return 1
        self.untraceable = True
        self.branches.append(BranchTaken(Expr("eq", (expr, value)), True))
        return value

    def check_context(self) -> None:
        """Count one op or branch, and refuse if the code went on with a made-up number."""
        self.untraceable |= self._has_just_branched
        self._has_just_branched = False
        self._state.spend()
        self._state.settle_doubt()

    def require(self, condition: object, message: str) -> None:
        """Do `torch._assert`. Its condition is no branch to torch.fx, which traces it."""
        holds = bool(condition)
        self._has_just_branched = False
        if not holds:
            raise AssertionError(message)

    def note_use(self, expr: Size) -> None:
        for var in variables_in(expr):
            self.used_sizes.setdefault(var, set()).add(self.windows_passed)

    def note_arithmetic(self, op: str, depth: int = 0) -> None:
        self._state.spend(1 + depth // 8)  # each branch on the result goes through all of it
        if depth > _DEEPEST_ARITHMETIC:
            self._state.give_up(refusals.DEEP_ARITHMETIC)
        self.untraceable |= op not in PORTABLE

    # Sizes and ranks. Each is an expression, or a number where it is known.

    def size(self, tensor: fx.Node, dim: int) -> Size:
        self._learn_rank(tensor)
        ranks = self._shapes.ranks(tensor)
        if not ranks or not -ranks[-1] <= dim < ranks[-1]:
            self.has_wrong_rank = True
            raise IndexError("tuple index out of range")
        self._shapes.narrow_ranks(tensor, dim + 1 if dim >= 0 else -dim)
        if (tensor, dim if dim < 0 else dim - ranks.start) in self.empty_axes:
            return 0
        try:
            with self._state.paused():
                size = self._sizes.of(tensor, dim)
            return self._hinted(size)
        except _OwnedByPad:
            if dim >= 0:
                return self.size(tensor, dim - self.specialize_rank(tensor))
            self._state.refuse(refusals.SIZE_OF_A_PAD)
            return 1

    def rank(self, tensor: fx.Node) -> Size:
        with self._state.paused():
            value = self._shapes.fixed_value(tensor)
            if isinstance(value, torch.Tensor):
                return value.dim()
        self._state.usage.asks_about_tensors |= not self._shapes.rank(tensor)
        return self._shapes.rank(tensor) or self._hinted(self._rank_var(tensor))

    def has_axes(self, tensor: fx.Node, count: int) -> bool:
        """Decide whether a tensor whose first sizes the code takes has at least so many."""
        self._sliced.add(self._shapes.family(tensor))
        if self._shapes.ranks(tensor).start >= count:
            return True
        rank = self.rank(tensor)
        return self.decide(Expr("ge", (rank, count))) if is_symbolic(rank) else rank >= count

    def note_window(self, window: fx.Node) -> None:
        """Count an op, and pass its ranks on to such a tensor, if a `cat` joins it to the input."""
        self.windows_passed += 1
        joined, ranks = cat_operands(self._shapes.family(window)), self._shapes.ranks(window)
        for operand in joined[0] if joined and ranks else ():
            if self._shapes.family(operand) in self._sliced:
                self._shapes.narrow_ranks(operand, ranks[0], ranks[-1])

    def specialize_rank(self, tensor: fx.Node) -> int:
        rank = self.rank(tensor)
        if is_symbolic(rank):
            self.note_arithmetic("int")
            rank = int(self.specialize(rank))
        self.require_rank(tensor, rank)
        return rank

    def require_rank(self, tensor: fx.Node, rank: int) -> None:
        if rank not in self._shapes.ranks(tensor):
            self.has_wrong_rank = True
            raise ValueError("wrong number of values to unpack")
        self._shapes.narrow_ranks(tensor, rank, rank)

    def rank_is_possible(self, tensor: fx.Node) -> bool:
        """A region may suppose a rank that a later convolution rejects."""
        if self._shapes.family(tensor) not in self._steps:
            return True
        supposed = span(self._state.region, self._rank_var(tensor))
        allowed = self._shapes.ranks(tensor)
        return any(supposed.member(index) in allowed for index in range(supposed.length or 1))

    def _learn_rank(self, tensor: fx.Node) -> None:
        """Where the region has one rank, axes are named from the back, as in its other ranks."""
        if self._shapes.family(tensor) in self._steps:
            supposed = span(self._state.region, self._rank_var(tensor))
            if supposed.length == 1 and supposed.start in self._shapes.ranks(tensor):
                self._shapes.narrow_ranks(tensor, supposed.start, supposed.start)
                # The axes in later branches mean what they do only at this rank.
                branch = BranchTaken(Expr("eq", (self._rank_var(tensor), supposed.start)), True)
                if branch not in self.branches:
                    self.branches.append(branch)

    def _rank_var(self, tensor: fx.Node) -> Var:
        return rank_of(self._step_of(self._shapes.family(tensor)))

    def _may_be_empty(self, tensor: fx.Node) -> bool:
        """Whether any of its axes may. A window gives cells, and the first argument has some."""
        return self._steps.get(tensor) != 0 and not read_call(self._shapes.root, tensor)

    def _hinted(self, expr: Size) -> Size:
        return expr if self.hints is None else evaluate(expr, self.hints)

    def _step_of(self, node: fx.Node) -> int:
        if node not in self._steps:
            raise _OwnedByPad
        return self._steps[node]


def evaluate(value: object, hints: SizeHints, memo: dict[int, Size] | None = None) -> Size:
    """What plain Python makes of an expression."""
    if not isinstance(value, Expr):
        return hints(value) if isinstance(value, Var) else value
    memo = {} if memo is None else memo
    if id(value) not in memo:
        if value.op not in FUNCTIONS:
            raise Refused(refusals.RESHAPES_IN_PLACE)
        memo[id(value)] = FUNCTIONS[value.op](*(evaluate(a, hints, memo) for a in value.args))
    return memo[id(value)]
