"""The sizes at which the user's code raises, as conditions that a graph can check.

    if n % 2: raise ValueError(...)      ->      torch._assert(n % 2 == 0, ...)

A run that raised answered some questions on its way. The fewest of those answers that no accepted
run could have given make up one rejection.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ..core.expr import Expr, Size, flag, variables_in
from ..core.sizes import Case, Region, Undecidable, Unprovable, explore
from ..errors import describe
from . import bytecode
from .cases import Run
from .questions import Answer

_OPPOSITES = {"gt": "le", "lt": "ge", "ge": "lt", "le": "gt", "eq": "ne", "ne": "eq"}


class Rejection(NamedTuple):
    """The code raises wherever all of the answers hold."""

    answers: tuple[Answer, ...]
    complaint: str

    @property
    def last_step(self) -> int:
        """The latest step whose result it measures."""
        return max(var.owner for answer in self.answers for var in variables_in(answer.question))

    @property
    def ways_out(self) -> list[Expr]:
        """Comparisons, of which an accepted input meets at least one."""
        return [_comparison(question, not truth) for question, truth in self.answers]


def rejections(rejected: Sequence[Run], accepted: Sequence[Region]) -> list[Rejection]:
    """In the order in which the code checks, since a size may exist only at a checked rank."""
    found: list[Rejection] = []
    for run in sorted(filter(_is_a_check, rejected), key=_questions_asked):
        answers = run.recorder.questions.answers
        if not any(set(known.answers) <= set(answers) for known in found):
            assert run.error is not None
            found.append(Rejection(_decisive(answers, accepted), describe(run.error)))
    return found


def _questions_asked(run: Run) -> int:
    return len(run.recorder.questions.answers)


def _is_a_check(run: Run) -> bool:
    """Code also trips over ranks that it was not written for. The ops are left to judge those."""
    questions = run.recorder.questions
    if questions.has_wrong_rank:
        return False
    assert run.error is not None
    asked = [var for answer in questions.answers for var in variables_in(answer.question)]
    return bytecode.was_raised_on_purpose(run.error) or any(var.dim != "rank" for var in asked)


def _decisive(answers: Sequence[Answer], accepted: Sequence[Region]) -> tuple[Answer, ...]:
    def rule_out_accepted(some: Sequence[Answer]) -> bool:
        return not any(_admits(region, some) for region in accepted)

    # After the first answer that sets it apart, a run may measure steps that no graph has.
    starts = (list(answers[:count]) for count in range(1, len(answers) + 1))
    decisive = next(filter(rule_out_accepted, starts), None)
    if decisive is None:
        raise Unprovable("it rejects some inputs in one mode only")
    for answer in decisive[:-1]:
        fewer = [other for other in decisive if other != answer]
        if rule_out_accepted(fewer):
            decisive = fewer
    return tuple(decisive)


def _admits(region: Region, answers: Sequence[Answer]) -> bool:
    return any(all(map(functools.partial(_gives, case), answers)) for case in explore(region))


def _gives(case: Case, answer: Answer) -> bool:
    try:
        return case.truth(answer.question) == answer.truth
    except Undecidable:
        return case.truth(flag(answer.question)) == answer.truth


def _comparison(question: Size, truth: bool) -> Expr:
    if not (isinstance(question, Expr) and question.op in _OPPOSITES):
        question = Expr("ne", (question, 0))
    return question if truth else Expr(_OPPOSITES[question.op], question.args)
