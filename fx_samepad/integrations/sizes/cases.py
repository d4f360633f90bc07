"""Deciding a program's conditions at every size, with the prover of `core/sizes`."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import sympy

from ...core.expr import Expr, Size, Var
from ...core.sizes import CASE_BUDGET, Case, Region, Unprovable, explore
from .guards import Condition

# A codec's total stride gives some thousand remainders, and each threshold splits them all.
_BUDGET = 8 * CASE_BUDGET
# By class name, since torch keeps its sympy functions in a private module.
_OPS = {
    "Add": "add",
    "Mul": "mul",
    "Pow": "pow",
    "FloorDiv": "floordiv",
    "CleanDiv": "floordiv",
    "Mod": "mod",
    "PythonMod": "mod",
    "Min": "min",
    "Max": "max",
    "Equality": "eq",
    "Unequality": "ne",
    "StrictLessThan": "lt",
    "LessThan": "le",
    "StrictGreaterThan": "gt",
    "GreaterThan": "ge",
    "And": "min",
    "Or": "max",
}


def variable(size: sympy.Symbol) -> Var:
    return Var(size.name, "symbol")


def regions_by_truth(
    conditions: Sequence[Condition], within: Region | None = None
) -> dict[tuple[bool, ...], list[Region]]:
    """Each combination of truth values that occurs, with the sizes at which it does.

    Raises:
        Unprovable: A condition compares two sizes, or needs too many cases.
    """
    questions = list(map(_for_prover, conditions))
    found: dict[tuple[bool, ...], list[Region]] = defaultdict(list)
    for case in explore(within, _BUDGET):
        answers = tuple(map(case.truth, questions))
        found[answers].append(case.region)
    return dict(found)


def is_provable(condition: Condition) -> bool:
    """Whether the prover can tell at which sizes the condition holds."""
    try:
        regions_by_truth([condition])
    except Unprovable:
        return False
    return True


def follows(claim: Condition, regions: Iterable[Region], given: Collection[Condition]) -> bool:
    """Whether the claim is proved at all sizes in `regions` at which each of `given` holds."""
    if claim is sympy.true or claim in given:
        return True
    question, premises = _for_prover(claim), list(map(_for_prover, given))
    return all(
        _truth(case, question) or any(_truth(case, premise) is False for premise in premises)
        for region in regions
        for case in explore(region)
    )


def truth_in(condition: Condition, regions: Iterable[Region]) -> bool | None:
    """The condition's value at all sizes in `regions`. None if it varies, or is not known."""
    question, found = _for_prover(condition), set()
    for case in (case for region in regions for case in explore(region)):
        found.add(_truth(case, question))
        if len(found) > 1 or None in found:
            return None
    return found.pop()


def _truth(case: Case, question: Size) -> bool | None:
    try:
        return case.truth(question)
    except Unprovable:
        return None


def _for_prover(term: sympy.Basic) -> Size:
    """Translate a term for the prover. An operation that it lacks stays, and is undecidable."""
    if term in (sympy.true, sympy.false):
        return int(bool(term))
    if term.is_Integer:
        return int(term)
    if term.is_Symbol:
        return variable(term) if term.is_positive else term
    if (op := _OPS.get(type(term).__name__)) is None:
        return term
    return functools.reduce(lambda a, b: Expr(op, (a, b)), map(_for_prover, term.args))
